"use strict";
// Users' text reaches the page only through textContent.
const sentences = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const CELL = 22; // pixels, as in the style sheet
const THUMBNAIL = 60; // likewise
const MOST_LINES = 2000;
const [BLUE, RED] = [[8, 69, 148], [178, 24, 43]];
const KIND_NAMES = { cross: "target to source", encoder: "within the source", decoder: "within the target" };
const range = (count) => Array.from({ length: count }, (_, index) => index);
const spaced = (name) => name.replaceAll("_", " ");
const shown = (token) => (token === " " ? "\u2423" : token);

function element(tag, className, children = []) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function tokenList(className, tokens) {
  return element("div", className, tokens.map((token) => element("div", "token", [shown(token)])));
}

function axisNames(kind) {
  const [queries, keys] = kind.axes;
  return [element("div", "axis query-axis", [queries]), element("div", "axis key-axis", [keys])];
}

// Keeps the choice if it is still on offer.
function offer(select, choices, fallback) {
  const before = select.value;
  select.replaceChildren(...choices.map(([value, label]) => new Option(label, value)));
  select.value = choices.some(([value]) => String(value) === before) ? before : fallback;
}

// Calls visit(query, key, weight) for each weight of a head that the page holds.
function forEachWeight(kind, layer, head, visit) {
  if (typeof kind.layers[layer] === "string") {
    const text = atob(kind.layers[layer]);
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    kind.layers[layer] = new Int16Array(bytes.buffer);
  }
  const [pairs, count] = [kind.layers[layer], kind.queries.length * kind.kept];
  for (let index = 0, at = 2 * head * count; index < count; index++, at += 2) {
    visit(Math.floor(index / kind.kept), pairs[at], (pairs[at + 1] * kind.top) / 32767);
  }
}

const zeros = (height, width) => range(height).map(() => new Float32Array(width));

// The weights of one head, or the mean of a layer's heads, as rows of queries.
function weightsOf(kind, layer, head) {
  const heads = head === "mean" ? range(kind.headsByLayer[layer]) : [Number(head)];
  const rows = zeros(kind.queries.length, kind.keys.length);
  for (const h of heads) forEachWeight(kind, layer, h, (query, key, weight) => { rows[query][key] += weight / heads.length; });
  return rows;
}

// Each pixel shows the largest of the weights that fall on it.
function thumbnail(kind, layer, head) {
  const [down, across] = [kind.queries, kind.keys].map(({ length }) => Math.ceil(length / THUMBNAIL));
  const rows = zeros(Math.ceil(kind.queries.length / down), Math.ceil(kind.keys.length / across));
  forEachWeight(kind, layer, head, (query, key, weight) => {
    const row = rows[Math.floor(query / down)];
    const column = Math.floor(key / across);
    if (Math.abs(weight) > Math.abs(row[column])) row[column] = weight;
  });
  return paint(kind, rows);
}

function paint(kind, weights) {
  const canvas = element("canvas", "");
  [canvas.height, canvas.width] = [weights.length, weights[0].length];
  const image = new ImageData(canvas.width, canvas.height);
  weights.forEach((row, query) => row.forEach((weight, key) => {
    const at = 4 * (query * canvas.width + key);
    image.data.set(weight < 0 ? RED : BLUE, at);
    image.data[at + 3] = (255 * Math.abs(weight)) / kind.top;
  }));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function mark(list, index) {
  [...list.children].forEach((token, at) => token.classList.toggle("active", at === index));
}

function tell(query, keysAndWeights) {
  const parts = keysAndWeights.flatMap(([key, weight], index) =>
    [index ? ", " : " \u2192 ", element("bdi", "", [shown(key)]), `: ${weight.toFixed(3)}`]);
  $("readout").replaceChildren(element("bdi", "", [shown(query)]), ...parts);
}

function heatMap(kind, weights) {
  const [rows, columns, canvas] = [tokenList("rows", kind.queries), tokenList("columns", kind.keys), paint(kind, weights)];
  columns.classList.add("turned");
  [...columns.children].forEach((token) => {
    if ([...token.textContent].length === 1) token.style.cssText = "writing-mode: horizontal-tb; transform: none";
  });
  canvas.style.width = `${CELL * kind.keys.length}px`;
  canvas.style.height = `${CELL * kind.queries.length}px`;
  canvas.onpointermove = canvas.onpointerdown = (event) => {
    const cell = (offset, count) => Math.max(0, Math.min(Math.floor(offset / CELL), count - 1));
    const [query, key] = [cell(event.offsetY, kind.queries.length), cell(event.offsetX, kind.keys.length)];
    mark(rows, query);
    mark(columns, key);
    tell(kind.queries[query], [[kind.keys[key], weights[query][key]]]);
    $("tip").textContent = weights[query][key].toFixed(3);
    $("tip").style.cssText = `left: ${event.clientX + 14}px; top: ${event.clientY + 14}px`;
    $("tip").hidden = false;
  };
  canvas.onpointerleave = () => { $("tip").hidden = true; };
  $("readout").textContent = "Each row shows what one query attends to. Point at a cell for its weight.";
  const [queryAxis, keyAxis] = axisNames(kind);
  return element("div", "map", [keyAxis, queryAxis, columns, rows, canvas]);
}

function linkedWords(kind, weights) {
  const [left, right] = [tokenList("rows", kind.queries), tokenList("", kind.keys)];
  const svgElement = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
    return made;
  };
  const width = 220;
  const svg = svgElement("svg", { width, height: CELL * Math.max(kind.queries.length, kind.keys.length) });
  const links = weights
    .flatMap((row, query) => Array.from(row, (weight, key) => ({ query, key, weight })))
    .filter((link) => link.weight)
    .sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
  const draw = (chosen) => {
    svg.replaceChildren();
    for (const { query, key, weight } of chosen.slice(0, MOST_LINES)) {
      const [opacity, stroke] = [Math.abs(weight) / kind.top, `rgb(${weight < 0 ? RED : BLUE})`];
      if (opacity >= 0.01) svg.append(svgElement("line", { x1: 0, x2: width, y1: CELL * (query + 0.5), y2: CELL * (key + 0.5), opacity, stroke }));
    }
  };
  for (const [list, own, other, labels] of [[left, "query", "key", kind.keys], [right, "key", "query", kind.queries]]) {
    [...list.children].forEach((token, index) => {
      token.onpointerenter = () => {
        const chosen = links.filter((link) => link[own] === index);
        mark(list, index);
        draw(chosen);
        tell(token.textContent, chosen.slice(0, 3).map((link) => [labels[link[other]], link.weight]));
      };
    });
    list.onpointerleave = () => { mark(list, -1); draw(links); };
  }
  draw(links);
  $("readout").textContent = "Tokens on the left attend to those on the right. Point at one for its strongest links.";
  return element("div", "links", [...axisNames(kind), left, svg, right]);
}

// In the model's order, or from the highest of a score down.
function overview(kind) {
  const name = $("order").value;
  const score = (layer, head) => kind.scores[name || "entropy"][layer][head];
  const places = range(kind.layers.length).flatMap((layer) => range(kind.heads).map((head) => [layer, head]));
  if (name) places.sort((a, b) => score(...b) - score(...a));
  kind.thumbnails ??= {};
  const cells = places.map(([layer, head]) => {
    const label = `${name ? `${layer}.${head}: ` : ""}${score(layer, head)?.toFixed(2) ?? "-"}`;
    const button = element("button", "", [kind.thumbnails[[layer, head]] ??= thumbnail(kind, layer, head), label]);
    button.title = `layer ${layer}, head ${head}`;
    button.setAttribute("aria-pressed", $("layer").value === String(layer) && $("head").value === String(head));
    button.onclick = () => { [$("layer").value, $("head").value] = [layer, head]; update(); };
    return element("td", "", [button]);
  });
  const title = (text) => (name ? [] : [element("th", "", [text])]);
  const rows = range(kind.layers.length).map((row) =>
    element("tr", "", [...title(`layer ${row}`), ...cells.slice(row * kind.heads, (row + 1) * kind.heads)]));
  const header = ["", ...range(kind.heads).map((head) => `head ${head}`)].flatMap(title);
  $("overview").replaceChildren(element("tr", "", header), ...rows);
  $("caption").textContent = `All heads, with their ${name && name !== "entropy" ? `${spaced(name)} score` : "entropy in bits"}. Click one.`;
}

function update() {
  const sentence = sentences[$("sentence").value];
  offer($("kind"), sentence.kinds.map(({ name }) => [name, `${name}: ${KIND_NAMES[name]}`]), sentence.kinds[0].name);
  const kind = sentence.kinds.find(({ name }) => name === $("kind").value);
  const numbered = (count) => range(count).map((index) => [index, index]);
  const heads = numbered(kind.heads);
  offer($("layer"), numbered(kind.layers.length), kind.layer);
  offer($("head"), heads.length > 1 ? [["mean", "mean"], ...heads] : heads, heads.length > 1 ? "mean" : 0);
  offer($("order"), [["", "layer and head"], ...Object.keys(kind.scores).map((name) => [name, spaced(name)])], "");
  $("omitted").hidden = kind.kept === kind.keys.length;
  $("omitted").textContent = `To stay small, this page holds each token's ${kind.kept} largest weights, which are ` +
    `${(100 * kind.share).toFixed(1)}% of all weight. The others show as 0. An .npz file holds them all.`;
  $("tip").hidden = true;
  $("source").textContent = sentence.source;
  // A language model has none.
  $("source").hidden = $("source").previousElementSibling.hidden = !sentence.source;
  $("target").textContent = sentence.target;
  const weights = weightsOf(kind, Number($("layer").value), $("head").value);
  $("picture").replaceChildren(($("view").value === "map" ? heatMap : linkedWords)(kind, weights));
  overview(kind);
}

offer($("sentence"), sentences.map(({ source, target }, index) =>
  [index, `${index + 1}. ${(source || target).slice(0, 80)}`]), 0);
document.querySelectorAll("select").forEach((select) => { select.onchange = update; });
if (sentences.length) update();
