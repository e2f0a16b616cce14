// The side panel: the legend, the active row's details and the selection.
// User data enters the DOM only through `append` and `textContent`, so it is never parsed as HTML.

const MAX_STACKED_ITEMS = 6;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const formatCount = (count) => count.toLocaleString("en");
const truncateText = (text, maxLength) => (text.length > maxLength ? text.slice(0, maxLength - 1) + "…" : text);

function createThumbnail(row) {
  if (!data.atlas) return "";
  const { image, loaded, box, width, height } = getThumbnail(row), element = createElement("canvas", { width, height });
  loaded.then(() => element.getContext("2d").drawImage(image, ...box, 0, 0, width, height));
  return element;
}

const estimateTextSize = ({ texts = [] }) => texts.length * Math.max(0, ...texts.slice(0, 50).map((text) => text.length));
const [titleColumn] = ownColumns.toSorted((a, b) => estimateTextSize(b) - estimateTextSize(a));

/** Return the columns that are nonempty in `row`: first the color column, those searched for, and the title. */
function getSummaryColumns(row) {
  const { columns: comparedColumns = [], substring } = getSearchResult();
  const isMatch = (column) => substring && formatCell(column, row).toLowerCase().includes(substring);
  const matchedColumn = [titleColumn, ...ownColumns].find((column) => column && isMatch(column));
  const columns = [...new Set([getColorColumn(), matchedColumn, ...comparedColumns, titleColumn, ...ownColumns])];
  return columns.filter((column) => data.columns.includes(column) && formatCell(column, row));
}

/** Return the nodes of about `maxLength` characters of `text`, around the searched substring, which is marked. */
function createExcerpt(text, maxLength) {
  const { substring } = getSearchResult();
  const match = substring && text.match(new RegExp(substring.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "iu"));
  if (!match) return [truncateText(text, maxLength)];
  const end = match.index + match[0].length, contextLength = Math.max(20, maxLength - match[0].length);
  const start = Math.max(0, Math.min(match.index - Math.floor(contextLength / 2), text.length - maxLength));
  const before = (start ? "…" : "") + text.slice(start, match.index);
  return [before, createElement("mark", {}, match[0]), truncateText(text.slice(end), Math.max(20, contextLength - before.length))];
}

/** Return an element with the number of `row` and its main cells, except that of `omittedColumn`. */
function summarizeRow(row, omittedColumn) {
  const maxCount = 2 + Math.min(3, getSearchResult().columns?.length ?? 0);
  const columns = getSummaryColumns(row).slice(0, maxCount).filter((column) => column !== omittedColumn);
  return createElement("span", {}, `row ${data.rowNumbers[row]}`, ...columns.flatMap((column) => {
    const text = formatCell(column, row);
    return [Number.isNaN(+text) ? " · " : ` · ${column.name} `, ...createExcerpt(text, 100)];
  }));
}

function createItem(row, prefix = "") {
  const summary = summarizeRow(row);
  summary.prepend(prefix);
  const onclick = () => setActiveRow(row, state.stackedRows.includes(row) ? state.stackedRows : []);
  const properties = { className: "item", title: summary.textContent, ariaCurrent: row === state.activeRow, onclick };
  return createElement("button", properties, createThumbnail(row), summary);
}

/** Return a figure of the thumbnail `imageIndex`, if that is not null, with a `heading` and a `caption`. */
function createTile(imageIndex, heading, caption) {
  const figcaption = createElement("figcaption", {}, createElement("b", {}, heading), " ", caption);
  return createElement("figure", {}, imageIndex === null ? "" : createThumbnail(imageIndex), figcaption);
}

function createCellTable(row, columns) {
  const createTableRow = (column) =>
    createElement("tr", {}, createElement("th", {}, column.name), createElement("td", {}, formatCell(column, row)));
  return createElement("table", {}, ...columns.map(createTableRow));
}

function renderCounts() {
  const total = allRows.length, visibleCount = filterVisibleRows(allRows).length, selectedRows = getSelectedRows();
  const prefix = visibleCount < total ? `${formatCount(visibleCount)} of ` : "";
  const suffix = data.referenceAxes ? ` among ${formatCount(referenceOrder.length)} reference points` : "";
  getElement("count").textContent = `${prefix}${formatCount(total)} points${suffix}`;
  getElement("fit-all").hidden = !scene.offscreenCount;
  getElement("fit-all").textContent = `Fit all (${formatCount(scene.offscreenCount)} out of view)`;
  if (!selectedRows) return;
  const offscreenCount = partitionByViewport(selectedRows).outside.length;
  getElement("selection-count").textContent = `${formatCount(selectedRows.length)} of ${formatCount(total)} `
    + (state.selectedRows ? "selected" : "match") + (offscreenCount ? `, ${formatCount(offscreenCount)} out of view` : "");
}

function renderLegend() {
  const column = getColorColumn(), palette = column.palette ?? data.colormap;
  const createEntry = (name, code) => createElement(
    "button",
    { ariaPressed: !state.hiddenCodes.includes(code), title: name, onclick: (event) => toggleClass(code, event.detail > 1) },
    createElement("span", { className: "swatch", style: `background: ${palette[code]}` }),
    truncateText(name, 40),
  );
  const children = (column.classes ?? []).map(createEntry), missingCode = palette.length - 1;
  if (column.ticks) {
    const style = `background: linear-gradient(to right, ${palette.slice(0, missingCode)})`;
    children.push(createElement("div", { className: "colorbar", style }));
    children.push(createElement("div", { className: "ticks" }, ...column.ticks.map((tick) => createElement("span", {}, tick))));
    if (column.colorCodes.includes(missingCode)) children.push(createEntry(data.missingLabel, missingCode));
  }
  getElement("legend").replaceChildren(createElement("h3", {}, column.name ?? ""), ...children);
  getElement("show-all").disabled = !state.hiddenCodes.length;
  getElement("show-all").hidden = !getElement("legend").querySelector("button");
}

function renderHighlights() {
  getElement("highlights").append(...data.highlights.map(({ name, rows, kind }, index) => {
    const icon = createElement("canvas", { width: 20, height: 20 });
    drawMarker(icon.getContext("2d"), index, 10, 11, 6);
    const onclick = () => selectRows(rows, kind);
    return createElement("button", { title: "Select these", onclick }, icon, ` ${name} (${formatCount(rows.length)})`);
  }));
}

function renderClusters() {
  if (!data.clusters) return;
  const { names, codes } = data.clusters, sizes = names.map(() => 0);
  for (const code of codes) sizes[code]++;
  const createEntry = (name, cluster) => {
    const onclick = () => selectRows(allRows.filter((row) => codes[row] === cluster));
    return createElement("button", { title: "Select these", hidden: !sizes[cluster], onclick }, `${name} (${formatCount(sizes[cluster])})`);
  };
  getElement("clusters").append(createElement("summary", {}, `${formatCount(names.length)} clusters`), ...names.map(createEntry));
  getElement("clusters").hidden = getElement("cluster-names").parentElement.hidden = false;
}

const formatStackSize = (rows) => `${formatCount(rows.length)} rows share this spot`;

function createStackList(rows) {
  if (rows.length < 2) return "";
  const button = createElement("button", { onclick: () => selectRows(Int32Array.from(rows).sort()) }, "Select them");
  const items = rows.slice(0, MAX_STACKED_ITEMS).map((row) => createItem(row));
  return createElement("div", { id: "stack" }, createElement("h3", {}, formatStackSize(rows), " ", button), ...items);
}

function createNeighborList(row) {
  const neighbors = getNeighbors(row), formatDistance = (distance) => `${+distance.toPrecision(3)} · `;
  if (!neighbors.length) return "";
  const createEntry = ({ index, distance }) => {
    if (!data.referenceAxes) return createItem(index, formatDistance(distance));
    const { label, caption, imageIndex } = data.referenceRows[index];
    return createTile(imageIndex, formatDistance(distance) + label, truncateText(caption, 160));
  };
  const hasTiles = data.referenceAxes && data.referenceRows[neighbors[0].index].imageIndex !== null;
  const heading = `Nearest ${data.referenceAxes ? "reference rows" : "neighbors"} by ${data.distanceName}`;
  const list = createElement("div", { className: hasTiles ? "tiles" : "" }, ...neighbors.map(createEntry));
  return createElement("div", { id: "neighbors" }, createElement("h3", {}, heading), list);
}

function renderDetails() {
  const row = state.activeRow, details = getElement("details");
  details.hidden = row === null;
  if (details.hidden) return;
  const closeButton = createElement("button", { onclick: () => setActiveRow(null) }, "Close");
  const stackNote = state.stackedRows.length > 1 ? ` · one of ${formatCount(state.stackedRows.length)} at this spot` : "";
  details.replaceChildren(
    createElement("h2", {}, `Row ${data.rowNumbers[row]}`, createElement("span", { className: "muted" }, stackNote), closeButton),
    createThumbnail(row),
    createCellTable(row, data.columns),
    createStackList(state.stackedRows),
    createNeighborList(row),
  );
}

/** Return the items of `rows`. If they are findings, each finding starts with a heading that opens its review. */
function createSelectionItems(rows) {
  const getFindingIndex = (row) => findingsByRow.get(row)?.find((index) => findings[index].kind === state.selectedKind);
  return Array.from(rows).flatMap((row, position) => {
    const index = getFindingIndex(row);
    if (index === undefined || index === getFindingIndex(rows[position - 1])) return [createItem(row)];
    const properties = { className: "divider", title: "Review this", onclick: () => openFinding(index) };
    return [createElement("button", properties, `${findings[index].title}: ${findings[index].summary}`), createItem(row)];
  });
}

function renderSelection() {
  const rows = getSelectedRows(), { error } = getSearchResult();
  Object.assign(getElement("query-error"), { hidden: !error, textContent: error ?? "" });
  getElement("selection").hidden = !rows;
  if (!rows) return;
  Object.assign(getElement("layout"), { hidden: !data.atlas, textContent: state.isGrid ? "List" : "Grid" });
  getElement("copy").textContent = "Copy";
  getElement("items").className = state.isGrid ? "grid" : "";
  getElement("items").replaceChildren(...createSelectionItems(rows.subarray(0, state.listLength)));
  getElement("show-more").hidden = rows.length <= state.listLength;
}

/** Describe the first of `rows`, which share a position, or hide the tooltip if there are none. */
function renderTooltip(rows, { clientX, clientY } = {}) {
  const tooltip = getElement("tooltip"), [row] = rows;
  tooltip.hidden = !rows.length;
  if (tooltip.hidden) return;
  const createLine = (name, text) =>
    createElement("div", {}, createElement("span", { className: "muted" }, name), ...createExcerpt(text, 160));
  const columns = getSummaryColumns(row);
  const lines = columns.slice(0, 5).map((column) => createLine(column.name + ": ", formatCell(column, row)));
  const footer = columns.length > lines.length ? "Click for all columns" : `Row ${data.rowNumbers[row]}`;
  const stackNote = rows.length > 1 ? createElement("b", {}, formatStackSize(rows)) : "";
  tooltip.replaceChildren(createThumbnail(row), ...lines, createLine(footer, ""), stackNote);
  tooltip.style.left = Math.min(clientX + 14, innerWidth - tooltip.offsetWidth - 4) + "px";
  tooltip.style.top = Math.min(clientY + 14, innerHeight - tooltip.offsetHeight - 4) + "px";
}
