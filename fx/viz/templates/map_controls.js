// Event handlers. Each one updates `state`, from which the page is then rendered.

const CONTROL_IDS = {
  colorColumn: "color-column",
  xAxis: "x-axis",
  yAxis: "y-axis",
  thumbnailMode: "thumbnail-mode",
  tool: "tool",
  query: "search",
};
const INITIAL_VIEW = state.view;
const NO_SELECTION = { selectedRows: null, selectedKind: null, query: "", activeRow: null, listLength: PAGE_SIZE };
let saveTimer;

/** Save `state` in the browser's history entry, debounced, so that Back and Reload restore it. */
function saveState() {
  clearTimeout(saveTimer);
  saveTimer = setTimeout(() => history.replaceState(state, ""), 100);
}

function updateState(changes) {
  Object.assign(state, changes);
  for (const [key, id] of Object.entries(CONTROL_IDS)) {
    if (getElement(id).value !== String(state[key])) getElement(id).value = state[key];
  }
  getElement("cluster-names").checked = state.showsClusterNames;
  getElement("map-view").hidden = getElement("map-controls").hidden = state.isReviewing;
  getElement("review-view").hidden = !state.isReviewing;
  getElement("map-tab").ariaPressed = !state.isReviewing;
  getElement("review-tab").ariaPressed = state.isReviewing;
  canvas.style.cursor = state.tool === "pan" ? "grab" : "crosshair";
  if (state.isReviewing) renderReview();
  else [drawScene, renderCounts, renderLegend, renderDetails, renderSelection].forEach((render) => render());
  saveState();
}

function setView(view) {
  state.view = view;
  requestRedraw();
  saveState();
}

function setActiveRow(row, stackedRows = []) {
  updateState({ activeRow: row, stackedRows });
  getElement("details").scrollTop = 0;
  document.querySelector("#items [aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

function selectRows(rows, kind = null) {
  updateState({ ...NO_SELECTION, selectedRows: rows, selectedKind: kind });
}

/** Open the listed row that is `step` positions after the open one. */
function moveActiveRow(step) {
  const rows = getSelectedRows(), position = rows.indexOf(state.activeRow) + step;
  if (position >= state.listLength) state.listLength *= 2;
  if (position in rows) setActiveRow(rows[position]);
}

function toggleClass(code, isExclusive) {
  const allCodes = (getColorColumn().palette ?? data.colormap).map((_, index) => index);
  const otherCodes = allCodes.filter((other) => other !== code);
  const otherHiddenCodes = state.hiddenCodes.filter((other) => other !== code);
  if (isExclusive) updateState({ hiddenCodes: otherHiddenCodes.length === otherCodes.length ? [] : otherCodes });
  else updateState({ hiddenCodes: state.hiddenCodes.includes(code) ? otherHiddenCodes : [...otherHiddenCodes, code] });
}

/** Multiply the zoom by `factor`, keeping the canvas position (`left`, `top`) fixed. */
function scaleZoom(factor, [left, top] = [canvas.clientWidth / 2, canvas.clientHeight / 2]) {
  const { x, y, zoom } = state.view, newZoom = Math.min(1e4, Math.max(Math.min(0.5, zoom, getFittedView(allRows).zoom), zoom * factor));
  const shift = (1 - zoom / newZoom) / getProjection().scale;
  setView({ x: x + (left - canvas.clientWidth / 2) * shift, y: y - (top - canvas.clientHeight / 2) * shift, zoom: newZoom });
}

function getFittedView(rows) {
  const { scale, normalizeX, normalizeY } = getProjection();
  const getRange = (axis) => getExtent(Float32Array.from(rows).map((_, index) => data.axes[axis][rows[index]]));
  const [left, right] = getRange(state.xAxis).map(normalizeX), [bottom, top] = getRange(state.yAxis).map(normalizeY);
  const fitScale = 0.8 * Math.min(canvas.clientWidth / (right - left), canvas.clientHeight / (top - bottom));
  return { x: (left + right) / 2, y: (bottom + top) / 2, zoom: Math.min(20, (state.view.zoom * fitScale) / scale) };
}

function zoomToRows(rows) {
  if (rows?.length) setView(getFittedView(rows));
}

const getPosition = (event) => [event.offsetX, event.offsetY];
let drag = null;

canvas.onpointerdown = (event) => {
  if (event.button) return;
  renderTooltip([]);
  const tool = event.shiftKey && state.tool === "pan" ? "lasso" : state.tool;
  drag = { tool, start: getPosition(event), view: state.view, vertices: [getPosition(event)], hasMoved: false };
  canvas.setPointerCapture(event.pointerId);
};

canvas.onpointermove = (event) => {
  renderTooltip(drag ? [] : findRowsAt(getPosition(event)), event);
  if (!drag) return;
  const [x, y] = getPosition(event), [x0, y0] = drag.start, { scale } = getProjection();
  drag.hasMoved ||= Math.hypot(x - x0, y - y0) > 3;
  if (drag.tool === "pan") {
    setView({ ...drag.view, x: drag.view.x - (x - x0) / scale, y: drag.view.y + (y - y0) / scale });
  } else {
    drag.vertices = drag.tool === "box" ? [[x0, y0], [x, y0], [x, y], [x0, y]] : [...drag.vertices, [x, y]];
    drawSelectionPolygon(drag.vertices);
  }
};

canvas.onpointerup = (event) => {
  if (!drag) return;
  drawSelectionPolygon([]);
  if (!drag.hasMoved) {
    const rows = findRowsAt(drag.start);
    setActiveRow(rows[0] ?? null, rows);
  } else if (drag.tool !== "pan") {
    selectRows(findRowsInPolygon(drag.vertices));
  }
  drag = null;
};

canvas.onpointerleave = () => renderTooltip([]);
canvas.onwheel = (event) => {
  event.preventDefault();
  scaleZoom(2 ** (-event.deltaY / (event.deltaMode ? 12 : 300)), getPosition(event));
};

getElement("color-column").onchange = ({ target }) => updateState({ colorColumn: +target.value, hiddenCodes: [] });
for (const key of ["xAxis", "yAxis"]) {
  getElement(CONTROL_IDS[key]).onchange = ({ target }) => updateState({ [key]: +target.value, view: INITIAL_VIEW });
}
for (const key of ["tool", "thumbnailMode"]) {
  getElement(CONTROL_IDS[key]).onchange = ({ target }) => updateState({ [key]: target.value });
}
getElement("search").oninput = ({ target }) => updateState({ ...NO_SELECTION, query: target.value });
getElement("search").onkeydown = ({ key }) => { if (key === "Enter") zoomToRows(getSelectedRows()); };
getElement("zoom-in").onclick = () => scaleZoom(2);
getElement("zoom-out").onclick = () => scaleZoom(0.5);
getElement("reset-view").onclick = () => setView(INITIAL_VIEW);
getElement("zoom-to-selection").onclick = () => zoomToRows(getSelectedRows());
getElement("layout").onclick = () => updateState({ isGrid: !state.isGrid });
getElement("clear").onclick = () => updateState({ ...NO_SELECTION, activeRow: state.activeRow });
getElement("fit-all").onclick = () => zoomToRows(filterVisibleRows(allRows));
getElement("show-all").onclick = () => updateState({ hiddenCodes: [] });
getElement("show-more").onclick = () => updateState({ listLength: 2 * state.listLength });
getElement("cluster-names").onchange = ({ target }) => updateState({ showsClusterNames: target.checked });
getElement("save").onclick = () => downloadCsv("selection.csv", formatTable(getSelectedRows(), ","));

onkeydown = (event) => {
  if (event.key === "Escape") return updateState(state.isReviewing ? { isReviewing: false } : NO_SELECTION);
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
  if (state.isReviewing) return handleReviewKey(event);
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (step && getSelectedRows()) {
    event.preventDefault();
    moveActiveRow(step);
  }
};

getElement("copy").onclick = ({ target }) => {
  // navigator.clipboard requires a permission that a notebook's iframe lacks.
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", formatTable(getSelectedRows(), "\t"));
    event.preventDefault();
    target.textContent = "Copied";
  }, { once: true });
  document.execCommand("copy");
};

data.columns.forEach((column, index) => getElement("color-column").add(new Option(column.name, index)));
for (const id of ["x-axis", "y-axis"]) data.axes.forEach((_, index) => getElement(id).add(new Option(index + 1, index)));
getElement("color-column").parentElement.hidden = !data.columns.length;
getElement("axes").hidden = data.axes.length < 3;
getElement("thumbnail-mode").parentElement.hidden = !data.atlas;
renderHighlights();
renderClusters();
initializeReview();
// Discard the saved state if the file was overwritten, because its row indices may be stale.
const { checksum } = data;
updateState({ ...(history.state?.checksum === checksum ? history.state : {}), checksum });
new ResizeObserver(requestRedraw).observe(canvas);
document.body.dataset.ready = "true";
