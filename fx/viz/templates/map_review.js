// The review of findings. Each row of each finding gets a decision, which is saved as CSV and never applied.

const MAX_CARDS = 24, MAX_CARD_COLUMNS = 40;
const KEEP = { action: "keep" }, REMOVE = { action: "remove" };
const findings = data.review?.findings ?? [];
const storageKey = `fx-decisions-${data.checksum}`;
const findColumn = (name) => data.columns.find((column) => column.name === name);
const labelColumn = findColumn(data.review?.labelColumn);
const cardColumns = ownColumns.filter(({ name }) => data.review?.cardColumns.includes(name)).slice(0, MAX_CARD_COLUMNS);

/** The `{ action, label }` of each decided row, by the key "finding index:row". */
let decisions = {};
let isStored = true; // false where the browser denies storage, as in a notebook's iframe

function accessStorage(callback) {
  try {
    callback(localStorage);
  } catch {
    isStored = false;
  }
}

const loadDecisions = () => accessStorage((storage) => { decisions = JSON.parse(storage.getItem(storageKey)) ?? {}; });
const getDecision = (findingIndex, row) => decisions[`${findingIndex}:${row}`];
const isDecided = (findingIndex) => findings[findingIndex].rows.every((row) => getDecision(findingIndex, row));
const formatDecision = ({ action, label }) => (action === "relabel" ? `relabel as ${label}` : action);

/** The indices of the findings that contain each row. */
const findingsByRow = new Map();
findings.forEach(({ rows }, index) => rows.forEach((row) => findingsByRow.set(row, [...(findingsByRow.get(row) ?? []), index])));

/** Set the decision of `rows` in the open finding to `makeDecision(row)`, which is undefined to clear it. */
function setDecisions(rows, makeDecision) {
  for (const row of rows) decisions[`${state.findingIndex}:${row}`] = makeDecision(row);
  accessStorage((storage) => storage.setItem(storageKey, JSON.stringify(decisions)));
  renderReview();
}

function openFinding(index) {
  updateState({ isReviewing: true, findingIndex: Math.max(0, Math.min(findings.length - 1, index)) });
  getElement("finding").scrollTop = 0;
  document.querySelector("#findings [aria-current=true]").scrollIntoView({ block: "nearest" });
}

/** Return the commands of the open finding, each with its `key`, its `text` and the function to `run`. */
function getReviewCommands() {
  const index = state.findingIndex, { rows, likelyLabel } = findings[index], suffix = rows.length > 1 ? " all" : "";
  const makeCommand = (key, text, makeDecision) => ({
    key,
    text,
    run: () => { setDecisions(rows, makeDecision); openFinding(index + 1); },
  });
  const makeKeepOnlyCommand = (keptRow, position) =>
    makeCommand(`${position + 1}`, `Keep only #${position + 1}`, (row) => (row === keptRow ? KEEP : REMOVE));
  const relabelCommand = makeCommand("l", `Relabel as ${likelyLabel}`, () => ({ action: "relabel", label: likelyLabel }));
  return [
    { key: "ArrowLeft", text: "Previous", run: () => openFinding(index - 1) },
    { key: "ArrowRight", text: "Next", run: () => openFinding(index + 1) },
    ...(rows.length > 1 ? rows.slice(0, 9).map(makeKeepOnlyCommand) : []),
    ...(likelyLabel === null ? [] : [relabelCommand]),
    makeCommand("k", `Keep${suffix}`, () => KEEP),
    makeCommand("r", `Remove${suffix}`, () => REMOVE),
    { key: "u", text: "Undecided", run: () => setDecisions(rows, () => undefined) },
    { key: "m", text: "Show on map", run: () => showOnMap(rows) },
  ];
}

function showOnMap(rows) {
  updateState({ isReviewing: false, hiddenCodes: [] });
  selectRows(Int32Array.from(rows));
  setActiveRow(rows[0]);
  zoomToRows(rows);
}

function handleReviewKey(event) {
  const key = { ArrowUp: "ArrowLeft", ArrowDown: "ArrowRight" }[event.key] ?? event.key;
  const command = getReviewCommands().find((candidate) => candidate.key.toLowerCase() === key.toLowerCase());
  // A held key may navigate, but must not decide findings that were never seen.
  if (!command || (event.repeat && !key.startsWith("Arrow"))) return;
  event.preventDefault();
  command.run();
}

function createDecisionControls(row) {
  const decision = getDecision(state.findingIndex, row);
  const createButton = (text, choice) =>
    createElement("button", { ariaPressed: decision?.action === choice.action, onclick: () => setDecisions([row], () => choice) }, text);
  const controls = [createButton("Keep", KEEP), createButton("Remove", REMOVE)];
  if (labelColumn) {
    const onchange = ({ target }) => setDecisions([row], () => (target.value ? { action: "relabel", label: target.value } : undefined));
    const options = data.review.classes.map((label) => new Option(label, label, false, label === decision?.label));
    controls.push(createElement("select", { ariaLabel: "New label", onchange }, new Option("Relabel as…", ""), ...options));
  }
  return createElement("p", { className: "controls" }, ...controls);
}

function createReviewCard(row, position, rows) {
  const previewUrl = data.review.previews[row], decision = getDecision(state.findingIndex, row);
  const otherDecisions = findingsByRow.get(row).filter((index) => index !== state.findingIndex && getDecision(index, row));
  const formatOther = (index) => `Decided under “${findings[index].title}”: ${formatDecision(getDecision(index, row))}`;
  return createElement(
    "article",
    { className: `card ${decision?.action ?? ""}` },
    createElement("h3", {}, `${rows.length > 1 ? `#${position + 1} · ` : ""}Row ${data.rowNumbers[row]}`, createBadge(decision)),
    previewUrl ? createElement("img", { src: previewUrl, alt: "" }) : "",
    createDecisionControls(row),
    ...otherDecisions.map((index) => createElement("p", { className: "muted" }, formatOther(index))),
    createCellTable(row, cardColumns),
  );
}

const createBadge = (decision) =>
  (decision ? createElement("span", { className: `badge ${decision.action}` }, formatDecision(decision)) : "");

function renderFinding() {
  const { title, summary, rows, neighbors } = findings[state.findingIndex];
  const createButton = ({ key, text, run }) => {
    const symbol = { ArrowLeft: "←", ArrowRight: "→" }[key] ?? key.toUpperCase();
    return createElement("button", { onclick: run }, createElement("kbd", {}, symbol), " ", text);
  };
  const createNeighbor = (row) => createTile(row, labelColumn ? formatCell(labelColumn, row) : "", summarizeRow(row, labelColumn));
  const neighborTiles = createElement("div", { className: data.atlas ? "tiles" : "" }, ...neighbors.map(createNeighbor));
  const overflowText = `The commands at the top also apply to the other ${formatCount(rows.length - MAX_CARDS)} rows.`;
  getElement("finding-title").textContent = `${title}: ${summary}`;
  getElement("commands").replaceChildren(...getReviewCommands().map(createButton));
  getElement("finding").replaceChildren(
    ...rows.slice(0, MAX_CARDS).map((row, position) => createReviewCard(row, position, rows)),
    rows.length > MAX_CARDS ? createElement("p", { className: "muted" }, overflowText) : "",
    neighbors.length ? createElement("div", { id: "voters" }, createElement("h3", {}, "Nearest neighbors"), neighborTiles) : "",
  );
}

/** List the page of findings that contains the open one. */
function renderFindingList() {
  const start = state.findingIndex - (state.findingIndex % PAGE_SIZE), end = Math.min(findings.length, start + PAGE_SIZE);
  const createLink = (text, index) => createElement("button", { onclick: () => openFinding(index) }, text);
  const createEntry = ({ title, summary, rows }, offset) => {
    const index = start + offset, rowDecisions = rows.map((row) => getDecision(index, row)).filter(Boolean);
    const badges = [...new Map(rowDecisions.map((decision) => [formatDecision(decision), decision])).values()].map(createBadge);
    return createElement(
      "button",
      { className: "finding", ariaCurrent: index === state.findingIndex, onclick: () => openFinding(index) },
      createElement("div", {}, createElement("b", {}, title), ...badges),
      createElement("div", { className: "muted" }, summary),
      ...(data.atlas ? rows.slice(0, 5).map(createThumbnail) : [summarizeRow(rows[0], labelColumn)]),
    );
  };
  getElement("findings").replaceChildren(
    start ? createLink("Earlier findings", start - 1) : "",
    ...findings.slice(start, end).map(createEntry),
    end < findings.length ? createLink("Later findings", end) : "",
  );
}

function renderReview() {
  if (!state.isReviewing) return;
  const decidedCount = findings.filter((_, index) => isDecided(index)).length;
  const [position, total] = [state.findingIndex + 1, findings.length].map(formatCount);
  getElement("progress").textContent = `Finding ${position} of ${total} · ${formatCount(decidedCount)} decided`;
  getElement("storage-note").textContent = isStored ? "This browser remembers your decisions." : "Save before you close this page.";
  renderFinding();
  renderFindingList();
}

/** Download one line for each row of each finding. An undecided row has an empty decision. */
function saveDecisions() {
  const fields = ["finding", "group", "decision", "new_label"], idColumns = data.review.idColumns.map(findColumn);
  const idNames = idColumns.map(({ name }) => ([...fields, "row"].includes(name) ? `${name}_in_table` : name));
  const lines = findings.flatMap(({ kind, group, rows }, index) => rows.map((row) => {
    const { action = "", label = "" } = getDecision(index, row) ?? {};
    return [kind, String(group ?? ""), action, label, ...[rowNumberColumn, ...idColumns].map((column) => formatCell(column, row))];
  }));
  downloadCsv("decisions.csv", formatLines([[...fields, "row", ...idNames], ...lines], ","));
}

function initializeReview() {
  if (!findings.length) return;
  loadDecisions();
  addEventListener("storage", () => { loadDecisions(); renderReview(); }); // a change in another tab
  getElement("tabs").hidden = false;
  getElement("map-tab").onclick = () => updateState({ isReviewing: false });
  getElement("review-tab").onclick = () => openFinding(state.findingIndex);
  getElement("review-tab").append(` (${formatCount(findings.length)})`);
  getElement("save-decisions").onclick = saveDecisions;
  for (const { name, rows, kind } of data.highlights) {
    const indices = [...findings.keys()].filter((index) => findings[index].kind === kind);
    const onclick = () => openFinding(indices.find((index) => !isDecided(index)) ?? indices[0]);
    if (rows.length) getElement("finding-kinds").append(createElement("button", { onclick }, `${name} (${formatCount(indices.length)})`));
  }
}
