// Hit testing against the last frame, so that the pointer finds what is drawn on top.

const PICK_DISTANCE = 9; // from the pointer to the center of a point

const isInBox = ({ left, top, width, height }, x, y) => x >= left && x < left + width && y >= top && y < top + height;
const findThumbnailAt = (x, y) => scene.thumbnails.find((thumbnail) => isInBox(thumbnail, x, y));

/** Return the distance from (`x`, `y`) to the point of `row`, between the pixels that are drawn. */
function getPixelDistance(row, x, y) {
  const toPixel = (position) => Math.floor(position * devicePixelRatio);
  return Math.hypot(toPixel(scene.x[row]) - toPixel(x), toPixel(scene.y[row]) - toPixel(y)) / devicePixelRatio;
}

/** Return the points within `maxDistance` of (`x`, `y`), topmost first. A row may occur in two layers. */
function findPointsNear(x, y, maxDistance) {
  return scene.layers.flatMap(({ rows, radius }) => {
    const nearRows = rows.filter((row) => Math.abs(scene.x[row] - x) <= maxDistance && Math.abs(scene.y[row] - y) <= maxDistance);
    return Array.from(nearRows, (row) => ({ row, radius, distance: getPixelDistance(row, x, y) }));
  }).reverse();
}

/** Return the row that is drawn at a canvas position, followed by those whose centers it covers. */
function findRowsAt([x, y]) {
  const listRows = (topRow, points) => [...new Set([topRow, ...points.map(({ row }) => row)])];
  const thumbnail = findThumbnailAt(x, y);
  if (thumbnail) {
    const points = findPointsNear(x, y, THUMBNAIL_SIZE);
    return listRows(thumbnail.row, points.filter(({ row }) => isInBox(thumbnail, scene.x[row], scene.y[row])));
  }
  const isCovering = ({ distance, radius }) => distance <= radius;
  const isUncovered = ({ row }) => !findThumbnailAt(scene.x[row], scene.y[row]);
  const points = findPointsNear(x, y, PICK_DISTANCE);
  const point = points.find(isCovering) ?? points.toSorted((a, b) => a.distance - b.distance).find(isUncovered);
  return point ? listRows(point.row, findPointsNear(scene.x[point.row], scene.y[point.row], PICK_DISTANCE).filter(isCovering)) : [];
}

/** Return the rows of visible classes inside the polygon `vertices`, by ray casting with the even-odd rule. */
function findRowsInPolygon(vertices) {
  const isInside = (x, y) => vertices.reduce((isOdd, [x1, y1], index) => {
    const [x2, y2] = vertices.at(index - 1);
    return isOdd !== (y1 > y !== y2 > y && x < x1 + ((x2 - x1) * (y - y1)) / (y2 - y1));
  }, false);
  return partitionByViewport(filterVisibleRows(allRows)).inside.filter((row) => isInside(scene.x[row], scene.y[row]));
}
