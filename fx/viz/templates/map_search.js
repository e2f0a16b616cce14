// The search box: comparisons joined by "and" and "or", or else a substring of a text or a prefix of a number.

class QueryError extends Error {}

const COMPARISONS = { // Each tests the sign of a cell's difference from the operand. NaN fails all of them.
  "==": (order) => order === 0,
  "!=": (order) => order < 0 || order > 0,
  "<=": (order) => order <= 0,
  ">=": (order) => order >= 0,
  "=": (order) => order === 0,
  "<": (order) => order < 0,
  ">": (order) => order > 0,
};
// An operator; a quoted or bare operand; and the next conjunction, if any.
const COMPARISON_PATTERN = new RegExp(
  String.raw`^\s*(${Object.keys(COMPARISONS).join("|")})\s*(?:"([^"]*)"|'([^']*)'|(.*?))(?:\s+(and|or)(?:\s+|$)|$)`,
);
const NUMBER_PATTERN = /^[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d+)?$/;
const ISO_DATE_PATTERN = /^\d{4}-\d\d(-\d\d|$)/; // Other spellings do not sort chronologically as strings.

/** Parse a number with optional thousands separators. Return NaN for any other text, such as "1,5". */
const parseNumber = (text) => (NUMBER_PATTERN.test(text.trim()) ? +text.replaceAll(",", "") : NaN);
const compareValues = (a, b) => (a === b ? 0 : a < b ? -1 : a > b ? 1 : NaN);

/** Return the comparison at the start of the lowercase `query` and the text after it, or null. */
function parseComparison(query) {
  for (const column of [...data.columns, rowNumberColumn]) {
    const name = column.name.toLowerCase(), rest = query.slice(name.length);
    const match = name && query.startsWith(name) && rest.match(COMPARISON_PATTERN);
    if (match) {
      const operand = match[2] ?? match[3] ?? match[4];
      return { column, operator: match[1], operand, conjunction: match[5], rest: rest.slice(match[0].length) };
    }
  }
  return null;
}

/** Return a function that tests a row. A missing value satisfies no comparison. */
function makePredicate({ column, operator, operand }) {
  if (!operand) throw new QueryError(`“${column.name} ${operator}” needs a value.`);
  const number = parseNumber(operand), testOrder = COMPARISONS[operator];
  const numberError = new QueryError(`“${operand}” is not a number like 1,000 or 2.5.`);
  if (column.numbers) {
    if (Number.isNaN(number)) throw numberError;
    return (row) => testOrder(compareValues(column.numbers[row], number));
  }
  // Identifiers and integers are stored as texts. An exact match wins, so that 007 differs from 7.
  const texts = column.texts.map((text) => text.trim().toLowerCase()), numbers = texts.map(parseNumber);
  const isEquality = !/[<>]/.test(operator), isExact = isEquality && texts.includes(operand);
  const isNumeric = !isExact && numbers.some(Number.isFinite);
  if (!isExact && !(isNumeric && !Number.isNaN(number))) {
    if (isNumeric && !isEquality) throw numberError;
    if (isEquality || /[<>=]/.test(operand)) throw new QueryError(`The column ${column.name} has no value “${operand}”.`);
  }
  const comparesDates = !isEquality && !isNumeric, isDate = (text) => ISO_DATE_PATTERN.test(text);
  if (comparesDates && !(isDate(operand) && texts.some(isDate))) {
    throw new QueryError(`“${operator}” needs numbers, or dates like 2024-03-25 in both the column ${column.name} and the query.`);
  }
  const codeMask = texts.map((text, code) =>
    (comparesDates ? isDate(text) : text !== "") && testOrder(isNumeric ? compareValues(numbers[code], number) : compareValues(text, operand)));
  return (row) => codeMask[column.codes[row]];
}

/** Return the rows that satisfy `query`, in which "and" binds more tightly than "or", and its columns. */
function evaluateComparisons(query) {
  const alternatives = [[]], columns = [];
  for (let comparison = { rest: query, conjunction: "and" }; comparison.conjunction;) {
    const { rest, conjunction } = comparison;
    comparison = parseComparison(rest);
    if (!comparison) {
      const hint = `Put a value that contains “${conjunction}” in quotes.`;
      throw new QueryError(`“${conjunction} ${rest}” does not continue with a column, an operator and a value. ${hint}`);
    }
    if (conjunction === "or") alternatives.push([]);
    alternatives.at(-1).push(makePredicate(comparison));
    columns.push(comparison.column);
  }
  const isMatch = (row) => alternatives.some((predicates) => predicates.every((predicate) => predicate(row)));
  return { rows: allRows.filter(isMatch), columns };
}

function findSubstring(query) {
  const matchMask = new Uint8Array(allRows.length), digits = query.replaceAll(",", "");
  for (const column of ownColumns) {
    if (column.texts) {
      const textMask = column.texts.map((text) => text.toLowerCase().includes(query));
      column.codes.forEach((code, row) => { if (textMask[code]) matchMask[row] = 1; });
    } else if (/^-?\d/.test(digits)) {
      for (const row of allRows) if (formatCell(column, row).startsWith(digits)) matchMask[row] = 1;
    }
  }
  const rows = allRows.filter((row) => matchMask[row]);
  if (!rows.length && /[^<>=]\s*[<>=]/.test(query)) {
    throw new QueryError("No text contains it, and it does not start with a column's name and an operator.");
  }
  return { rows, substring: query };
}

let searchCache = { query: "" };

/** Return the matching `rows` with the compared `columns` or the `substring`, or else an `error`. */
function getSearchResult() {
  const query = state.query.trim().toLowerCase();
  if (query === searchCache.query) return searchCache;
  try {
    searchCache = { query, ...(query && (parseComparison(query) ? evaluateComparisons(query) : findSubstring(query))) };
  } catch (error) {
    if (!(error instanceof QueryError)) throw error;
    searchCache = { query, error: `The query was not understood. ${error.message}` };
  }
  return searchCache;
}

/** Return the selected rows of the visible classes, or the matches in any class, or null. */
const getSelectedRows = () => (state.selectedRows ? filterVisibleRows(state.selectedRows) : getSearchResult().rows ?? null);
