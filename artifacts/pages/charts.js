"use strict";

// Text only ever enters the page as text nodes, so nothing in a report is markup.
function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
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
const key = (name, colour) => html("span", { class: "key", style: `--colour: var(--${colour})` }, name);

// A plot with SQNR upwards. Exact values sit on the top edge, and broken ones on the bottom.
function decibelPlot(values, count, limit, height, label) {
  const box = { left: 48, right: 1190, top: 12, bottom: height - 24 };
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
  const root = svg("svg", { viewBox: `0 0 1200 ${height}`, role: "img", "aria-label": label }, bands);
  const rule = (value, stroke, dashes) =>
    svg("line", { x1: box.left, x2: box.right, y1: y(value), y2: y(value), stroke, "stroke-dasharray": dashes });
  for (let tick = low; tick <= top; tick += step) {
    const text = hasExact && tick === top ? "exact" : `${tick} dB`;
    root.append(rule(tick, "var(--line)", null), svg("text", { x: box.left - 6, y: y(tick) + 4, "text-anchor": "end" }, text));
  }
  root.append(rule(limit, "var(--quiet)", "5 4"), svg("text", { x: box.right, y: y(limit) - 4, "text-anchor": "end" }, "limit"));
  return { root, bands, box, width, y, x: (index) => box.left + (index + 0.5) * width };
}

function errorAlongGraph(operators, blamed, limit) {
  const names = ["accumulated", "quantization", "local"].filter((name) => operators.some((row) => row[name] !== null));
  const plot = decibelPlot(operators.flatMap((row) => names.map((name) => row[name])), operators.length, limit, 250, "Error along the graph");
  const { root, box, x, y, width } = plot;
  for (let start = 0, end = 0; start < operators.length; start = end) {
    const partition = operators[start].partition;
    while (end < operators.length && operators[end].partition === partition) end++;
    if (partition === null) continue;
    const [left, span] = [x(start) - width / 2, (end - start) * width];
    plot.bands.append(svg("rect", { class: "partition", x: left, width: Math.max(span - 1, 0.5), y: box.top, height: box.bottom - box.top, fill: "var(--band)" }));
    if (span > 16) plot.bands.append(svg("text", { x: left + 3, y: box.bottom - 4 }, span > 75 ? `delegate ${partition}` : String(partition)));
  }
  const every = Math.ceil(operators.length / 20);
  operators.forEach((row, index) => {
    if (index % every === 0) root.append(svg("text", { x: x(index), y: box.bottom + 15, "text-anchor": "middle" }, String(row.handle)));
    if (blamed.has(row.handle)) plot.bands.append(svg("rect", { x: x(index) - Math.max(width, 3) / 2, width: Math.max(width, 3), y: box.top, height: box.bottom - box.top, fill: "var(--bad)", opacity: 0.16 }));
  });
  // One path per series, however many operators: a zero-length segment with round caps is a dot.
  for (const name of names) {
    const points = operators.flatMap((row, index) => (row[name] === null ? [] : [`${x(index).toFixed(1)},${y(row[name]).toFixed(1)}`]));
    const stroke = { stroke: `var(--${name})`, fill: "none", "stroke-linecap": "round" };
    if (name === "accumulated") root.append(svg("path", { ...stroke, d: `M${points.join("L")}`, "stroke-width": 1.5 }));
    root.append(svg("path", { ...stroke, d: points.map((point) => `M${point}h0`).join(""), "stroke-width": Math.min(Math.max(width / 2, 2.5), name === "accumulated" ? 10 : 7) }));
  }
  const readout = html("p", { class: "readout quiet" }, "Point at the chart for an operator's figures.");
  root.addEventListener("pointermove", (event) => {
    const bounds = root.getBoundingClientRect();
    const row = operators[Math.floor((((event.clientX - bounds.left) / bounds.width) * 1200 - box.left) / width)];
    if (!row) return;
    const figures = names.filter((name) => row[name] !== null).map((name) => `${name} ${decibels(row[name])}`);
    readout.textContent = `${row.handle}: ${row.op} in ${row.module || "(root)"}: ${figures.join(", ") || row.reason}`;
  });
  const caption = html("figcaption", {}, names.map((name) => key(name, name)), key("delegated", "band"), "SQNR by handle; lower is worse. Culprits are shaded red.");
  return html("figure", { id: "along-graph" }, caption, root, readout);
}

// Each point is [name, verdict, SQNR, problem]. What did not run has no place on the line.
function verdictPlot(id, label, points, limit, mostLabels, shorten) {
  const values = points.map(([, , sqnr]) => sqnr ?? BROKEN);
  const { root, box, x, y } = decibelPlot(values, points.length, limit, 150, label);
  const line = points.flatMap(([, verdict], index) => (verdict === "not_run" ? [] : [`${x(index)},${y(values[index])}`]));
  if (line.length) root.append(svg("path", { d: `M${line.join("L")}`, fill: "none", stroke: "var(--quiet)" }));
  const every = Math.ceil(points.length / mostLabels);
  points.forEach(([name, verdict, sqnr, problem], index) => {
    const fill = { pass: "var(--good)", not_run: "var(--quiet)" }[verdict] ?? "var(--bad)";
    root.append(svg("circle", { cx: x(index), cy: y(values[index]), r: 5, fill }, svg("title", {}, `${name}: ${verdict} ${problem ?? decibels(sqnr)}`)));
    if ((points.length - 1 - index) % every) return;
    if (sqnr === null) root.append(svg("text", { x: x(index), y: box.bottom - 10, "text-anchor": "middle" }, verdict));
    root.append(svg("text", { x: x(index), y: box.bottom + 18, "text-anchor": "middle" }, shorten(name)));
  });
  return html("figure", { id }, root);
}

const dateOf = (run) => run.replace(/^\d{4}(\d\d)(\d\d)-(\d\d)(\d\d).*/, "$1-$2 $3:$4");

function trendOverRuns(trend, limit) {
  return verdictPlot("trend", "SQNR over runs", trend, limit, 10, dateOf);
}

// Each point has x, y, passes, isHollow and a title. Each tick is [x, text].
function figurePlot(label, points, ticks, inFloat) {
  const box = { left: 70, right: 1150, top: 14, bottom: 140 };
  const scale = (values, from, to) => {
    const [low, high] = [Math.min(...values), Math.max(...values)];
    return [(value) => from + (high > low ? (value - low) / (high - low) : 0.5) * (to - from), low, high];
  };
  const [x] = scale(points.map((point) => point.x), box.left + 30, box.right);
  const [y, low, high] = scale([...points.map((point) => point.y), inFloat ?? points[0].y], box.bottom, box.top);
  const root = svg("svg", { viewBox: "0 0 1200 172", role: "img", "aria-label": label });
  const rule = (value, stroke, dashes) => svg("line", { x1: box.left, x2: 1190, y1: y(value), y2: y(value), stroke, "stroke-dasharray": dashes });
  for (const value of new Set([low, (low + high) / 2, high])) {
    root.append(rule(value, "var(--line)", null), svg("text", { x: box.left - 6, y: y(value) + 4, "text-anchor": "end" }, String(Number(value.toPrecision(4)))));
  }
  if (inFloat !== null) root.append(rule(inFloat, "var(--quiet)", "5 4"), svg("text", { x: 1190, y: y(inFloat) - 4, "text-anchor": "end" }, "float"));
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

function errorBySize(sizes, limit) {
  const figure = verdictPlot("by-size", "SQNR by size", sizes, limit, 24, (name) => name.replace(/\S*=/g, "").replaceAll(" ", "×"));
  const dims = sizes[0][0].replace(/=\d+/g, "").replaceAll(" ", " × ");
  figure.prepend(html("figcaption", {}, key("pass", "good"), key("gap or error", "bad"), `SQNR of the outputs by ${dims}; lower is worse.`));
  return figure;
}

// Counts are drawn on a log scale, since a fault often touches few elements.
function histogram(series, [low, high], caption) {
  const most = Math.log1p(Math.max(1, ...series.flatMap(([counts]) => counts)));
  const root = svg("svg", { viewBox: "0 0 260 132", class: "histogram", role: "img", "aria-label": "Histogram" });
  for (const [counts, colour] of series) {
    const steps = counts.map((count, bin) => `V${115 - (110 * Math.log1p(count)) / most}H${(260 * (bin + 1)) / counts.length}`);
    root.append(svg("path", { d: `M0,115${steps.join("")}V115Z`, fill: `var(--${colour})`, "fill-opacity": 0.25, stroke: `var(--${colour})` }));
  }
  root.append(svg("text", { x: 0, y: 129 }, short(low)), svg("text", { x: 260, y: 129, "text-anchor": "end" }, short(high)));
  return html("figure", {}, root, html("figcaption", {}, caption));
}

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
