// The page's controls, its map and its overview of heads. Users' text is only ever added as text.
const sentences = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const [LEAST_CELL, MOST_CELL] = [12, 22]; // pixels
const [LEAST_THUMBNAIL, MOST_THUMBNAIL] = [16, 60];
const KIND_NAMES = { cross: "target to source", encoder: "within the source", decoder: "within the target" };
const MENUS = ["sentence", "kind", "layer", "head", "view", "order"];
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const isDark = matchMedia("(prefers-color-scheme: dark)");
const isLaptop = matchMedia("(min-width: 900px)"); // as in the style sheet
const colours = () => (isDark.matches ? COLOURS.dark : COLOURS.light);
const spaced = (name) => name.replaceAll("_", " ");
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

// What the page shows: the menus' values, the `query` and `key` that rank the heads, and `start`.
let view = {};
let drawn; // the sentence, kind, weights and scale of that view
let cursor = { query: 0, key: 0 }; // the cell that the keyboard or the pointer is on

function element(tag, className, children = []) {
  const made = document.createElement(tag);
  made.className = className;
  for (const child of children) made.append(child);
  return made;
}

const isolated = (token) => element("bdi", "", [shown(token)]);

// The view and the address

// Fills a menu, and keeps the view's choice if that is on offer.
function offer(name, choices, fallback = choices[0][0]) {
  $(name).replaceChildren(...choices.map(([value, label]) => new Option(label, value)));
  view[name] = $(name).value = choices.some(([value]) => String(value) === view[name]) ? view[name] : String(fallback);
}

// Completes the view, replaces what it cannot mean, and returns its sentence and kind.
function settleView() {
  const numbered = (count) => range(count).map((index) => [index, index]);
  offer("sentence", sentences.map(({ source, target }, index) => [index, `${index + 1}. ${(source || target).slice(0, 80)}`]));
  const sentence = sentences[view.sentence];
  offer("kind", sentence.kinds.map(({ name }) => [name, `${name}: ${KIND_NAMES[name]}`]));
  const kind = sentence.kinds.find(({ name }) => name === view.kind);
  offer("layer", numbered(kind.layers.length), kind.layer);
  const heads = numbered(kind.headsByLayer[view.layer]);
  offer("head", kind.heads > 1 ? [["mean", "mean"], ...heads] : heads);
  offer("view", [["map", "heat map"], ["links", "linked words"]]);
  for (const [name, tokens] of [["query", kind.queries], ["key", kind.keys]]) {
    view[name] = /^\d+$/.test(view[name]) && Number(view[name]) < tokens.length ? Number(view[name]) : null;
  }
  const byWeight = view.query !== null || view.key !== null;
  if (byWeight) view.order = "weight";
  const scores = Object.keys(kind.scores).map((name) => [name, spaced(name)]);
  offer("order", [["", "layer and head"], ...scores, ...(byWeight ? [["weight", "the chosen weight"]] : [])]);
  for (const name of ["sentence", "kind"]) $(name).parentElement.hidden = $(name).length < 2;
  $("without-start").checked = view.start === "out";
  $("without-start").parentElement.hidden = kind.start === null;
  return [sentence, kind];
}

function change(changes) {
  Object.assign(view, changes);
  draw();
  const address = `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value !== null && value !== ""))}`;
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:" && address !== location.hash) history.pushState(null, "", address);
}

function followAddress() {
  view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  draw();
}

// The map

function paint(weights, scale) {
  const canvas = element("canvas", "");
  [canvas.height, canvas.width] = [weights.length, weights[0].length];
  const [image, palette] = [new ImageData(canvas.width, canvas.height), colours()];
  weights.forEach((row, query) => row.forEach((weight, key) => {
    const [[colour, opacity], at] = [colourOf(weight, key, scale, palette), 4 * (query * canvas.width + key)];
    image.data.set(colour, at);
    image.data[at + 3] = 255 * opacity;
  }));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Lists the queries or the keys. A click ranks the heads by a token, and a second click undoes that.
function tokenList(className, side, tokens) {
  return element("div", className, tokens.map((token, index) => {
    const label = element("div", view[side] === index ? "token ranked" : "token", [shown(token)]);
    label.onclick = () => change({ [side]: view[side] === index ? null : index });
    return label;
  }));
}

function axisNames() {
  const [queries, keys] = drawn.kind.axes;
  return [element("div", "axis query-axis", [queries]), element("div", "axis key-axis", [keys])];
}

function mark(list, index) {
  [...list.children].forEach((token, at) => token.classList.toggle("active", at === index));
}

function tell(token, tokensAndWeights, arrow = "\u2192") {
  const parts = tokensAndWeights.flatMap(([other, weight], index) => [index ? ", " : ` ${arrow} `, isolated(other), `: ${weight.toFixed(3)}`]);
  $("readout").replaceChildren(isolated(token), ...parts);
}

// Picks the largest cells with which so many rows and columns fit beside their labels.
function fittedCell(rows, columns, labelsAbove, labelsLeft) {
  const height = isLaptop.matches ? $("picture").clientHeight : Infinity;
  const room = Math.min((height - labelsAbove) / rows, ($("picture").clientWidth - labelsLeft) / columns);
  const cell = clamp(Math.floor(room), LEAST_CELL, MOST_CELL);
  $("picture").style.setProperty("--cell", `${cell}px`);
  return cell;
}

function heatMap() {
  const { kind, weights, scale } = drawn;
  const [height, width] = [kind.queries.length, kind.keys.length];
  const cell = fittedCell(height, width, textWidth(kind.keys) + 44, textWidth(kind.queries) + 44);
  const [rows, columns] = [tokenList("rows", "query", kind.queries), tokenList("columns", "key", kind.keys)];
  for (const token of columns.children) token.classList.toggle("turned", [...token.textContent].length > 1);
  const canvas = Object.assign(paint(weights, scale), { id: "cells", tabIndex: 0, role: "application" });
  canvas.ariaLabel = "The heat map. The arrow keys read weights, and Enter ranks the heads by one.";
  canvas.style.cssText = `width: ${cell * width}px; height: ${cell * height}px`;

  const [cursorFrame, rankedFrame] = [element("div", "frame"), element("div", "frame ranked")];
  const place = (frame, { query, key }) => {
    const [down, across] = [query === null ? height : 1, key === null ? width : 1];
    frame.style.cssText = `top: ${cell * query}px; left: ${cell * key}px; height: ${cell * down}px; width: ${cell * across}px`;
  };
  [cursorFrame.hidden, rankedFrame.hidden] = [true, view.order !== "weight"];
  place(rankedFrame, view);

  const moveTo = (query, key) => {
    cursor = { query: clamp(query, 0, height - 1), key: clamp(key, 0, width - 1) };
    mark(rows, cursor.query);
    mark(columns, cursor.key);
    place(cursorFrame, cursor);
    cursorFrame.hidden = false;
    tell(kind.queries[cursor.query], [[kind.keys[cursor.key], weights[cursor.query][cursor.key]]]);
  };
  const point = (event) => moveTo(Math.floor(event.offsetY / cell), Math.floor(event.offsetX / cell));
  canvas.onpointermove = (event) => {
    point(event);
    $("tip").textContent = weights[cursor.query][cursor.key].toFixed(3);
    $("tip").style.cssText = `left: ${event.clientX + 14}px; top: ${event.clientY + 14}px`;
    $("tip").hidden = false;
  };
  canvas.onpointerleave = () => { $("tip").hidden = true; };
  canvas.onclick = (event) => { point(event); change(cursor); };
  canvas.onfocus = () => moveTo(cursor.query, cursor.key);
  canvas.onkeydown = (event) => {
    if (event.altKey || event.metaKey) return; // with an arrow, these mean Back and Forward
    if (event.key in ARROWS) {
      moveTo(cursor.query + ARROWS[event.key][0], cursor.key + ARROWS[event.key][1]);
      cursorFrame.scrollIntoView({ block: "nearest", inline: "nearest" });
    } else if (event.key === "Enter" || event.key === " ") {
      change({ query: cursor.query, key: event.shiftKey ? null : cursor.key });
    } else return;
    event.preventDefault();
  };
  $("readout").textContent = "Each row shows what one query attends to. Point at a cell for its weight, or use the arrow keys on the map.";
  const [queryAxis, keyAxis] = axisNames();
  return element("div", "map", [keyAxis, queryAxis, columns, rows, element("div", "cells", [canvas, rankedFrame, cursorFrame])]);
}

function linkedWords() {
  const { kind, weights, scale } = drawn;
  const [count, width] = [Math.max(kind.queries.length, kind.keys.length), isLaptop.matches ? 220 : 110];
  const cell = fittedCell(count, 1, 26, 0);
  const [left, right] = [tokenList("rows", "query", kind.queries), tokenList("", "key", kind.keys)];
  const [svg, links] = [svgElement("svg", { width, height: cell * count }), linksOf(weights)];
  const drawLinks = (chosen) => svg.replaceChildren(...linkLines(chosen, scale, colours(), cell, width));
  const sides = [[left, "query", "key", kind.keys, "\u2192"], [right, "key", "query", kind.queries, "\u2190"]];
  for (const [list, side, otherSide, otherTokens, arrow] of sides) {
    [...list.children].forEach((token, index) => {
      token.onpointerenter = () => {
        const chosen = links.filter((link) => link[side] === index);
        mark(list, index);
        drawLinks(chosen);
        tell(token.textContent, chosen.slice(0, 3).map((link) => [otherTokens[link[otherSide]], link.weight]), arrow);
      };
    });
    list.onpointerleave = () => { mark(list, -1); drawLinks(links); };
  }
  drawLinks(links);
  $("readout").textContent = "Tokens on the left attend to those on the right. Point at one for its strongest links.";
  return element("div", "links", [...axisNames(), left, svg, right]);
}

function drawScale({ top, isSigned }) {
  const { positive, negative } = colours();
  const stops = [...(isSigned ? [`rgb(${negative})`] : []), "transparent", `rgb(${positive})`];
  $("ramp").style.background = `linear-gradient(to right, ${stops})`;
  [$("least").textContent, $("most").textContent] = [isSigned ? -top : 0, top].map(formatted);
  $("scale").ariaLabel = `The colour scale, from ${$("least").textContent} to ${$("most").textContent}`;
}

// The overview

// Lists the heads in the chosen order, each with its score and any token that goes with the score.
function rankedHeads(kind) {
  const heads = kind.headsByLayer.flatMap((count, layer) => range(count).map((head) => {
    if (view.order !== "weight") return { layer, head, score: kind.scores[view.order || "entropy"][layer][head] };
    const { query, key, weight } = strongestLink(kind, layer, head, view.query, view.key);
    const token = view.key === null ? kind.keys[key] : view.query === null ? kind.queries[query] : undefined;
    return { layer, head, score: weight, token };
  }));
  return view.order ? heads.sort((a, b) => (b.score ?? -1e30) - (a.score ?? -1e30)) : heads;
}

// Picks the thumbnails' size and columns. In the model's order, all heads fit if they can.
function fittedGrid(count, headsInLayer) {
  const [width, height] = [$("overview").clientWidth, isLaptop.matches ? $("overview").clientHeight : Infinity];
  const [border, label] = [6, 12];
  if (view.order || !isLaptop.matches) return [MOST_THUMBNAIL, Math.max(Math.floor(width / (MOST_THUMBNAIL + border)), 1)];
  const grids = range(8).map((index) => {
    const columns = headsInLayer * (index + 1); // each row holds whole layers
    const room = Math.min(width / columns, height / Math.ceil(count / columns) - label) - border;
    return [Math.min(Math.floor(room), MOST_THUMBNAIL), columns];
  });
  const [size, columns] = grids.reduce((best, grid) => (grid[0] > best[0] ? grid : best));
  return [Math.max(size, LEAST_THUMBNAIL), columns];
}

function thumbnail(kind, layer, head, leftOut) {
  kind.thumbnails ??= {};
  const name = [layer, head, leftOut, isDark.matches];
  if (!kind.thumbnails[name]) {
    const weights = shrunk(kind, layer, head, leftOut);
    kind.thumbnails[name] = paint(weights, { top: leftOut === null ? kind.top : largest(weights), leftOut: null });
  }
  return kind.thumbnails[name];
}

function overviewCaption(kind) {
  if (view.order !== "weight") {
    const score = view.order && view.order !== "entropy" ? `${spaced(view.order)} score` : "entropy in bits";
    return [`All heads, as layer.head: ${score}. Click one to see it. Click a token or a cell of the map to rank the heads by that weight.`];
  }
  const any = `any token${kind.start === null ? "" : " but the start token"}`;
  const named = (index, tokens) => (index === null ? [any] : ["\u201c", isolated(tokens[index]), `\u201d at position ${index}`]);
  const which = view.query === null || view.key === null ? "largest weight" : "weight";
  return [`Heads by their ${which} from `, ...named(view.query, kind.queries), " to ", ...named(view.key, kind.keys), ". Click one to see it."];
}

function drawOverview() {
  const { kind, scale } = drawn;
  $("caption").replaceChildren(...overviewCaption(kind));
  $("overview").replaceChildren();
  const heads = rankedHeads(kind);
  const [size, columns] = fittedGrid(heads.length, kind.heads);
  $("overview").style.cssText = `--thumbnail: ${size}px; grid-template-columns: repeat(${columns}, max-content)`;
  $("overview").append(...heads.map(({ layer, head, score, token }) => {
    const label = `${layer}.${head}${size >= 48 ? `: ${score?.toFixed(2) ?? "-"}` : ""}`; // a narrow one has no room
    const button = element("button", "", [thumbnail(kind, layer, head, scale.leftOut), label, token === undefined ? "" : isolated(token)]);
    Object.assign(button, { id: `head-${layer}-${head}`, title: `layer ${layer}, head ${head}` });
    button.ariaPressed = view.layer === String(layer) && view.head === String(head);
    button.onclick = () => change({ layer: String(layer), head: String(head) });
    return button;
  }));
}

// The whole page

function draw() {
  const focused = document.activeElement.id;
  const scrolled = ["picture", "overview"].map((id) => [id, $(id).scrollLeft, $(id).scrollTop]);
  const [sentence, kind] = settleView();
  const weights = weightsOf(kind, Number(view.layer), view.head);
  const leftOut = view.start === "out" ? kind.start : null;
  const scale = { leftOut, top: leftOut === null ? kind.top : largest(weights, leftOut), isSigned: kind.isSigned };
  const ranking = String([view.order, view.query, view.key]);
  const keepsRanking = drawn?.ranking === ranking;
  drawn = { sentence, kind, weights, scale, ranking };

  $("omitted").hidden = kind.kept === kind.keys.length;
  $("omitted").textContent = `To stay small, this page holds each token's ${kind.kept} largest weights, which are ` +
    `${(100 * kind.share).toFixed(1)}% of all weight. The others show as 0. An .npz file holds them all.`;
  $("tip").hidden = true;
  [$("source").textContent, $("target").textContent] = [sentence.source, sentence.target];
  $("source").hidden = $("source").previousElementSibling.hidden = !sentence.source; // a language model has none
  $("target-name").textContent = sentence.source ? "target" : "text";
  drawScale(scale);
  $("picture").replaceChildren();
  $("picture").append(view.view === "map" ? heatMap() : linkedWords());
  drawOverview();

  // The map and the overview are new elements, so their focus and their scrolling are put back.
  for (const [id, left, top] of scrolled) if (id === "picture" || keepsRanking) $(id).scrollTo(left, top);
  if (focused) $(focused)?.focus({ preventScroll: true });
}

function save() {
  const head = view.head === "mean" ? "mean of the heads" : `head ${view.head}`;
  const title = `${$("title").textContent}: ${view.kind}, layer ${view.layer}, ${head}`;
  const notes = $("omitted").hidden ? [] : [`Only each query's ${drawn.kind.kept} largest weights are drawn.`];
  const svg = viewAsSvg({ ...drawn, isMap: view.view === "map", title, notes });
  const href = URL.createObjectURL(new Blob([svg], { type: "image/svg+xml" }));
  Object.assign(element("a", ""), { href, download: `attention-${view.kind}-${view.layer}-${view.head}.svg` }).click();
}

$("viewer").hidden = !sentences.length;
if (sentences.length) {
  for (const name of MENUS) {
    const endsRanking = ["sentence", "kind", "order"].includes(name);
    $(name).onchange = () => change({ [name]: $(name).value, ...(endsRanking ? { query: null, key: null } : {}) });
  }
  $("without-start").onchange = () => change({ start: $("without-start").checked ? "out" : null });
  $("save").onclick = save;
  window.onhashchange = followAddress;
  window.onresize = isDark.onchange = draw;
  followAddress();
}
