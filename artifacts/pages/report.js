const data = JSON.parse(document.getElementById("data").textContent);
// The table draws this many rows at a time, which keeps it quick with thousands of operators.
const PAGE = 200;
const COLUMNS = [
  ["handle", "handle", true],
  ["op", "operator"],
  ["module", "module"],
  ["place", "runs in"],
  ["local", "local", true],
  ["quantization", "quantization", true],
  ["accumulated", "accumulated", true],
  ["effect", "effect", true],
  ["source", "source"],
];

function unpack([handle, output, op, module, source, reason, partition, local, quantization, accumulated, effect]) {
  [op, module, source, reason] = [op, module, source, reason].map((index) => data.strings[index]);
  const place = partition === null ? "cpu" : `delegate ${partition}`;
  const words = `${handle} ${op} ${module} ${place} ${source}`.toLowerCase();
  return { handle, output, op, module, source, reason, partition, place, local, quantization, accumulated, effect, words };
}

function culpritCard(culprit, rank) {
  const { picture } = culprit;
  const figures = picture && [
    histogram([[picture.right, "accumulated"], [picture.wrong, "local"]], picture.value_range, [key("should be", "accumulated"), key("is", "local"), "log counts"]),
    histogram([[picture.errors, "local"]], picture.error_range, `The error, on sample ${culprit.sample}.${picture.nonfinite ? ` ${picture.nonfinite} are NaN or Inf.` : ""}`),
    heatMap(picture.error_map, "map", `Largest error over the last two axes of [${picture.shape.join(", ")}].`),
    picture.by_channel.length > 1 && heatMap([picture.by_channel], "strip", "Largest error along axis 1."),
  ];
  return html(
    "details",
    { class: "culprit", open: rank === 0 && "" },
    html("summary", {}, html("strong", {}, `${rank + 1}. ${culprit.title}`), `, ${culprit.cause}`),
    html("p", {}, html("code", {}, culprit.source)),
    html("p", {}, culprit.finding),
    html("p", {}, html("strong", {}, "Next: "), culprit.advice),
    figures && html("div", { class: "figures" }, figures),
  );
}

function cureCard(cure) {
  const row = (tag, [name, ...figures]) => html("tr", {}, html("th", {}, name), figures.map((figure) => html(tag, {}, figure)));
  const front = cure.points.length > 0 && [listing(cure.front), sizeAgainstFigure(cure.front[0], cure.points)];
  const details = cure.changes.length > 0 && [
    html("ul", {}, cure.changes.map((change) => html("li", {}, change))),
    html("table", {}, row("th", ["", "before", "after"]), cure.figures.map((figures) => row("td", figures))),
    html("p", {}, cure.proof),
    ...(front || []),
    cure.sweep && html("p", {}, "In the sweep file, in place of this target:"),
    cure.sweep && html("pre", {}, cure.sweep),
    html("p", {}, "In your own export script:"),
    html("pre", {}, cure.script),
  ];
  const notes = cure.notes.map((note) => html("p", { class: "note" }, note));
  return html("div", { id: "cure" }, html("h3", {}, `Fix: ${cure.headline}`), notes, details || front);
}

function listing([title, headings, rows]) {
  const kind = (index) => ({ class: headings[index].startsWith(">") && "number" });
  const head = html("tr", {}, headings.map((heading, index) => html("th", kind(index), heading.replace(/^>/, ""))));
  const body = rows.map((row) => html("tr", {}, row.map((text, index) => html("td", kind(index), text))));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, body));
  return html("section", { class: "listing", "aria-label": title }, html("h3", {}, title), html("div", { class: "scroll" }, table));
}

function operatorRow(row, columns, blamed) {
  const cells = columns.map(([name, , isNumber]) => {
    if (name === "handle") return html("td", { class: "number" }, row.output ? `${row.handle}.${row.output}` : String(row.handle));
    if (name === "source") return html("td", {}, html("code", {}, row.source));
    if (name === "local" && row.local === null) return html("td", { class: "quiet" }, row.reason.replace("measured with operator", "with"));
    return isNumber ? html("td", { class: "number" }, decibels(row[name])) : html("td", {}, row[name]);
  });
  return html("tr", { class: blamed.has(row.handle) && "blamed" }, cells);
}

function operatorTable(operators, blamed) {
  const columns = COLUMNS.filter(([name]) => operators.some((row) => row[name] !== null));
  const state = { sort: "handle", direction: 1, shown: PAGE };
  const body = html("tbody");
  const count = html("span", { id: "count", class: "quiet" });
  const more = html("button", { id: "more", onclick: () => draw({ shown: state.shown + 5 * PAGE }) }, "Show more");
  const search = html("input", { type: "search", placeholder: "Search operators, modules and source", "aria-label": "Search", oninput: () => draw({ shown: PAGE }) });
  const headings = columns.map(([name, title, isNumber]) => {
    const onclick = () => draw({ sort: name, direction: state.sort === name ? -state.direction : 1, shown: PAGE });
    return html("th", { class: isNumber && "number" }, html("button", { onclick }, title));
  });
  const collator = new Intl.Collator("en", { numeric: true });

  function compare(first, second) {
    const [a, b] = [first, second].map((row) => (row[state.sort] === BROKEN ? -1e9 : row[state.sort]));
    if (a === null || b === null) return (a === null) - (b === null);
    return state.direction * (typeof a === "number" ? a - b : collator.compare(a, b));
  }

  function draw(changes) {
    Object.assign(state, changes);
    const words = search.value.toLowerCase().split(/\s+/);
    const rows = operators.filter((row) => words.every((word) => row.words.includes(word))).sort(compare);
    body.replaceChildren(...rows.slice(0, state.shown).map((row) => operatorRow(row, columns, blamed)));
    count.textContent = `${rows.length} of ${operators.length} operators. Figures are SQNR in dB.`;
    more.hidden = rows.length <= state.shown;
    const order = state.direction > 0 ? "ascending" : "descending";
    headings.forEach((heading, index) => heading.setAttribute("aria-sort", columns[index][0] === state.sort ? order : "none"));
  }

  draw({});
  const table = html("table", { id: "operators" }, html("thead", {}, html("tr", {}, headings)), body);
  return html("div", {}, search, count, html("div", { class: "scroll" }, table), more);
}

function costSection({ fallbacks, listings }) {
  const items = fallbacks.map(([what, ...rest]) => html("li", {}, html("strong", {}, what), rest.map((line) => html("div", {}, line))));
  return [
    items.length > 0 && [html("h3", {}, "Left on the CPU, the dearest first"), html("ol", { class: "fallbacks" }, items)],
    html("div", { class: "listings" }, listings.map(listing)),
  ];
}

function chosenCell() {
  const asked = Number(/^#cell-(\d+)$/.exec(location.hash)?.[1]);
  if (data.cells[asked]) return asked;
  const firstWith = (tone) => data.cells.findIndex((cell) => cell.tone === tone);
  return [firstWith("bad"), firstWith("known"), 0].find((index) => index >= 0);
}

function showCell() {
  const index = chosenCell();
  const cell = data.cells[index];
  const operators = cell.operators.map(unpack);
  const isMeasured = operators.some((row) => row.local !== null);
  const blamed = new Set(cell.culprits.flatMap((culprit) => culprit.handles));
  for (const link of document.querySelectorAll(".verdict")) link.toggleAttribute("aria-current", link.hash === `#cell-${index}`);
  const content = html(
    "div",
    {},
    html("h2", {}, `${cell.name}: `, html("span", { class: cell.tone }, cell.verdictText)),
    cell.problem && html("p", {}, `${cell.problem}.`),
    html("p", { class: "quiet" }, cell.facts),
    cell.steps && html("p", { id: "steps" }, html("strong", {}, "After each step: "), cell.steps),
    cell.lines.map(([label, text]) => html("p", { class: "line" }, html("strong", {}, `${label}: `), text)),
    cell.notes.map((note) => html("p", { class: "note" }, note)),
    cell.error && [html("pre", {}, cell.error.message), cell.error.log && html("p", {}, "Log: ", html("code", {}, cell.error.log))],
    cell.cure && cureCard(cell.cure),
    cell.culprits.map(culpritCard),
    cell.calls.length > 1 && [html("h3", {}, "Error by call"), errorByCall(cell.calls, cell.limit)],
    html("div", { class: "listings" }, cell.listings.map(listing)),
    cell.sizes.length > 0 && [html("h3", {}, "Error by size"), errorBySize(cell.sizes, cell.limit)],
    isMeasured && [html("h3", {}, "Error along the graph"), errorAlongGraph(operators, blamed, cell.limit)],
    cell.trend.length > 1 && [html("h3", {}, "Trend"), trendOverRuns(cell.trend, cell.limit)],
    cell.metrics.filter((metric) => metric.runs.length > 1).map(metricOverRuns),
    cell.costs && costSection(cell.costs),
    operators.length > 0 && [
      html("h3", {}, "Operators"),
      !isMeasured && html("p", { class: "quiet" }, `None was measured: ${operators[0].reason}.`),
      operatorTable(operators, blamed),
    ],
  );
  document.getElementById("cell").replaceChildren(content);
}

addEventListener("hashchange", () => {
  showCell();
  const section = document.getElementById("cell");
  if (section.getBoundingClientRect().top > innerHeight * 0.7) section.scrollIntoView();
});
showCell();
