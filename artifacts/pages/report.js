const data = JSON.parse(document.getElementById("data").textContent);

const textOf = (entry) => entry.text ?? entry;

function line({ text, tone, label }) {
  if (tone === "verbatim" && !label) return html("pre", {}, text);
  const said = tone === "code" || tone === "verbatim" ? html("code", {}, text) : text;
  return html("p", { class: tone === "warning" ? "note" : `line ${tone}` }, label && html("strong", {}, `${label}: `), said);
}

// The word in which it first differs from the other text is marked.
function marked(text, other) {
  if (text === other) return text;
  const [own, others] = [[...text, ""], [...other]];
  const place = own.slice(0, own.findIndex((letter, at) => letter !== others[at])).join("").length;
  // In a script without spaces, it is one character.
  const rest = /^\s*([!-~]+|.)/su.exec(text.slice(place))?.[0] ?? "";
  const [from, to] = [/^\S/.test(rest) ? text.slice(0, place).search(/[!-~]*$/) : place, place + rest.length];
  return [text.slice(0, from), html("mark", { title: "The first token that differs" }, text.slice(from, to) || "(ends)"), text.slice(to)];
}

function listing({ title, headings, rows, left_out }, view) {
  const names = headings.map((heading) => heading.replace(/^[<=>]/, ""));
  const kind = (index) => ({ class: headings[index].startsWith(">") && "number" });
  const linked = names.findIndex((name) => ["handle", "module", "layer", "written in"].includes(name));

  function entry(row, index) {
    const text = textOf(row[index]);
    if (title === "Texts" && [1, 2].includes(index)) return marked(text, row[3 - index]);
    return index === linked ? view.linkTo(names[index] === "handle" ? view.byHandle.get(Number(text)) : view.worstIn(text), text) : text;
  }

  const head = html("tr", {}, names.map((name, index) => html("th", kind(index), name)));
  const body = rows.map((row) => html("tr", {}, row.map((_, index) => html("td", { ...kind(index), "data-label": names[index] }, entry(row, index)))));
  const table = html("table", { class: names.length > 3 && "stacks" }, html("thead", {}, head), html("tbody", {}, body));
  const heading = left_out ? `${title} (${rows.length} of ${rows.length + left_out})` : title;
  return html("section", { class: "listing", "aria-label": title || null }, title && html("h3", {}, heading), html("div", { class: "scroll" }, table));
}

// `item` draws an entry of a numbered list.
function blocks(told, view, item) {
  return told.map((block) => {
    if (block.rows) return listing(block, view);
    if (block.lines) return item(block);
    if (!block.parts) return line(block);
    const isCode = block.parts.every((part) => part.tone === "code");
    return [html("h3", {}, block.title), isCode ? block.parts.map((part) => html("pre", {}, part.text)) : blocks(block.parts, view, item)];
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
    cure && html("div", { id: "cure" }, html("h3", {}, `Fix: ${cure.status.text}`), blocks([...cure.parts, ...pasted], view), front),
    blocks(parts, view, (item) => culpritCard(item, view)),
    html("div", { id: "commands" }, view.cell.commands.map(([purpose, command]) => [html("p", {}, `${purpose}:`), html("pre", {}, command)])),
  ];
}

function costSection(view) {
  const { partitions, told, fallbacks } = view.cell.costs;
  // A view is not drawn, so it leads to the next operator that is.
  const first = (rank) => view.drawn.find((row) => row.handle >= fallbacks[rank - 1][0]);
  const fallback = ({ title, lines, rank }) => html("div", { class: "fallback" }, html("strong", {}, `${rank}. `, view.linkTo(first(rank), title)), lines.map(line));
  const slowestIn = (name) => view.drawn.filter((row) => row.place.replace("partly", "delegate") === name).sort((a, b) => b.ms - a.ms)[0];
  const byPartition = partitions.length > 0 && bars("Time by partition", partitions, (name) => view.linkTo(slowestIn(name), name));
  return [blocks(told.filter((block) => !block.rows), view, fallback), html("div", { class: "listings" }, byPartition, blocks(told.filter((block) => block.rows), view))];
}

// What the parts of one cell's page share.
function viewOf(index) {
  const cell = data.cells[index];
  const operators = unpackOperators(cell.operators, data.strings);
  const byHandle = new Map(operators.toReversed().map((row) => [row.handle, row]));
  const isSibling = (other, at) => at !== index && other.model === cell.model && other.operators.length > 0;
  const drawn = operators.filter((row) => row.isDrawn);
  const link = (row) => `#cell-${index}/op-${row.id}`;
  const measuredAs = (row) => (row.local === null && row.group !== row.handle && byHandle.get(row.group)) || row;

  function worstOf(rows) {
    const lowest = worst(rows.map((row) => measuredAs(row).own));
    return rows.find((row) => measuredAs(row).own === lowest);
  }

  const isIn = (name) => (row) => [row.module, row.path || "(root)"].some((path) => `${path}.`.startsWith(`${name}.`));
  return {
    index,
    cell,
    operators,
    drawn,
    byHandle,
    link,
    measuredAs,
    worstOf,
    blamed: new Set(cell.culprits.flatMap((culprit) => culprit.handles)),
    targets: data.cells.flatMap((other, at) => (isSibling(other, at) ? [[at, other.target]] : [])),
    linkTo: (row, text) => (row ? html("a", { href: link(row) }, text) : text),
    worstIn: (name) => worstOf(drawn.filter(isIn(name))),
  };
}

// The first culprit, or else the operator with the largest error of its own.
const firstOperator = ({ cell, drawn, worstOf }) => drawn.findLast((row) => cell.culprits[0]?.handles.includes(row.handle)) ?? worstOf(drawn);

function explorer(view) {
  const [graph, table] = [graphView(view), operatorTable(view)];
  const [panel, found] = [html("aside", { id: "operator" }), html("span", { id: "found" })];

  function oninput() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    // A layer's name may also stand in the source lines of others.
    const isNamed = (row) => words.every((word) => row.names.includes(word));
    const rows = words.length ? view.operators.filter((row) => matches(row, words)).sort((a, b) => b.isDrawn - a.isDrawn || isNamed(b) - isNamed(a)) : [];
    const links = rows.slice(0, 5).map((row) => html("a", { href: view.link(row) }, `${row.id} ${row.op}`));
    found.replaceChildren(...links, rows.length > 5 ? `and ${rows.length - 5} more` : words.length && !rows.length ? "No operator matches." : "");
    graph.search(words);
    table.search(words);
  }

  const onkeydown = (event) => event.key === "Enter" && found.querySelector("a")?.click();
  const search = html("input", { type: "search", placeholder: "Search by handle, name, module or source", "aria-label": "Search", oninput, onkeydown });

  let chosen = null;

  function choose(row) {
    const hadFocus = panel.contains(document.activeElement);
    chosen = row;
    graph.choose((row.isDrawn ? row : view.drawn.find((each) => each.group === row.handle)).handle);
    panel.replaceChildren(html("div", {}, operatorPanel(row, view)));
    if (hadFocus) panel.querySelector("a").focus({ preventScroll: true });
  }

  keep("search", () => search.value, (text) => ((search.value = text), oninput()));
  keep("operator", () => chosen.id, (id) => choose(view.operators.find((row) => row.id === id)));
  graph.keepPlace();
  table.keepPlace();

  const element = html("section", { id: "explorer" }, html("h3", {}, "Graph"), search, found, html("div", { class: "panes" }, graph.element, panel));
  return { element, table: table.element, graph: graph.element, panel, choose };
}

function showCell(index) {
  const view = viewOf(index);
  kept.clear();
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
    cell.layers.length > 0 && bars("Error by layer", cell.layers, (name) => view.linkTo(view.worstIn(name), name)),
    cell.sizes.length > 0 && [html("h3", {}, "Error by size"), errorBySize(cell.sizes, cell.limit)],
    inside && inside.element,
    gaps.length > 0 && [
      html("h3", {}, "Error along the graph"),
      alongHandles("along-graph", operators, gaps.map((name) => [name, name, name]), view, "SQNR by handle; lower is worse."),
      compared.element,
    ],
    cell.trend.length > 1 && [html("h3", {}, "Trend"), trendOverRuns(cell.trend, cell.limit)],
    cell.metrics.filter((metric) => metric.runs.length > 1).map(metricOverRuns),
    cell.costs && html("section", { id: "costs" }, costSection(view)),
    inside && [html("h3", {}, "Operators"), gaps.length === 0 && html("p", { class: "quiet" }, `None was measured: ${operators[0].reason}.`), inside.table],
  );
  document.getElementById("cell").replaceChildren(content);
  const folds = [...document.querySelectorAll("details")];
  keep("folds", () => folds.map((it) => it.open), (open) => folds.forEach((it, at) => (it.open = open[at])));
  return { view, inside, compared };
}

let shown = null;

// A link is #cell-N, and then perhaps /op-HANDLE or /against-CELL.
function follow(place) {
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
  if (place) restorePlace(place);
  else if (row) (inside.graph.contains(document.activeElement) ? inside.graph : inside.panel).scrollIntoView({ block: "nearest" });
  else if (against) document.getElementById("compare")?.scrollIntoView();
  else if (asked && section.getBoundingClientRect().top > innerHeight * 0.7) section.scrollIntoView();
}

// A report that was mailed has no history beside it.
if (/\/runs\/[^/]+\/report\.html$/.test(location.pathname)) {
  Object.assign(document.getElementById("history"), { href: `../../history.html${location.search}`, hidden: false });
}
const go = navigateWith(follow);
follow(history.state);
