// One operator in detail, and the table of all of them.

// The table draws this many rows at a time, which keeps it quick with thousands of operators.
const PAGE = 200;
const GAPS = ["local", "quantization", "accumulated"];
const MEANINGS = {
  local: "the backend's own error, on the same inputs",
  quantization: "what this operator's precision costs",
  accumulated: "its output against the float model's",
  effect: "the model's outputs with this error alone",
};
const COLUMNS = [["handle", "handle", true], ["op", "operator"], ["module", "module"], ["place", "runs in"], ...Object.keys(MEANINGS).map((name) => [name, name, true]), ["source", "source"]];

function unpackOperators(packed, strings) {
  const hasMethods = packed.some(([, , texts]) => texts[2] !== packed[0][2][2]);
  return packed.map(([handle, output, texts, partition, group, read, [local, quantization, accumulated, effect], ms, sketch, members, isDrawn]) => {
    const [op, path, method, source, reason, place, why, groupOp, groupPath] = texts.map((index) => strings[index]);
    const [module, groupModule] = [path, groupPath].map((it) => (hasMethods ? [method, it].filter(Boolean).join(": ") : it));
    const [id, names] = [output ? `${handle}.${output}` : String(handle), `${groupOp} ${module} ${groupModule}`.toLowerCase()];
    const words = `${names} ${place} ${source}`.toLowerCase();
    const own = local === null ? null : worst([local, quantization]);
    const inputs = read.map(([from, tensor]) => [from, strings[tensor]]);
    return { id, handle, output, op, path, module, groupOp, groupModule, members, isDrawn, method, source, reason, place, why, partition, group, inputs, local, quantization, accumulated, effect, own, ms, sketch, names, words };
  });
}

// A number alone is a handle.
const matches = (row, words) => (words.length === 1 && /^\d+$/.test(words[0]) ? row.handle === Number(words[0]) : words.every((word) => row.words.includes(word)));

function tensorFigures([sample, call, shape, range, reference, device, channels, largest, nonfinite, bounds, clippedCount], hasCalls) {
  const levels = (text) => [...text].map((digit) => parseInt(digit, 36));
  const size = shape.reduce((product, side) => product * side, 1);
  const axis = shape.length > 3 ? 1 : shape.length - 1;
  const pooled = channels.length < shape[axis] ? ` Each bar is the worst of about ${Math.round(shape[axis] / channels.length)}.` : "";
  const series = [[levels(reference), "accumulated"], [levels(device), "local"]];
  return [
    html("p", { class: "quiet" }, `Its tensor on sample ${sample}${hasCalls ? `, call ${call}` : ""}: [${shape.join(", ")}].${nonfinite ? ` ${nonfinite} elements differ as NaN or Inf.` : ""}`),
    stepPlot("histogram", series, range.map(short), [key("float model", "accumulated"), key("device", "local"), "log counts"], bounds?.map((bound) => (bound - range[0]) / (range[1] - range[0]))),
    bounds && html("p", { class: "range" }, `It is quantized to the range ${short(bounds[0])} to ${short(bounds[1])}. `, clippedCount ? `That clips ${clippedCount} of the float model's ${size} values (${short((100 * clippedCount) / size)}%), which lie in the shade.` : "That clips none of the float model's values."),
    shape.length > 0 && stepPlot("channels", [[levels(channels), "local"]], ["0", String(shape[axis] - 1)], `The largest error along axis ${axis}. The top is ${short(largest)}.${pooled}`),
  ];
}

function operatorPanel(row, view) {
  const measured = view.measuredAs(row);
  const figure = (name) => html("tr", { "data-gap": name }, html("th", {}, name), html("td", { class: "number" }, measured.reason && measured[name] === BROKEN ? "wrong shape" : withUnit(measured[name])), html("td", { class: "quiet" }, MEANINGS[name]));
  const figures = Object.keys(MEANINGS).filter((name) => measured[name] !== null);
  const others = view.targets.map(([index, target]) => html("a", { href: `#cell-${index}/op-${row.id}` }, target));
  return [
    html("h3", {}, html("a", { href: view.link(row) }, `${row.op} in module ${row.module || "(root)"} (handle ${row.id})`), view.blamed.has(row.handle) && html("span", { class: "bad" }, ", a culprit")),
    row.source && html("p", {}, html("code", {}, row.source)),
    html("p", { class: "place" }, html("strong", {}, `Runs in: ${row.place}. `), `Why: ${row.why}.`, row.ms !== null && ` It takes ${short(row.ms)} ms.`),
    String(measured.members) !== String(row.handle) && html("p", { class: "group" }, `These are the figures of ${measured.groupOp}, which can only be measured as one, at `, view.linkTo(measured !== row && measured, `handle ${measured.id}`), "."),
    figures.length > 0 ? html("table", {}, figures.map(figure)) : html("p", { class: "note" }, `It was not measured: ${measured.reason}.`),
    figures.length > 0 && measured.reason && html("p", { class: "bad" }, `Its output is wrong: ${measured.reason}.`),
    measured.sketch ? tensorFigures(measured.sketch, view.cell.hasCalls) : figures.length > 0 && html("p", { class: "quiet" }, `This report has no picture of its tensor. To see it: opgap show CELL --handle ${measured.handle}`),
    others.length > 0 && html("p", { class: "others" }, "On other targets: ", others),
  ];
}

function operatorCells(row, view) {
  return {
    handle: html("td", { class: "number handle" }, view.linkTo(row, row.id)),
    op: html("td", { class: "op" }, row.groupOp),
    module: html("td", { class: "path" }, row.groupModule.split(/(?<=\.)/).flatMap((part) => [part, html("wbr")])),
  };
}

// Each column is [name, heading, isNumber]. `cellsOf` gives a row's cells by those names.
function sortedTable(id, columns, allRows, cellsOf, first, view) {
  const state = { sort: first, direction: 1, shown: PAGE, words: [] };
  const body = html("tbody");
  const count = html("p", { class: "count quiet" });
  const more = html("button", { class: "more", onclick: () => draw({ shown: state.shown + 5 * PAGE }) }, "Show more");
  const headings = columns.map(([name, title, isNumber]) => {
    const onclick = () => draw({ sort: name, direction: state.sort === name ? -state.direction : 1, shown: PAGE });
    return html("th", { class: isNumber ? "number" : name }, html("button", { onclick }, title));
  });
  const collator = new Intl.Collator("en", { numeric: true });

  function compare(one, other) {
    // A row may have an `order` for a column, which is not what it shows there.
    const [a, b] = [one, other].map((row) => (row[state.sort] === BROKEN ? -1e9 : (row.order?.[state.sort] ?? row[state.sort])));
    if (a === null || b === null) return (a === null) - (b === null);
    return state.direction * (typeof a === "number" ? a - b : collator.compare(a, b));
  }

  function line(row) {
    const cells = cellsOf(row);
    const plain = (name, isNumber) => (isNumber ? html("td", { class: "number" }, decibels(row[name])) : html("td", { class: name }, row[name]));
    const labelled = ([name, title, isNumber], at) => build(cells[name] || plain(name, isNumber), { "data-label": at > 2 && title }, []);
    return html("tr", { class: row.members.some((it) => view.blamed.has(it)) && "blamed" }, columns.map(labelled));
  }

  function draw(changes) {
    Object.assign(state, changes);
    const rows = allRows.filter((row) => matches(row, state.words)).sort(compare);
    body.replaceChildren(...rows.slice(0, state.shown).map(line));
    count.textContent = `${rows.length} of ${allRows.length} operators. Figures are SQNR in dB.`;
    more.hidden = rows.length <= state.shown;
    const order = state.direction > 0 ? "ascending" : "descending";
    headings.forEach((heading, index) => heading.setAttribute("aria-sort", columns[index][0] === state.sort ? order : "none"));
  }

  draw({});
  const table = html("table", { id, class: "operators stacks" }, html("thead", {}, html("tr", {}, headings)), body);
  const rows = html("div", { class: "scroll rows" }, table);

  function keepPlace() {
    keep(id, () => state, draw);
    keepScroll(`${id} rows`, rows);
  }

  return { element: html("div", {}, count, rows, more), search: (words) => draw({ words, shown: PAGE }), keepPlace };
}

function operatorTable(view) {
  const columns = COLUMNS.filter(([name]) => view.operators.some((row) => row[name] !== null));
  const cellsOf = (row) => ({
    ...operatorCells(row, view),
    source: html("td", { class: "source", title: row.source }, html("code", {}, row.source.replace(/^[^:]*\//, ""))),
    local: row.reason && html("td", { class: "number quiet", title: row.reason }, row.local !== null ? "wrong shape" : view.measuredAs(row) === row ? "none" : `in ${row.group}`),
  });
  return sortedTable("operators", columns, view.operators, cellsOf, "handle", view);
}
