// The data and the UI state. Everything that is rendered derives from `state`.

const getElement = (id) => document.getElementById(id);

/** A JSON reviver that decodes base64 typed arrays. */
function unpackArray(key, value) {
  if (!value?.base64 && value?.base64 !== "") return value;
  const binary = atob(value.base64), bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new window[value.type + "Array"](bytes.buffer);
}

const data = JSON.parse(getElement("content").textContent, unpackArray);
const allRows = data.rowNumbers.map((_, row) => row);
// A cluster's name describes its rows only on average, so it is neither searched nor used as their title.
const ownColumns = data.columns.filter((column) => column.name !== data.clusters?.column);
const defaultColorColumn = { colorCodes: new Uint8Array(allRows.length), palette: [data.defaultColor], classes: [] };

const PAGE_SIZE = 120; // items of a list

const state = {
  colorColumn: 0, // index into `data.columns`
  hiddenCodes: [], // color codes of that column
  xAxis: 0,
  yAxis: 1,
  view: { x: 0.5, y: 0.5, zoom: 1 }, // the center, in units in which the map's longer side is 1
  query: "",
  selectedRows: null, // selected by lasso, box, cluster or highlight
  selectedKind: null, // the kind of finding, if `selectedRows` is its highlight
  listLength: PAGE_SIZE, // the number of selected rows that are listed
  activeRow: null, // the row whose details are open
  stackedRows: [], // the rows at the position that was clicked, topmost first
  tool: "pan",
  thumbnailMode: "zoomed",
  showsClusterNames: true,
  isGrid: Boolean(data.atlas),
  isReviewing: false,
  findingIndex: 0,
};

const getColorColumn = () => data.columns[state.colorColumn] ?? defaultColorColumn;

function formatCell(column, row) {
  if (column.texts) return column.texts[column.codes[row]] ?? "";
  return Number.isNaN(column.numbers[row]) ? "" : String(column.numbers[row]);
}

const rowNumberColumn = { name: "row", numbers: data.rowNumbers };

/** Return the `index` and `distance` of each neighbor of `row`. They are reference points if there are any. */
function getNeighbors(row) {
  const count = data.neighborIndices.length / allRows.length, start = row * count;
  const indices = data.neighborIndices.subarray(start, start + count);
  return Array.from(indices, (index, rank) => ({ index, distance: data.neighborDistances[start + rank] }));
}

function filterVisibleRows(rows, codes = getColorColumn().colorCodes) {
  const hiddenMask = new Uint8Array(256);
  for (const code of state.hiddenCodes) hiddenMask[code] = 1;
  return state.hiddenCodes.length ? rows.filter((row) => !hiddenMask[codes[row]]) : rows;
}

/** Format `lines` of cells as CSV or TSV. A leading apostrophe prevents formula injection in spreadsheets. */
function formatLines(lines, separator) {
  const quoteCell = (text) => {
    const escaped = /^'*[=+\-@\t\r]/.test(text) && Number.isNaN(+text) ? "'" + text : text;
    return /[",;\t\r\n]/.test(escaped) ? '"' + escaped.replaceAll('"', '""') + '"' : escaped;
  };
  return lines.map((line) => line.map(quoteCell).join(separator) + "\n").join("");
}

function formatTable(rows, separator) {
  const columns = [rowNumberColumn, ...data.columns];
  const cells = Array.from(rows, (row) => columns.map((column) => formatCell(column, row)));
  return formatLines([columns.map((column) => column.name), ...cells], separator);
}

function downloadCsv(fileName, text) {
  // Excel requires the byte order mark to detect UTF-8.
  const blob = new Blob(["\ufeff", text], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName }).click();
}

const sheetElements = document.querySelectorAll(".sprite-sheet"), sheets = [];

/** Return the sprite sheet and bounding box of the thumbnail of `row`. Sheets are decoded lazily.
 * The thumbnails of reference points follow those of the rows. */
function getThumbnail(row) {
  const { tilesPerSide, tileSize, tileIndices, sizes } = data.atlas;
  const sheetIndex = Math.floor(tileIndices[row] / tilesPerSide ** 2), tileIndex = tileIndices[row] % tilesPerSide ** 2;
  if (!sheets[sheetIndex]) {
    const image = Object.assign(new Image(), { src: sheetElements[sheetIndex].textContent });
    sheets[sheetIndex] = { image, loaded: new Promise((resolve) => { image.onload = resolve; }) };
  }
  const [width, height] = sizes.subarray(2 * row, 2 * row + 2);
  const box = [(tileIndex % tilesPerSide) * tileSize, Math.floor(tileIndex / tilesPerSide) * tileSize, width, height];
  return { ...sheets[sheetIndex], box, width, height };
}
