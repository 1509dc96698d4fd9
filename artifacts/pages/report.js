const data = JSON.parse(document.getElementById("data").textContent);

const textOf = (entry) => entry.text ?? entry;

function line({ text, tone, label }) {
  if (tone === "verbatim" && !label) return html("pre", {}, text);
  const said = tone === "code" || tone === "verbatim" ? html("code", {}, text) : text;
  return html("p", { class: tone === "warning" ? "note" : `line ${tone}` }, label && html("strong", {}, `${label}: `), said);
}

function listing({ title, headings, rows }) {
  const kind = (index) => ({ class: headings[index].startsWith(">") && "number" });
  const head = html("tr", {}, headings.map((heading, index) => html("th", kind(index), heading.replace(/^[<=>]/, ""))));
  const body = rows.map((row) => html("tr", {}, row.map((entry, index) => html("td", kind(index), textOf(entry)))));
  const table = html("table", {}, html("thead", {}, head), html("tbody", {}, body));
  return html("section", { class: "listing", "aria-label": title || null }, title && html("h3", {}, title), html("div", { class: "scroll" }, table));
}

// `item` draws an entry of a numbered list.
function blocks(told, item) {
  return told.map((block) => {
    if (block.rows) return listing(block);
    if (block.lines) return item(block);
    if (!block.parts) return line(block);
    const isCode = block.parts.every((part) => part.tone === "code");
    return [html("h3", {}, block.title), isCode ? block.parts.map((part) => html("pre", {}, part.text)) : blocks(block.parts, item)];
  });
}

function culpritCard({ title, rest, lines, rank }, view) {
  const { picture, handles, sample } = view.cell.culprits[rank - 1];
  const last = view.operators.findLast((row) => handles.includes(row.handle));
  const figures = picture && [
    histogram([[picture.right, "accumulated"], [picture.wrong, "local"]], picture.value_range, [key("should be", "accumulated"), key("is", "local"), "log counts"]),
    histogram([[picture.errors, "local"]], picture.error_range, `The error, on sample ${sample}.${picture.nonfinite ? ` ${picture.nonfinite} are NaN or Inf.` : ""}`),
    heatMap(picture.error_map, "map", `Largest error over the last two axes of [${picture.shape.join(", ")}].`),
    picture.by_channel.length > 1 && heatMap([picture.by_channel], "strip", "Largest error along axis 1."),
  ];
  return html(
    "details",
    { class: "culprit", open: rank === 1 && "" },
    html("summary", {}, html("strong", {}, `${rank}. ${title}`), rest.text),
    lines.map(line),
    last && html("p", {}, html("a", { href: view.link(last) }, "Show it in the graph")),
    figures && html("div", { class: "figures" }, figures),
  );
}

// The findings come first. Any other section is part of a fix.
function story(view) {
  const [{ title, status, reason, parts }, ...rest] = view.cell.told;
  const [cure, ...pasted] = rest.filter((block) => block.parts);
  const front = view.cell.front.length > 0 && sizeAgainstFigure(cure.parts.find((part) => part.rows).title, view.cell.front);
  return [
    html("h2", {}, `${title}: `, html("span", { class: status.tone }, status.text)),
    reason && html("p", {}, reason.replace(/\.?$/, ".")),
    rest.filter((block) => !block.parts).map(line),
    cure && html("div", { id: "cure" }, html("h3", {}, `Fix: ${cure.status.text}`), blocks([...cure.parts, ...pasted]), front),
    blocks(parts, (item) => culpritCard(item, view)),
  ];
}

function costSection({ partitions, told }) {
  const fallback = ({ title, lines, rank }) => html("div", { class: "fallback" }, html("strong", {}, `${rank}. ${title}`), lines.map(line));
  const tables = told.filter((block) => block.rows).map(listing);
  return [blocks(told.filter((block) => block.parts), fallback), html("div", { class: "listings" }, partitions.length > 0 && bars("Time by partition", partitions), tables)];
}

// What the parts of one cell's page share.
function viewOf(index) {
  const cell = data.cells[index];
  const operators = unpackOperators(cell.operators, data.strings);
  const byHandle = new Map(operators.toReversed().map((row) => [row.handle, row]));
  const isSibling = (other, at) => at !== index && other.model === cell.model && other.operators.length > 0;
  return {
    index,
    cell,
    operators,
    blamed: new Set(cell.culprits.flatMap((culprit) => culprit.handles)),
    targets: data.cells.flatMap((other, at) => (isSibling(other, at) ? [[at, other.target]] : [])),
    link: (row) => `#cell-${index}/op-${row.id}`,
    measuredAs: (row) => (row.local === null && row.group !== row.handle && byHandle.get(row.group)) || row,
  };
}

// The first culprit, or else the operator with the largest error of its own.
function firstOperator({ cell, operators }) {
  const lowest = worst(operators.map((row) => row.own));
  return operators.findLast((row) => cell.culprits[0]?.handles.includes(row.handle)) ?? operators.find((row) => row.own === lowest);
}

function explorer(view) {
  const [graph, table] = [graphView(view), operatorTable(view)];
  const [panel, found] = [html("aside", { id: "operator" }), html("span", { id: "found" })];

  function oninput() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const rows = words.length ? view.operators.filter((row) => matches(row, words)) : [];
    const links = rows.slice(0, 5).map((row) => html("a", { href: view.link(row) }, `${row.id} ${row.op}`));
    found.replaceChildren(...links, rows.length > 5 ? `and ${rows.length - 5} more` : words.length && !rows.length ? "No operator matches." : "");
    graph.search(words);
    table.search(words);
  }

  const onkeydown = (event) => event.key === "Enter" && found.querySelector("a")?.click();
  const search = html("input", { type: "search", placeholder: "Search by handle, name, module or source", "aria-label": "Search", oninput, onkeydown });

  function choose(row) {
    graph.choose(row.handle);
    panel.replaceChildren(html("div", {}, operatorPanel(row, view)));
  }

  const element = html("section", { id: "explorer" }, html("h3", {}, "Graph"), search, found, html("div", { class: "panes" }, graph.element, panel));
  return { element, table: table.element, panel, choose };
}

function showCell(index) {
  const view = viewOf(index);
  const { cell, operators } = view;
  const gaps = GAPS.toReversed().filter((name) => operators.some((row) => row[name] !== null));
  const [inside, compared] = [operators.length > 0 && explorer(view), compareView(view, data)];
  for (const link of document.querySelectorAll(".verdict")) link.toggleAttribute("aria-current", link.hash === `#cell-${index}`);
  const content = html(
    "div",
    {},
    story(view),
    cell.byStep.length > 1 && [html("h3", {}, "Error after each step of the lowering"), errorByStep(cell.byStep, cell.limit)],
    cell.calls.length > 1 && [html("h3", {}, "Error by call"), errorByCall(cell.calls, cell.limit)],
    cell.layers.length > 0 && bars("Error by layer", cell.layers),
    cell.sizes.length > 0 && [html("h3", {}, "Error by size"), errorBySize(cell.sizes, cell.limit)],
    inside && inside.element,
    gaps.length > 0 && [
      html("h3", {}, "Error along the graph"),
      alongHandles("along-graph", operators, gaps.map((name) => [name, name, name]), view, "SQNR by handle; lower is worse."),
      compared.element,
    ],
    cell.trend.length > 1 && [html("h3", {}, "Trend"), trendOverRuns(cell.trend, cell.limit)],
    cell.metrics.filter((metric) => metric.runs.length > 1).map(metricOverRuns),
    cell.costs && costSection(cell.costs),
    inside && [html("h3", {}, "Operators"), gaps.length === 0 && html("p", { class: "quiet" }, `None was measured: ${operators[0].reason}.`), inside.table],
  );
  document.getElementById("cell").replaceChildren(content);
  return { view, inside, compared };
}

let shown = null;

// A link is #cell-N, and then perhaps /op-HANDLE or /against-CELL.
function follow() {
  const [, asked, id, against] = /^#cell-(\d+)(?:\/op-([\d.]+)|\/against-(\w+))?$/.exec(location.hash) ?? [];
  const firstWith = (tone) => data.cells.findIndex((cell) => cell.tone === tone);
  const index = data.cells[asked] ? Number(asked) : [firstWith("bad"), firstWith("known"), 0].find((at) => at >= 0);
  const isNew = shown?.view.index !== index;
  if (isNew) shown = showCell(index);
  const { view, inside, compared } = shown;
  const row = view.operators.find((each) => each.id === id);
  if (inside && (row || isNew)) inside.choose(row ?? firstOperator(view));
  if (!id) compared.choose(against);
  const section = document.getElementById("cell");
  if (row) inside.panel.scrollIntoView({ block: "nearest" });
  else if (against) document.getElementById("compare")?.scrollIntoView();
  else if (asked && isNew && section.getBoundingClientRect().top > innerHeight * 0.7) section.scrollIntoView();
}

addEventListener("hashchange", follow);
follow();
