// The model's graph, folded by module. `dagre` lays it out.

const NODE = { width: 196, height: 42 };
const OPEN_BELOW = 40;
const MOST_CHILDREN = 40;
const MOST_LOOSE = 24;
const MOST_READERS = 6;
const MOST_LABELS = 3;
const clipped = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

// A folder has a name and children. A leaf has the rows of one operator's outputs.
function foldByModule(operators) {
  const root = { name: "", children: [], named: new Map() };
  const hasMethods = operators.some((row) => row.method !== operators[0].method);
  const leaves = new Map();
  for (const row of operators) {
    if (leaves.get(row.handle)?.rows.push(row)) continue;
    let folder = root;
    for (const name of [hasMethods && row.method, ...row.path.split(".")].filter(Boolean)) {
      if (!folder.named.has(name)) folder.named.set(name, folder.children[folder.children.push({ name, children: [], named: new Map() }) - 1]);
      folder = folder.named.get(name);
    }
    leaves.set(row.handle, folder.children[folder.children.push({ rows: [row] }) - 1]);
  }
  const every = [];
  function index(node, parent) {
    Object.assign(node, { parent, id: `n${every.push(node)}` });
    node.children?.forEach((child) => index(child, node));
    node.rows ??= node.children.flatMap((child) => child.rows);
  }
  root.children = arranged(root.children.flatMap(tidy));
  index(root, null);
  return { root, leaves, folders: every.filter((node) => node.children) };
}

// A layer of a few operators needs no folder, and one with a single folder in it needs no two.
function tidy(node) {
  if (!node.children) return [node];
  const isLayer = node.children.length <= 3 && node.children.every((child) => !child.children);
  const children = node.children.flatMap(tidy);
  if (isLayer || (children.length === 1 && !children[0].children)) return children;
  if (children.length === 1) return [{ ...children[0], name: `${node.name}.${children[0].name}` }];
  return [{ name: node.name, children: arranged(children) }];
}

function range(children) {
  const end = (node, at) => (node.children ? end(node.children.at(at), at) : node.rows[0].handle);
  return { name: `handles ${end(children[0], 0)} to ${end(children.at(-1), -1)}`, children };
}

function inRanges(nodes) {
  if (nodes.length <= MOST_CHILDREN) return nodes;
  const size = MOST_CHILDREN / 2;
  return inRanges(Array.from({ length: Math.ceil(nodes.length / size) }, (_, at) => range(nodes.slice(at * size, (at + 1) * size))));
}

// A long run of loose operators would crowd out the modules beside it.
function arranged(nodes) {
  const runs = [];
  for (const node of nodes) {
    if (node.children || !runs.length || runs.at(-1)[0].children) runs.push([]);
    runs.at(-1).push(node);
  }
  return inRanges(runs.flatMap((run) => (run.length > MOST_LOOSE && runs.length > 1 ? [range(inRanges(run))] : run)));
}

function edgesBetween(operators, leaves, shownAs) {
  const edges = new Map();
  for (const row of operators) {
    for (const [handle, tensor] of row.inputs) {
      const [source] = leaves.get(handle).rows;
      const [from, to] = [source, row].map((end) => shownAs(leaves.get(end.handle)));
      if (from === to) continue;
      const edge = edges.get(from.id + to.id) ?? { v: from.id, w: to.id, from, tensors: new Set(), minlen: 1, weight: 1, width: 0, height: 0, labeloffset: 6, labelpos: "r" };
      edges.set(from.id + to.id, edge);
      if (source.partition === row.partition) continue;
      // Between two folded modules, one edge stands for several tensors.
      const tensors = [...edge.tensors.add(tensor)].filter(Boolean);
      const lines = tensors.length > MOST_LABELS ? [...tensors.slice(0, MOST_LABELS - 1), `and ${tensors.length - MOST_LABELS + 1} more`] : tensors;
      Object.assign(edge, { isBorder: true, lines, width: 6 * Math.max(0, ...lines.map((line) => line.length)), height: 13 * lines.length });
    }
  }
  // A mask that every layer reads would be a wall of lines.
  const readers = new Map();
  const kept = [...edges.values()].filter((edge) => readers.set(edge.from, (readers.get(edge.from) ?? 0) + 1).get(edge.from) <= MOST_READERS);
  return { edges: kept, readers };
}

function graphView(view) {
  const { drawn: operators, cell, blamed } = view;
  const { root, leaves, folders } = foldByModule(operators);
  const open = new Set(leaves.size <= OPEN_BELOW ? folders : [root]);
  const gaps = GAPS.filter((name) => view.operators.some((row) => row[name] !== null));
  const state = { gap: [cell.firstGap, "quantization", "local"].find((name) => gaps.includes(name)), zoom: 1, chosen: null, words: [] };
  const canvas = html("div", { id: "graph", class: "scroll" });
  let places = new Map();

  function shownAs(leaf) {
    let shown = leaf;
    for (let node = leaf.parent; node; node = node.parent) if (!open.has(node)) shown = node;
    return shown;
  }

  function toggle(folder) {
    if (!open.delete(folder)) open.add(folder);
    draw();
    centre(folder, true);
    canvas.querySelector(`[data-id=${folder.id}]`).focus({ preventScroll: true });
  }

  const button = (folder) => ({
    role: "button", tabindex: 0, "data-id": folder.id, "aria-expanded": String(open.has(folder)), "aria-label": folder.name,
    onclick: () => toggle(folder),
    onkeydown: (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), toggle(folder)),
  });

  function box(node, { x, y }, readers) {
    const [row] = node.rows;
    const figure = worst(node.rows.map((each) => view.measuredAs(each)[state.gap] ?? null));
    const onCpu = node.rows.filter((each) => each.partition === null).length;
    const where = new Set(node.rows.map((each) => each.place)).size === 1 ? row.place : onCpu ? `${onCpu} on the cpu` : "delegates";
    const title = node.children ? `▸ ${clipped(node.name, 18)} (${node.rows.length})` : `${row.handle} ${row.op}`;
    const marks = [
      "node", onCpu === node.rows.length && "cpu", node === state.chosen && "chosen",
      node.rows.some((each) => blamed.has(each.handle)) && "blamed",
      state.words.length > 0 && !node.rows.some((each) => matches(each, state.words)) && "faded",
    ];
    const attributes = node.children ? button(node) : { href: view.link(row), "data-handle": row.handle };
    const more = readers > MOST_READERS ? `. ${readers} nodes read it, and ${MOST_READERS} of those edges are drawn` : "";
    return svg(
      node.children ? "g" : "a",
      { ...attributes, class: marks.filter(Boolean).join(" "), transform: `translate(${x - NODE.width / 2} ${y - NODE.height / 2})` },
      svg("title", {}, (node.children ? node.name : `${row.op} in ${row.module || "(root)"}`) + more),
      svg("rect", { ...NODE, rx: node.children ? 2 : 8, style: `fill: ${heat(figure, cell.limit)}` }),
      svg("text", { x: 8, y: 17, class: "name" }, clipped(title, 29)),
      !node.children && title.length < 19 && svg("text", { x: NODE.width - 8, y: 17, "text-anchor": "end" }, clipped(row.path, Math.round(29 - 1.25 * title.length))),
      svg("text", { x: 8, y: 34 }, where + (more && `, ${readers} readers`)),
      svg("text", { x: NODE.width - 8, y: 34, "text-anchor": "end", class: "name" }, withUnit(figure)),
    );
  }

  function frame(folder, { x, y, width, height }) {
    const [left, top] = [x - width / 2, y - height / 2];
    return svg("g", { class: "module" }, svg("rect", { x: left, y: top, width, height, rx: 4 }), svg("g", button(folder), svg("text", { x: left + 6, y: top + 13 }, `▾ ${folder.name}`)));
  }

  function line({ points, isBorder, lines, x, y, width, height }) {
    const bends = points.slice(1, -1).map((point, at) => `Q${point.x},${point.y} ${(point.x + points[at + 2].x) / 2},${(point.y + points[at + 2].y) / 2}`);
    const d = `M${points[0].x},${points[0].y}${bends.join("")}L${points.at(-1).x},${points.at(-1).y}`;
    const label = (text, at) => svg("text", { x: x - width / 2, y: y - height / 2 + 13 * at + 10 }, text);
    return svg("g", { class: isBorder ? "edge border" : "edge" }, svg("path", { d, "marker-end": "url(#arrow)" }), isBorder && lines.map(label));
  }

  function draw(isLaidOut = false) {
    const shown = (folder) => folder.children.flatMap((node) => (open.has(node) ? [node, ...shown(node)] : [node]));
    const nodes = shown(root);
    if (!isLaidOut) {
      places = new Map(nodes.map((node) => [node, { v: node.id, parent: node.parent === root ? undefined : node.parent.id, ...(open.has(node) ? { width: 0, height: 0 } : NODE) }]));
      Object.assign(state, edgesBetween(operators, leaves, shownAs));
      dagre.layout([...places.values()], state.edges, { nodesep: 24, ranksep: 26 }, {});
    }
    const corners = [...places.values(), ...state.edges.filter((edge) => edge.isBorder), ...state.edges.flatMap((edge) => edge.points)];
    const reach = (axis, side, sign) => sign * corners.reduce((most, it) => Math.max(most, sign * it[axis] + (it[side] ?? 0) / 2), -Infinity) + 12 * sign;
    const [left, top] = [reach("x", "width", -1), reach("y", "height", -1)];
    const [width, height] = [reach("x", "width", 1) - left, reach("y", "height", 1) - top];
    const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 8, markerHeight: 8, markerUnits: "userSpaceOnUse", orient: "auto" }, svg("path", { d: "M0,0L8,4L0,8Z" }));
    const drawing = svg(
      "svg",
      { viewBox: `${left} ${top} ${width} ${height}`, style: `width: ${width * state.zoom}px`, "aria-label": "The model's graph" },
      arrow,
      nodes.filter((node) => open.has(node)).map((folder) => frame(folder, places.get(folder))),
      state.edges.map(line),
      nodes.filter((node) => !open.has(node)).map((node) => box(node, places.get(node), state.readers.get(node))),
    );
    const { scrollLeft, scrollTop } = canvas;
    const { id, handle } = canvas.contains(document.activeElement) ? document.activeElement.dataset : {};
    canvas.replaceChildren(drawing);
    canvas.querySelector(`[data-id='${id}'], [data-handle='${handle}']`)?.focus({ preventScroll: true });
    canvas.scrollTo(scrollLeft, scrollTop);
    state.origin = { left, top };
  }

  function centre(node, isTop = false) {
    const { x, y, height } = places.get(node);
    const down = (y - (isTop ? height / 2 : 0) - state.origin.top) * state.zoom;
    canvas.scrollTo((x - state.origin.left) * state.zoom - canvas.clientWidth / 2, down - canvas.clientHeight / (isTop ? 4 : 2));
  }

  function redraw(changes) {
    Object.assign(state, changes);
    draw(true);
    if ("zoom" in changes && state.chosen) centre(shownAs(state.chosen));
  }

  function choose(handle) {
    const before = open.size;
    state.chosen = leaves.get(handle);
    for (let node = state.chosen.parent; node; node = node.parent) open.add(node);
    draw(places.size > 0 && open.size === before);
    centre(state.chosen);
  }

  const colours = html("select", { "aria-label": "Colour by", onchange: () => redraw({ gap: colours.value }) }, gaps.map((name) => html("option", { selected: name === state.gap && "" }, name)));
  const zoom = (name, text, factor) => html("button", { "aria-label": name, onclick: () => redraw({ zoom: Math.min(Math.max(state.zoom * factor, 0.15), 2) }) }, text);
  const tools = html("div", { class: "tools" }, gaps.length > 0 && html("label", {}, "Colour by ", colours, " error"), zoom("Zoom out", "−", 0.75), zoom("Zoom in", "+", 1 / 0.75));
  const legend = html("p", { class: "quiet legend" }, key("a delegate's border, with the shape that is read beyond it", "accumulated"), `Redder is worse, and full red is ${cell.limit - HEAT.below} dB or less. A dashed outline is on the CPU. A module shows its worst operator, and opens with a click.`);

  function restore({ ids, gap, zoom }) {
    open.clear();
    for (const folder of folders) if (ids.includes(folder.id)) open.add(folder);
    Object.assign(state, { gap, zoom });
    colours.value = gap;
    draw();
  }

  function keepPlace() {
    keep("graph", () => ({ ids: [...open].map((it) => it.id), gap: state.gap, zoom: state.zoom }), restore);
    keepScroll("canvas", canvas);
  }

  return { element: html("div", {}, tools, canvas, legend), choose, keepPlace, search: (words) => redraw({ words }) };
}
