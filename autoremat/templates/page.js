// Draws the data that reports/page.py writes. Names only ever reach the page as text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const texts = data.texts;
const UNITS = [["GiB", 2 ** 30, 2], ["MiB", 2 ** 20, 1], ["KiB", 2 ** 10, 1], ["B", 1, 0]];

const unitOf = (count) => UNITS.find(([, size]) => count >= size) || UNITS[3];
const percent = (share) => (100 * share).toFixed(1) + "%";
const trimmed = (value) => String(Number(value.toPrecision(6)));

function bytes(count) {
  const [name, size, decimals] = unitOf(count);
  return (count / size).toFixed(decimals) + " " + name;
}

function element(parent, tag, text) {
  const child = parent.appendChild(document.createElement(tag));
  if (text !== undefined) child.textContent = text;
  return child;
}

function shape(parent, tag, attributes, text) {
  const child = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  if (text !== undefined) child.textContent = text;
  return child;
}

// `describe` gives the lines to show for a pointer event, or nothing.
function withTip(target, describe) {
  const tip = document.getElementById("tip");
  target.onpointerleave = () => { tip.hidden = true; };
  target.onpointermove = (event) => {
    const lines = describe(event);
    tip.hidden = !lines;
    if (!lines) return;
    tip.textContent = lines.filter(Boolean).join("\n");
    tip.style.left = Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)) + "px";
    tip.style.top = Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4) + "px";
  };
}

// Charts

function axis(low, high, unit, suffix, count) {
  high = high > low ? high : low + unit;
  const rough = (high - low) / unit / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const ticks = [];
  for (let n = Math.ceil(low / unit / step); n * step * unit <= high; n++) {
    ticks.push([n * step * unit, n ? trimmed(n * step) + suffix : "0"]);
  }
  return { low, high, ticks };
}

function byteAxis(high, count) {
  const [name, size] = unitOf(high);
  return axis(0, high, size, " " + name, count);
}

function frame(svg, across, up) {
  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  const left = 12 + 7 * Math.max(...up.ticks.map(([, text]) => text.length));
  const right = width - 26, top = 20, bottom = height - 22;
  const x = (v) => left + ((v - across.low) / (across.high - across.low)) * (right - left);
  const y = (v) => bottom - ((v - up.low) / (up.high - up.low)) * (bottom - top);
  for (const [value, text] of up.ticks) {
    shape(svg, "line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) });
    shape(svg, "text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, text);
  }
  for (const [value, text] of across.ticks) {
    shape(svg, "text", { x: x(value), y: bottom + 17, "text-anchor": "middle" }, text);
  }
  return { x, y, left, right, top, bottom };
}

function drawMemory() {
  const svg = document.getElementById("memory"), { planned, unplanned } = data;
  const end = Math.max(planned.steps.at(-1)[0], unplanned.steps.at(-1)[0]);
  const peak = Math.max(...[...planned.steps, ...unplanned.steps].map((step) => step[1]));
  // A budget far above both curves would flatten them, so its line then sits at the top.
  const ceiling = Math.max(peak, Math.min(data.budget, 3 * peak)) * 1.04;
  const time = axis(0, end, ...(end >= 2 ? [1, " s"] : [1e-3, " ms"]), svg.clientWidth / 80);
  const { x, y, left, right, top, bottom } = frame(svg, time, byteAxis(ceiling, 6));
  for (const [curve, colour] of [[unplanned, "plain"], [planned, "kept"]]) {
    const steps = curve.steps.map(([t, held]) => `V${y(held).toFixed(1)}H${x(t).toFixed(1)}`);
    const d = `M${left},${bottom}` + steps.join("");
    shape(svg, "path", { class: "area " + colour, d: d + `V${bottom}Z` });
    shape(svg, "path", { class: "curve " + colour, d });
  }
  const turn = x(planned.boundary), level = y(Math.min(data.budget, ceiling));
  shape(svg, "line", { class: "turn", x1: turn, x2: turn, y1: 2, y2: bottom });
  shape(svg, "text", { x: turn - 7, y: 12, "text-anchor": "end" }, "forward");
  shape(svg, "text", { x: turn + 7, y: 12 }, "backward");
  shape(svg, "line", { class: "budget", x1: left, x2: right, y1: level, y2: level });
  const limit = "budget " + bytes(data.budget) + (data.budget > ceiling ? " (off the scale)" : "");
  shape(svg, "text", { class: "label limit", x: right, y: level - 7, "text-anchor": "end" }, limit);
  withTip(svg, (event) => {
    const at = event.clientX - svg.getBoundingClientRect().left;
    const [ours, plain] = [planned, unplanned].map((c) => c.steps.find(([t]) => x(t) >= at));
    return at >= left && (ours || plain) && [
      ours && texts[ours[3]] + ": " + texts[ours[2]],
      ours && "planned " + bytes(ours[1]),
      plain && "unplanned " + bytes(plain[1]),
    ];
  });
}

function drawLink() {
  const svg = document.getElementById("link"), end = data.planned.steps.at(-1)[0];
  if (!svg) return;
  const sent = data.copies.filter(([kind]) => kind === "send");
  const total = sent.reduce((sum, copy) => sum + copy[3], 0);
  const time = axis(0, end, ...(end >= 2 ? [1, " s"] : [1e-3, " ms"]), svg.clientWidth / 80);
  const { x, y, left, right, top, bottom } = frame(svg, time, byteAxis(total * 1.25, 6));
  let held = 0;
  const d = `M${left},${bottom}` + sent.map(([, start, , size]) => `H${x(start)}V${y((held += size))}`).join("") + `H${right}`;
  shape(svg, "path", { class: "area offloaded", d: d + `V${bottom}Z` });
  shape(svg, "path", { class: "curve offloaded", d });
  for (const [kind, start, stop, size, module] of data.copies) {
    const isOut = kind === "send", width = Math.max(x(stop) - x(start), 1);
    const bar = { x: x(start), y: top - (isOut ? 16 : 4), width, height: 10 };
    const tip = [texts[module], bytes(size) + (isOut ? " out" : " in")];
    withTip(shape(svg, "rect", { class: "copy " + (isOut ? "kept" : "recomputed"), ...bar }), () => tip);
  }
}

function drawFrontier() {
  const svg = document.getElementById("frontier"), { frontier, plan, checkpointing } = data;
  const marked = [plan, checkpointing].filter(Boolean), all = [...frontier, ...marked];
  const overheads = all.map((point) => point.overhead), low = Math.min(0, ...overheads);
  // Near the least peak the time climbs so steeply that it would flatten the rest.
  const useful = Math.max(0.1, ...marked.map((point) => 1.5 * point.overhead));
  const high = Math.max(0.01, Math.min(Math.max(...overheads), useful)) * 1.1;
  const peaks = byteAxis(Math.max(...all.map((point) => point.peak)) * 1.04, svg.clientWidth / 80);
  const up = axis(low - (low < 0 ? 0.06 * (high - low) : 0), high, 0.01, "%", 6);
  const { x, y, right, top, bottom } = frame(svg, peaks, up);
  const place = (point) => [x(point.peak), y(point.overhead)];
  const clip = shape(svg, "clipPath", { id: "plot" });
  shape(clip, "rect", { x: 0, y: top - 6, width: right + 26, height: bottom });
  const line = shape(svg, "g", { "clip-path": "url(#plot)" });
  shape(line, "polyline", { class: "curve plain", points: frontier.map(place).join(" ") });
  for (const [cx, cy] of frontier.map(place)) shape(line, "circle", { class: "dot plain", cx, cy, r: 4 });
  const names = ["this plan", "block checkpointing"];
  marked.forEach((point, index) => {
    const [cx, cy] = place(point), flips = cx > right - 150;
    const [ox, oy] = place(marked[1 - index] || point);
    const isCrowded = Math.abs(cx - ox) < 150 && Math.abs(cy - oy) < 16;
    const label = { x: cx + (flips ? -10 : 10), y: cy - (isCrowded && index ? 36 : 7) };
    if (index) shape(svg, "path", { class: "dot recomputed", d: `M${cx},${cy - 8}l8,8l-8,8l-8,-8Z` });
    else shape(svg, "circle", { class: "dot kept", cx, cy, r: 7 });
    shape(svg, "text", { class: "label", ...label, "text-anchor": flips ? "end" : "start" }, names[index]);
  });
  withTip(svg, (event) => {
    const box = svg.getBoundingClientRect();
    const distance = (p) => Math.hypot(x(p.peak) + box.left - event.clientX, y(p.overhead) + box.top - event.clientY);
    const near = all.reduce((a, b) => (distance(b) <= distance(a) ? b : a));
    return distance(near) < 30 && [names[marked.indexOf(near)], "peak " + bytes(near.peak), "added time " + percent(near.overhead)];
  });
}

// The layer-by-operator maps

const ROW = 16, HEAD = 18, LONGEST_NAME = 28;
const tail = (name) => (name.length > LONGEST_NAME ? "\u2026" + name.slice(1 - LONGEST_NAME) : name);

function cellLines(operator, [, decision, pick, detail, size, module]) {
  const state = texts[decision] === "rerun" ? "rerun only to make others" : texts[decision];
  return [texts[module], texts[operator], bytes(size) + ", " + state, texts[pick] && texts[pick] + ": " + texts[detail]];
}

function drawChips(parent, map) {
  const holder = element(parent, "div");
  holder.className = "chips";
  element(holder, "h3", "outside the numbered layers");
  const chips = element(holder, "p");
  for (const [part, operator, [entry]] of map.rows) {
    const chip = element(chips, "button");
    for (const state of [texts[entry[1]], texts[entry[2]]].filter(Boolean)) element(chip, "i").className = state;
    chip.append(tail(texts[part]));
    element(chip, "b", tail(texts[operator]));
    withTip(chip, () => cellLines(operator, entry));
    chip.onclick = () => showModule(texts[entry.at(-1)]);
  }
}

function drawMap(parent, map) {
  const holder = element(parent, "div");
  element(holder, "h3", texts[map.title]);
  const svg = holder.appendChild(document.getElementById("memory").cloneNode());
  svg.removeAttribute("id");
  svg.setAttribute("aria-label", "The decision for each operator in " + texts[map.title]);
  const labels = map.rows.map(([part, operator], row) => {
    const label = shape(svg, "text", { y: HEAD + row * ROW + 11, "text-anchor": "end" }, tail(texts[part]));
    shape(label, "tspan", { class: "operator", dx: texts[part] ? 7 : 0 }, tail(texts[operator]));
    return label;
  });
  const left = Math.ceil(Math.max(...labels.map((label) => label.getBBox().width))) + 12;
  for (const label of labels) label.setAttribute("x", left - 8);
  const count = map.columns.length;
  const width = Math.max(6, Math.min(36, Math.floor((parent.clientWidth - left - 8) / count)));
  svg.setAttribute("width", left + width * count + 8);
  svg.setAttribute("height", HEAD + ROW * map.rows.length);
  const room = 6 + 8 * Math.max(...map.columns.map(([, index]) => index.length));
  const every = [1, 2, 5, 10].find((step) => step * width >= room) || 20;
  map.columns.forEach(([, index], column) => {
    if (column % every === 0) shape(svg, "text", { x: left + (column + 0.5) * width - 1, y: 12, "text-anchor": "middle" }, index);
  });
  const cells = new Map(), w = width - (width > 8 ? 2 : 1), h = ROW - 2;
  map.rows.forEach(([, operator, entries], row) => {
    const y = HEAD + row * ROW;
    const blanks = map.columns.map((_, column) => `M${left + column * width},${y}h${w}v${h}h${-w}Z`);
    shape(svg, "path", { class: "cell freed", d: blanks.join("") });
    for (const entry of entries) {
      const x = left + entry[0] * width, decision = texts[entry[1]], pick = texts[entry[2]];
      const cell = shape(svg, "g", {});
      shape(cell, "rect", { class: "cell " + decision, x, y, width: w, height: h });
      if (pick) shape(cell, "circle", { class: "dot " + pick, cx: x + w / 2, cy: y + h / 2, r: Math.min(4.5, w / 2) });
      cells.set(cell, [operator, entry]);
    }
  });
  withTip(svg, (event) => cells.has(event.target.parentNode) && cellLines(...cells.get(event.target.parentNode)));
  svg.onclick = (event) => {
    if (cells.has(event.target.parentNode)) showModule(texts[cells.get(event.target.parentNode)[1].at(-1)]);
  };
}

function drawMaps() {
  const parent = document.getElementById("maps");
  parent.replaceChildren();
  for (const map of data.maps) (map.title === null ? drawChips : drawMap)(parent, map);
}

// The tensor table

const PAGE = 50;
const section = document.getElementById("tensors"), search = section.querySelector("input");
const collator = new Intl.Collator("en", { numeric: true });
const tensors = data.tensors.map(([module, name, type, size, decision, pick, other, seconds, line, source]) => {
  const state = texts[decision] + (texts[pick] ? ", " + texts[pick] : "");
  const cells = [texts[module], texts[name], texts[type], bytes(size), state, texts[other], texts[line]];
  const keys = [...cells.slice(0, 3), size, state, seconds, cells[6]];
  const words = [...cells.slice(0, 5), cells[6]].join(" ").toLowerCase();
  return { cells, keys, words, colour: texts[decision], source: texts[source] };
});
let ordered = tensors, limit = PAGE, onlyModule = null;

function fillTable() {
  const words = search.value.toLowerCase().split(/\s+/);
  const found = ordered.filter((tensor) =>
    onlyModule === null ? words.every((word) => tensor.words.includes(word)) : tensor.cells[0] === onlyModule);
  const body = section.querySelector("tbody");
  body.replaceChildren();
  for (const tensor of found.slice(0, limit)) {
    const row = element(body, "tr");
    row.className = tensor.colour;
    const cells = tensor.cells.map((cell, column) => element(row, "td", column ? cell : ""));
    for (const part of tensor.cells[0].split(/(?<=\.)/)) cells[0].append(part, document.createElement("wbr"));
    cells.at(-1).title = tensor.source;
  }
  const total = bytes(found.reduce((sum, tensor) => sum + tensor.keys[3], 0));
  section.querySelector("output").textContent = `${found.length} of ${tensors.length} tensors, ${total}`;
  document.getElementById("more").hidden = found.length <= limit;
}

function showModule(name) {
  search.value = onlyModule = name;
  fillTable();
  section.scrollIntoView({ block: "nearest" });
}

function sortBy(header) {
  const column = header.cellIndex, isNumber = column === 3 || column === 5;
  const was = header.getAttribute("aria-sort"), descends = was ? was === "ascending" : isNumber;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descends ? "descending" : "ascending");
  const compare = isNumber ? (a, b) => a - b : collator.compare;
  ordered = [...tensors].sort((a, b) => (descends ? -1 : 1) * compare(a.keys[column], b.keys[column]));
  fillTable();
}

for (const header of section.querySelectorAll("th")) header.onclick = () => sortBy(header);
search.oninput = () => { [limit, onlyModule] = [PAGE, null]; fillTable(); };
document.getElementById("more").onclick = () => { limit *= 4; fillTable(); };
sortBy(section.querySelectorAll("th")[3]);

let drawnWidth = 0, redraw = 0;
function draw() {
  if (drawnWidth === document.body.clientWidth) return;
  drawnWidth = document.body.clientWidth;
  drawMemory();
  drawLink();
  drawFrontier();
  drawMaps();
}
draw();
addEventListener("resize", () => { clearTimeout(redraw); redraw = setTimeout(draw, 100); });
