// Text only ever enters the page as text nodes, so nothing in a report is markup.
function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}
const html = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const EXACT = 200;
const BROKEN = "NaN";
const decibels = (value) =>
  value === null ? "" : value === BROKEN ? "NaN/Inf" : value >= EXACT ? "exact" : value.toFixed(1);
const short = (value) => String(Number(value.toPrecision(3)));
const withUnit = (value) => decibels(value) + (typeof value === "number" && value < EXACT ? " dB" : "");
const worst = (values) => (values.includes(BROKEN) ? BROKEN : values.reduce((low, value) => (value !== null && (low === null || value < low) ? value : low), null));
// Red begins this far above a cell's limit, and is full this far below it.
const HEAT = { above: 25, below: 5 };
function heat(value, limit) {
  const share = value === null ? 0 : value === BROKEN ? 1 : Math.min(Math.max((limit + HEAT.above - value) / (HEAT.above + HEAT.below), 0), 1);
  return `color-mix(in srgb, var(--heat) ${Math.round(100 * share)}%, var(--page))`;
}
// Plots are drawn at the page's own width, so that their text keeps its size.
const plotWidth = () => Math.max(document.getElementById("cell").clientWidth, 360);
const key = (name, colour) => html("span", { class: "key", style: `--colour: var(--${colour})` }, name);

// A plot with SQNR upwards. Exact values sit on the top edge, and broken ones on the bottom.
function decibelPlot(values, count, limit, height, label) {
  const box = { left: 48, right: plotWidth() - 10, top: 12, bottom: height - 24 };
  let [low, high] = [limit, limit];
  for (const value of values) {
    if (typeof value === "number" && value < EXACT) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  const step = high - low > 80 ? 40 : high - low > 30 ? 20 : 5;
  [low, high] = [Math.floor(low / step - 0.1) * step, Math.ceil(high / step + 0.1) * step];
  const hasExact = values.includes(EXACT);
  const top = hasExact ? high + step : high;
  const y = (value) => box.bottom - (((value === BROKEN ? low : Math.min(value, top)) - low) / (top - low)) * (box.bottom - box.top);
  const width = (box.right - box.left) / count;
  const bands = svg("g");
  const root = svg("svg", { viewBox: `0 0 ${plotWidth()} ${height}`, role: "img", "aria-label": label }, bands);
  const rule = (value, stroke, dashes) =>
    svg("line", { x1: box.left, x2: box.right, y1: y(value), y2: y(value), stroke, "stroke-dasharray": dashes });
  for (let tick = low; tick <= top; tick += step) {
    const text = hasExact && tick === top ? "exact" : `${tick} dB`;
    root.append(rule(tick, "var(--line)", null), svg("text", { x: box.left - 6, y: y(tick) + 4, "text-anchor": "end" }, text));
  }
  root.append(rule(limit, "var(--quiet)", "5 4"), svg("text", { x: box.right, y: y(limit) - 4, "text-anchor": "end" }, "limit"));
  return { root, bands, box, width, y, x: (index) => box.left + (index + 0.5) * width };
}

// Each series is [the rows' field, its name, its colour].
function alongHandles(id, operators, series, { cell, blamed, link }, caption) {
  const plot = decibelPlot(operators.flatMap((row) => series.map(([field]) => row[field])), operators.length, cell.limit, 250, caption);
  const { root, box, x, y, width } = plot;
  for (let start = 0, end = 0; start < operators.length; start = end) {
    const partition = operators[start].partition;
    while (end < operators.length && operators[end].partition === partition) end++;
    if (partition === null) continue;
    const [left, span] = [x(start) - width / 2, (end - start) * width];
    plot.bands.append(svg("rect", { class: id === "along-graph" && "partition", x: left, width: Math.max(span - 1, 0.5), y: box.top, height: box.bottom - box.top, fill: "var(--band)" }));
    if (span > 16) plot.bands.append(svg("text", { x: left + 3, y: box.bottom - 4 }, span > 75 ? `delegate ${partition}` : String(partition)));
  }
  const every = Math.ceil((60 * operators.length) / plotWidth());
  operators.forEach((row, index) => {
    if (index % every === 0) root.append(svg("text", { x: x(index), y: box.bottom + 15, "text-anchor": "middle" }, String(row.handle)));
    if (blamed.has(row.handle)) plot.bands.append(svg("rect", { x: x(index) - Math.max(width, 3) / 2, width: Math.max(width, 3), y: box.top, height: box.bottom - box.top, fill: "var(--bad)", opacity: 0.16 }));
  });
  // One path per series, however many operators: a zero-length segment with round caps is a dot.
  for (const [name, , colour] of series) {
    const isLine = name.startsWith("accumulated");
    const placed = (isLeftOut) => operators.flatMap((row, index) => (row[name] === null || isLeftOut(row[name]) ? [] : [`${x(index).toFixed(1)},${y(row[name]).toFixed(1)}`]));
    // Exact tensors, such as positions, lie beside the path that the error takes.
    const [points, joined] = [placed(() => false), placed((value) => value >= EXACT)];
    const stroke = { stroke: `var(--${colour})`, fill: "none", "stroke-linecap": "round" };
    if (isLine && joined.length) root.append(svg("path", { ...stroke, d: `M${joined.join("L")}`, "stroke-width": 1.5 }));
    root.append(svg("path", { ...stroke, d: points.map((point) => `M${point}h0`).join(""), "stroke-width": Math.min(Math.max(width / 2, 2.5), isLine ? 10 : 7) }));
  }
  const readout = html("p", { class: "readout quiet" }, "Point at the chart for an operator's figures, and click to open it.");
  function pointedAt(event) {
    const bounds = root.getBoundingClientRect();
    return operators[Math.floor((((event.clientX - bounds.left) / bounds.width) * root.viewBox.baseVal.width - box.left) / width)];
  }
  root.addEventListener("click", (event) => pointedAt(event) && go(link(pointedAt(event))));
  root.addEventListener("pointermove", (event) => {
    const row = pointedAt(event);
    if (!row) return;
    const figures = series.filter(([field]) => row[field] !== null).map(([field, name]) => `${name} ${decibels(row[field])}`);
    readout.textContent = `${row.handle}: ${row.groupOp} in ${row.groupModule || "(root)"}: ${figures.join(", ") || row.reason}`;
  });
  const keys = html("figcaption", {}, series.map(([, name, colour]) => key(name, colour)), key("delegated", "band"), caption, blamed.size > 0 && " Culprits are shaded red.");
  return html("figure", { id }, keys, root, readout);
}

// Each point is [name, verdict, SQNR, problem, retries]. What did not run has no place on the line.
function verdictPlot(id, label, points, limit, mostLabels, shorten) {
  const values = points.map(([, , sqnr]) => sqnr ?? BROKEN);
  const retried = points.flatMap(([, , , , retries = []]) => retries.map(([, , sqnr]) => sqnr ?? BROKEN));
  const { root, box, x, y } = decibelPlot([...values, ...retried], points.length, limit, 150, label);
  const line = points.flatMap(([, verdict], index) => (verdict === "not_run" ? [] : [`${x(index)},${y(values[index])}`]));
  if (line.length) root.append(svg("path", { d: `M${line.join("L")}`, fill: "none", stroke: "var(--quiet)" }));
  const every = Math.ceil((points.length * 1200) / (mostLabels * plotWidth()));
  const colour = (verdict) => ({ pass: "var(--good)", not_run: "var(--quiet)" })[verdict] ?? "var(--bad)";
  points.forEach(([name, verdict, sqnr, problem, retries = []], index) => {
    const fill = colour(verdict);
    for (const [run, again, level] of retries) {
      root.append(svg("ellipse", { cx: x(index), cy: y(level ?? BROKEN), rx: 7, ry: 7, fill: "none", stroke: colour(again), "stroke-width": 2 }, svg("title", {}, `A retry, ${run}: ${again} ${decibels(level)}`)));
    }
    root.append(svg("circle", { cx: x(index), cy: y(values[index]), r: 5, fill }, svg("title", {}, `${name}: ${verdict} ${problem ?? decibels(sqnr)}`)));
    if ((points.length - 1 - index) % every) return;
    if (sqnr === null) root.append(svg("text", { x: x(index), y: box.bottom - 10, "text-anchor": "middle" }, verdict));
    root.append(svg("text", { x: x(index), y: box.bottom + 18, "text-anchor": "middle" }, shorten(name)));
  });
  return html("figure", { id }, root);
}

const dateOf = (run) => run.replace(/^\d{4}(\d\d)(\d\d)-(\d\d)(\d\d).*/, "$1-$2 $3:$4");

function trendOverRuns(trend, limit) {
  const figure = verdictPlot("trend", "SQNR over runs", trend, limit, 10, dateOf);
  figure.prepend(html("figcaption", {}, "A dot is a night's first result, and a ring its last retry."));
  return figure;
}

// Each point has x, y, passes, isHollow and a title. Each tick is [x, text].
function figurePlot(label, points, ticks, inFloat) {
  const box = { left: 70, right: plotWidth() - 50, top: 14, bottom: 140 };
  const scale = (values, from, to) => {
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return [(value) => from + (high > low ? (value - low) / (high - low) : 0.5) * (to - from), low, high];
  };
  const [x] = scale(points.map((point) => point.x), box.left + 30, box.right);
  const [y, low, high] = scale([...points.map((point) => point.y), inFloat ?? points[0].y], box.bottom, box.top);
  const root = svg("svg", { viewBox: `0 0 ${plotWidth()} 172`, role: "img", "aria-label": label });
  const rule = (value, stroke, dashes) => svg("line", { x1: box.left, x2: box.right + 40, y1: y(value), y2: y(value), stroke, "stroke-dasharray": dashes });
  for (const value of new Set([low, (low + high) / 2, high])) {
    root.append(rule(value, "var(--line)", null), svg("text", { x: box.left - 6, y: y(value) + 4, "text-anchor": "end" }, String(Number(value.toPrecision(4)))));
  }
  if (inFloat !== null) root.append(rule(inFloat, "var(--quiet)", "5 4"), svg("text", { x: box.right + 40, y: y(inFloat) - 4, "text-anchor": "end" }, "float"));
  for (const [at, text] of ticks) root.append(svg("text", { x: x(at), y: box.bottom + 24, "text-anchor": "middle" }, text));
  for (const point of points) {
    const stroke = point.passes ? "var(--good)" : "var(--bad)";
    root.append(svg("circle", { cx: x(point.x), cy: y(point.y), r: 5, stroke, "stroke-width": 1.5, fill: point.isHollow ? "none" : stroke }, svg("title", {}, point.title)));
  }
  return root;
}

function metricOverRuns({ name, reference, runs }) {
  const points = runs.map(([run, value, passes], x) => ({ x, y: value, passes, title: `${run}: ${value}` }));
  const every = Math.ceil(runs.length / 10);
  const ticks = runs.flatMap(([run], x) => ((runs.length - 1 - x) % every ? [] : [[x, dateOf(run)]]));
  return html("figure", { class: "metric-trend" }, html("figcaption", {}, `${name} over runs`), figurePlot(`${name} over runs`, points, ticks, reference));
}

function sizeAgainstFigure(title, front) {
  const points = front.map(([x, y, passes, isLowered, what]) => ({ x, y, passes, isHollow: !isLowered, title: what }));
  const [least, most] = [front[0][0], front.at(-1)[0]];
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => least + share * (most - least)).map((x) => [x, `${short(x / 1e6)} MB`]);
  const caption = html("figcaption", {}, key("pass", "good"), key("gap", "bad"), "A ring is simulated, on the search's samples. A dot was lowered, and is of all samples.");
  return html("figure", { id: "front" }, caption, figurePlot(title, points, ticks, null));
}

function errorByCall(calls, limit) {
  return verdictPlot("by-call", "SQNR by call", calls, limit, 12, (name) => name.replace(/ forward$/, ""));
}

function errorByStep(steps, limit) {
  return verdictPlot("by-step", "SQNR after each step", steps, limit, 10, (name) => clipped(name, 20));
}

// Each bar is [its name, its value, the text beside it].
function bars(title, rows, linked) {
  const most = Math.max(...rows.map(([, value]) => value)) || 1;
  const line = ([name, value, text]) => html("tr", {}, html("td", {}, linked(name)), html("td", { class: "bar" }, html("div", { style: `width: ${(100 * value) / most}%` })), html("td", { class: "number" }, text));
  return html("section", { class: "listing", "aria-label": title }, html("h3", {}, title), html("div", { class: "scroll" }, html("table", {}, rows.map(line))));
}

function errorBySize(sizes, limit) {
  const figure = verdictPlot("by-size", "SQNR by size", sizes, limit, 24, (name) => name.replace(/\S*=/g, "").replaceAll(" ", "×"));
  const dims = sizes[0][0].replace(/=\d+/g, "").replaceAll(" ", " × ");
  figure.prepend(html("figcaption", {}, key("pass", "good"), key("gap or error", "bad"), `SQNR of the outputs by ${dims}; lower is worse.`));
  return figure;
}

// `between` are two places from 0 to 1, outside of which it is shaded.
function stepPlot(kind, series, ends, caption, between) {
  const most = Math.max(1e-9, ...series.flatMap(([heights]) => heights));
  const root = svg("svg", { viewBox: "0 0 320 112", class: kind, role: "img", "aria-label": kind });
  for (const [from, to] of between ? [[0, between[0]], [between[1], 1]] : []) {
    if (to > from) root.append(svg("rect", { x: 320 * from, width: 320 * (to - from), y: 0, height: 95, fill: "var(--bad)", opacity: 0.16 }));
  }
  for (const [heights, colour] of series) {
    const steps = heights.map((height, bin) => `V${95 - (90 * height) / most}H${(320 * (bin + 1)) / heights.length}`);
    root.append(svg("path", { d: `M0,95${steps.join("")}V95Z`, fill: `var(--${colour})`, "fill-opacity": 0.25, stroke: `var(--${colour})` }));
  }
  root.append(svg("text", { x: 0, y: 109 }, ends[0]), svg("text", { x: 320, y: 109, "text-anchor": "end" }, ends[1]));
  return html("figure", {}, root, html("figcaption", {}, caption));
}

// Counts are drawn on a log scale, since a fault often touches few elements.
const histogram = (series, range, caption) => stepPlot("histogram", series.map(([counts, colour]) => [counts.map(Math.log1p), colour]), range.map(short), caption);

function heatMap(grid, kind, caption) {
  const canvas = html("canvas", { class: kind, width: grid[0].length, height: grid.length, role: "img", "aria-label": caption });
  const most = Math.max(0, ...grid.flat());
  const context = canvas.getContext("2d");
  grid.forEach((cells, row) =>
    cells.forEach((error, column) => {
      context.fillStyle = error === null ? "#c026d3" : `rgb(217 72 15 / ${most ? error / most : 0})`;
      context.fillRect(column, row, 1, 1);
    }),
  );
  const broken = grid.flat().includes(null) ? " Purple is NaN or Inf." : "";
  return html("figure", {}, canvas, html("figcaption", {}, `${caption} Full colour is ${short(most)}.${broken}`));
}
