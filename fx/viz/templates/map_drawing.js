// Canvas rendering of points, thumbnails and highlight markers. Positions are in CSS pixels.

const canvas = getElement("map"), mapContext = canvas.getContext("2d");
const MARGIN = 34, THUMBNAIL_SIZE = 56, MAX_THUMBNAILS = 4000, UNSELECTED_OPACITY = 0.16, REFERENCE_OPACITY = 0.4;

/** The last frame: positions by row, the `layers` of points from the bottom up, and the boxes of `thumbnails`. */
let scene = { x: [], y: [], layers: [], thumbnails: [], offscreenCount: 0 };

/** Return a fixed random permutation, so that the last class does not occlude the others. */
function makePermutation(count) {
  const order = new Int32Array(count);
  for (let index = 0, seed = 1; index < count; index++) {
    seed = (seed * 48271) % 2147483647;
    const swapIndex = seed % (index + 1);
    [order[index], order[swapIndex]] = [order[swapIndex], index];
  }
  return order;
}

const drawOrder = makePermutation(allRows.length), referenceOrder = makePermutation(data.referenceAxes?.[0].length ?? 0);

function getExtent(values) {
  let low = Infinity, high = -Infinity;
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}

/** Return the pixels per unit of `state.view`, and functions from data coordinates to those units. */
function getProjection() {
  const { ranges } = data, spans = [state.xAxis, state.yAxis].map((axis) => ranges[axis][1] - ranges[axis][0]);
  const maxSpan = Math.max(...spans) || 1;
  const makeNormalizer = (axis) => (value) => 0.5 + (value - (ranges[axis][0] + ranges[axis][1]) / 2) / maxSpan;
  const viewport = [canvas.clientWidth, canvas.clientHeight].map((size) => Math.max(size - 2 * MARGIN, 1));
  const fitScale = maxSpan * Math.min(...viewport.map((size, index) => size / Math.max(spans[index], maxSpan / 10)));
  return { scale: fitScale * state.view.zoom, normalizeX: makeNormalizer(state.xAxis), normalizeY: makeNormalizer(state.yAxis) };
}

function projectPoints(axes) {
  const { scale, normalizeX, normalizeY } = getProjection(), { clientWidth, clientHeight } = canvas;
  return {
    x: axes[state.xAxis].map((value) => clientWidth / 2 + (normalizeX(value) - state.view.x) * scale),
    y: axes[state.yAxis].map((value) => clientHeight / 2 - (normalizeY(value) - state.view.y) * scale),
  };
}

function partitionByViewport(rows, { x, y } = scene) {
  const { clientWidth, clientHeight } = canvas;
  const isInside = (row) => x[row] >= 0 && x[row] <= clientWidth && y[row] >= 0 && y[row] <= clientHeight;
  return { inside: rows.filter(isInside), outside: rows.filter((row) => !isInside(row)) };
}

/** Write points directly into the ImageData `image`, which is 10 times faster than one path each. */
function rasterizePoints(image, { x, y }, rows, { codes, palette, radius, opacity = 1 }) {
  const { width, height, data: pixels } = image, ratio = devicePixelRatio;
  const maxOffset = Math.ceil(radius * ratio), kernel = [];
  for (let dy = -maxOffset; dy <= maxOffset; dy++) {
    for (let dx = -maxOffset; dx <= maxOffset; dx++) {
      const coverage = Math.min(1, radius * ratio + 0.5 - Math.hypot(dy, dx));
      if (coverage > 0) kernel.push({ dy, dx, coverage });
    }
  }
  const blendChannel = (hex, start) => 255 - opacity * (255 - parseInt(hex.slice(start, start + 2), 16));
  const colors = palette.map((hex) => [1, 3, 5].map((start) => blendChannel(hex, start)));
  for (const row of rows) {
    const left = Math.floor(x[row] * ratio), top = Math.floor(y[row] * ratio);
    const color = colors[codes ? codes[row] : 0];
    for (const { dy, dx, coverage } of kernel) {
      if (left + dx < 0 || left + dx >= width || top + dy < 0 || top + dy >= height) continue;
      const offset = 4 * ((top + dy) * width + left + dx);
      for (let channel = 0; channel < 3; channel++) {
        pixels[offset + channel] += coverage * (color[channel] - pixels[offset + channel]);
      }
    }
  }
}

const getRadius = (pointCount) => Math.max(1, Math.min(4.5, 260 / Math.sqrt(pointCount)));

function drawScene() {
  const column = getColorColumn(), selectedRows = getSelectedRows();
  const style = { codes: column.colorCodes, palette: column.palette ?? data.colormap };
  scene = projectPoints(data.axes);
  const visible = partitionByViewport(filterVisibleRows(drawOrder)), visibleRows = visible.inside;
  const { inside: foreground, outside } = selectedRows ? partitionByViewport(selectedRows) : visible;
  const radius = getRadius(foreground.length);
  const hasOutline = data.referenceAxes && foreground.length < 1000; // distinguishes new from reference points
  const topLayer = { rows: foreground, radius: data.referenceAxes && !hasOutline ? 0.6 * radius : radius };
  const dimmedLayer = { rows: visibleRows, radius: getRadius(visibleRows.length), opacity: UNSELECTED_OPACITY };
  scene.layers = selectedRows ? [dimmedLayer, topLayer] : [topLayer];
  scene.offscreenCount = visible.outside.length;

  canvas.width = Math.max(1, canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.max(1, canvas.clientHeight * devicePixelRatio);
  const image = mapContext.createImageData(canvas.width, canvas.height);
  image.data.fill(255);
  if (data.referenceAxes) rasterizeReferencePoints(image, column);
  if (selectedRows) rasterizePoints(image, scene, visibleRows, { ...style, ...dimmedLayer });
  if (hasOutline) rasterizePoints(image, scene, foreground, { palette: ["#000000"], radius: radius + 1 });
  rasterizePoints(image, scene, foreground, { ...style, ...topLayer });
  mapContext.putImageData(image, 0, 0);

  mapContext.scale(devicePixelRatio, devicePixelRatio);
  for (const [index, highlight] of data.highlights.entries()) {
    for (const row of partitionByViewport(filterVisibleRows(highlight.rows)).inside) {
      drawMarker(mapContext, index, scene.x[row], scene.y[row], radius + 4);
    }
  }
  if (data.referenceAxes && state.activeRow !== null) drawNeighborLinks(state.activeRow);
  scene.thumbnails = drawThumbnails(foreground, style);
  scene.clusterNames = state.showsClusterNames && data.clusters ? drawClusterNames() : [];
  // Without a selection, arrows only show what the initial view omits.
  if (selectedRows || state.view.zoom <= 1) drawArrows(outside);
  if (state.activeRow !== null) drawActiveRing(state.activeRow);
}

function rasterizeReferencePoints(image, column) {
  const positions = projectPoints(data.referenceAxes), codes = column.referenceColorCodes;
  const rows = partitionByViewport(codes ? filterVisibleRows(referenceOrder, codes) : referenceOrder, positions).inside;
  const palette = codes ? column.palette : ["#aaaaaa"];
  rasterizePoints(image, positions, rows, { codes, palette, radius: getRadius(rows.length), opacity: REFERENCE_OPACITY });
}

/** Draw as many thumbnails as fit without overlap, topmost points first, and return their rows and boxes. */
function drawThumbnails(rows, { codes, palette }) {
  const isZoomed = state.view.zoom > 1.4 && rows.length <= MAX_THUMBNAILS;
  if (!data.atlas || state.thumbnailMode === "never" || (state.thumbnailMode === "zoomed" && !isZoomed)) return [];
  const size = Math.min(THUMBNAIL_SIZE, Math.max(28, data.atlas.tileSize)), { x, y } = scene, boxes = [];
  const hasOverlap = (a, b) => Math.abs(x[a] - x[b]) < size && Math.abs(y[a] - y[b]) < size;
  for (const row of rows.slice(-2 * MAX_THUMBNAILS).reverse()) {
    if (boxes.some((box) => hasOverlap(row, box.row))) continue;
    const thumbnail = getThumbnail(row), scale = (size - 4) / Math.max(thumbnail.width, thumbnail.height);
    const width = thumbnail.width * scale, height = thumbnail.height * scale;
    const left = x[row] - width / 2, top = y[row] - height / 2;
    mapContext.fillStyle = palette[codes[row]];
    mapContext.fillRect(left - 2, top - 2, width + 4, height + 4);
    boxes.push({ row, left: left - 2, top: top - 2, width: width + 4, height: height + 4 });
    if (thumbnail.image.complete) mapContext.drawImage(thumbnail.image, ...thumbnail.box, left, top, width, height);
    else thumbnail.loaded.then(requestRedraw);
    data.highlights.forEach((highlight, index) => {
      if (highlight.rows.includes(row)) drawMarker(mapContext, index, left, top, 6);
    });
  }
  return boxes;
}

/** Write each cluster's name next to its center, largest first, unless it overlaps another. Return those written. */
function drawClusterNames() {
  const { names, axes } = data.clusters, { x, y } = projectPoints(axes), lineHeight = 17, boxes = [];
  Object.assign(mapContext, { font: "600 13px system-ui, sans-serif", textAlign: "center", textBaseline: "middle", lineJoin: "round" });
  for (const cluster of partitionByViewport(Int32Array.from(names.keys()), { x, y }).inside) {
    const text = truncateText(names[cluster], 60), width = mapContext.measureText(text).width + 8;
    const centerX = Math.max(width / 2, Math.min(canvas.clientWidth - width / 2, x[cluster]));
    const isFree = (top) => boxes.every((box) => Math.abs(box.centerX - centerX) > (box.width + width) / 2 || Math.abs(box.centerY - top) >= lineHeight);
    const centerY = [-1, 1, -2].map((offset) => Math.max(lineHeight / 2, y[cluster] + offset * lineHeight)).find(isFree);
    if (centerY === undefined) continue;
    boxes.push({ text, centerX, centerY, width });
    Object.assign(mapContext, { strokeStyle: "#ffffffe0", lineWidth: 5 }).strokeText(text, centerX, centerY);
    Object.assign(mapContext, { fillStyle: "#111" }).fillText(text, centerX, centerY);
  }
  return boxes.map(({ text }) => text);
}

/** Draw a line from the point of `row` to each of its neighbors among the reference points. */
function drawNeighborLinks(row) {
  const { x, y } = projectPoints(data.referenceAxes);
  mapContext.beginPath();
  for (const { index } of getNeighbors(row)) {
    mapContext.moveTo(scene.x[row], scene.y[row]);
    mapContext.lineTo(x[index], y[index]);
  }
  strokeWithHalo(mapContext);
}

/** Draw a square, a triangle or a diamond, depending on `highlightIndex`. */
function drawMarker(context, highlightIndex, x, y, radius) {
  const [vertexCount, rotation] = [[4, 0.5], [3, 0], [4, 0]][highlightIndex % 3];
  context.beginPath();
  for (let index = 0; index < vertexCount; index++) {
    const angle = (2 * Math.PI * (index + rotation)) / vertexCount;
    context.lineTo(x + 1.3 * radius * Math.sin(angle), y - 1.3 * radius * Math.cos(angle));
  }
  context.closePath();
  strokeWithHalo(context);
}

function strokeWithHalo(context) {
  for (const [strokeStyle, lineWidth] of [["white", 3], ["black", 1.3]]) {
    Object.assign(context, { strokeStyle, lineWidth }).stroke();
  }
}

/** Draw arrows at the edge of the viewport that point to the offscreen `rows`. */
function drawArrows(rows) {
  const centerX = canvas.clientWidth / 2, centerY = canvas.clientHeight / 2, binWidth = Math.PI / 45;
  const getAngleBin = (row) => Math.round(Math.atan2(scene.y[row] - centerY, scene.x[row] - centerX) / binWidth);
  mapContext.fillStyle = "black";
  for (const bin of new Set(rows.map(getAngleBin))) {
    const cos = Math.cos(bin * binWidth), sin = Math.sin(bin * binWidth);
    const distance = Math.min((centerX - 3) / Math.abs(cos), (centerY - 3) / Math.abs(sin));
    mapContext.save();
    mapContext.transform(cos, sin, -sin, cos, centerX + distance * cos, centerY + distance * sin);
    mapContext.fill(new Path2D("M0 0 L-14 6 L-14 -6 Z"));
    mapContext.restore();
  }
}

function drawActiveRing(row) {
  mapContext.beginPath();
  const hasThumbnail = scene.thumbnails.some((thumbnail) => thumbnail.row === row);
  mapContext.arc(scene.x[row], scene.y[row], hasThumbnail ? 0.72 * THUMBNAIL_SIZE : 12, 0, 2 * Math.PI);
  strokeWithHalo(mapContext);
}

/** Draw the lasso or box during a drag. */
function drawSelectionPolygon(vertices) {
  const overlay = Object.assign(getElement("overlay"), { width: canvas.clientWidth, height: canvas.clientHeight });
  const context = overlay.getContext("2d");
  for (const [x, y] of vertices) context.lineTo(x, y);
  context.closePath();
  strokeWithHalo(context);
}

let frameRequestId = 0;

function requestRedraw() {
  frameRequestId ||= requestAnimationFrame(() => {
    frameRequestId = 0;
    if (state.isReviewing) return;
    drawScene();
    renderCounts();
  });
}
