// A cell beside another target of its model, or beside the night before.

// Each is [what the link calls it, its name, a function that gives each operator's own and accumulated gap].
function counterparts(view, data) {
  const { cell } = view;
  const targets = view.targets.map(([index, target]) => {
    const figures = () => {
      const rows = new Map(unpackOperators(data.cells[index].operators, data.strings).map((row) => [row.id, row]));
      return view.operators.map(({ id }) => rows.has(id) && [rows.get(id).own, rows.get(id).accumulated]);
    };
    return [String(index), target, figures];
  });
  return cell.earlier ? [...targets, ["baseline", `run ${cell.earlier.run}`, () => cell.earlier.figures]] : targets;
}

function comparison(view, name, figures) {
  const level = (value) => (value === BROKEN ? -EXACT : value);
  const change = (now, then) => (now === null || then === null ? null : Math.round(10 * (level(now) - level(then))) / 10);
  const byId = new Map(view.operators.map((row, index) => [row.id, figures[index]]));
  const noise = (value) => (value === null ? 0 : 10 ** (-level(value) / 10));
  const rows = view.operators
    .map((row, index) => {
      const ownThere = worst([row.id, ...(row.output ? [] : row.members)].map((id) => byId.get(String(id))?.[0] ?? null));
      const accumulatedThere = figures[index] ? figures[index][1] : null;
      // In decibels, an operator that was exact would seem to have lost most.
      const order = { ownChange: -Math.abs(noise(ownThere) - noise(row.own)) };
      return { ...row, order, isNew: !figures[index], ownThere, accumulatedThere, ownChange: change(row.own, ownThere), accumulatedChange: change(row.accumulated, accumulatedThere) };
    })
    .filter((row) => row.own !== null || (row.ownThere !== null && view.measuredAs(row).own === null));
  const columns = [
    ...COLUMNS.slice(0, 3),
    ...[["own", "own"], ["ownThere", "there"], ["ownChange", "change"], ["accumulated", "accum."], ["accumulatedThere", "there"], ["accumulatedChange", "change"]].map((column) => [...column, true]),
  ];
  function signed(value, ...sides) {
    const isFigure = sides.every((side) => typeof side === "number" && side < EXACT);
    const text = value === null ? "" : isFigure ? `${value > 0 ? "+" : ""}${value.toFixed(1)}` : value < 0 ? "worse" : value > 0 ? "better" : "same";
    return html("td", { class: `number ${value < -3 ? "bad" : value > 3 ? "good" : "quiet"}` }, text);
  }
  const cellsOf = (row) => ({
    ...operatorCells(row, view),
    ownThere: row.isNew && html("td", { class: "number quiet" }, "absent"),
    ownChange: signed(row.ownChange, row.own, row.ownThere),
    accumulatedChange: signed(row.accumulatedChange, row.accumulated, row.accumulatedThere),
  });
  const series = [["accumulatedThere", name, "quiet"], ["accumulated", "this cell", "accumulated"]];
  const table = sortedTable("compared", columns, rows, cellsOf, "ownChange", view);
  const parts = [
    alongHandles("both-along-graph", rows, series, view, "Accumulated SQNR by handle; lower is worse."),
    html("p", { class: "quiet" }, `"There" is ${name}. An operator's own error is the worse of its local and its quantization error. A group is compared with the worst of its operators there. Those whose noise differs most come first.`),
    table.element,
  ];
  table.keepPlace();
  return parts;
}

function compareView(view, data) {
  const choices = counterparts(view, data);
  const result = html("div");
  let shown = "";
  const onchange = () => go(`#cell-${view.index}${select.value && `/against-${select.value}`}`);
  const select = html("select", { "aria-label": "Compare with", onchange }, html("option", { value: "" }, "nothing"), choices.map(([value, name]) => html("option", { value }, name)));

  function choose(wanted) {
    const [value, name, figures] = choices.find(([each]) => each === wanted) ?? [""];
    if (value !== shown) result.replaceChildren(...(value ? comparison(view, name, figures()) : []));
    select.value = shown = value;
  }

  keep("against", () => shown, choose);
  return { element: choices.length > 0 && html("section", { id: "compare" }, html("h3", {}, html("label", {}, "Compare with ", select)), result), choose };
}
