// Reads the weights that the page holds. A `kind` is one kind of attention on one sentence.
const range = (count) => Array.from({ length: count }, (_, index) => index);
const zeros = (height, width) => range(height).map(() => new Float32Array(width));
const THUMBNAIL_PIXELS = 60;
const COLOURS = {
  light: { positive: [8, 69, 148], negative: [178, 24, 43] },
  dark: { positive: [125, 185, 255], negative: [255, 120, 120] },
};
const LEFT_OUT = [128, 128, 128]; // the start token's column, when it is not on the scale
const LEFT_OUT_OPACITY = 0.2;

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

// The weights of one head, or the mean of a layer's heads, as rows of queries.
function weightsOf(kind, layer, head) {
  const heads = head === "mean" ? range(kind.headsByLayer[layer]) : [Number(head)];
  const rows = zeros(kind.queries.length, kind.keys.length);
  for (const h of heads) forEachWeight(kind, layer, h, (query, key, weight) => { rows[query][key] += weight / heads.length; });
  return rows;
}

// A head's map in few pixels. Each shows the largest of the weights that fall on it.
function shrunk(kind, layer, head, leftOut) {
  const [down, across] = [kind.queries, kind.keys].map(({ length }) => Math.ceil(length / THUMBNAIL_PIXELS));
  const rows = zeros(Math.ceil(kind.queries.length / down), Math.ceil(kind.keys.length / across));
  forEachWeight(kind, layer, head, (query, key, weight) => {
    const [row, column] = [rows[Math.floor(query / down)], Math.floor(key / across)];
    if (key !== leftOut && Math.abs(weight) > Math.abs(row[column])) row[column] = weight;
  });
  return rows;
}

// The largest size of any weight outside the column `leftOut`.
function largest(weights, leftOut) {
  let size = 1e-4;
  for (const row of weights) row.forEach((weight, key) => { if (key !== leftOut) size = Math.max(size, Math.abs(weight)); });
  return size;
}

// A head's largest weight in a row, a column or a cell. A null index allows any token.
// Most heads rest on the start token, so it counts only if it is the chosen token.
function strongestLink(kind, layer, head, chosenQuery, chosenKey) {
  const fits = (index, chosen) => (chosen === null ? index !== kind.start : index === chosen);
  let best = null;
  forEachWeight(kind, layer, head, (query, key, weight) => {
    if (fits(query, chosenQuery) && fits(key, chosenKey) && (!best || weight > best.weight)) best = { query, key, weight };
  });
  return best ?? { query: chosenQuery, key: chosenKey, weight: 0 };
}

// A weight's colour and opacity. A `scale` has the weight at full colour, and the column left out.
function colourOf(weight, key, scale, colours) {
  if (key === scale.leftOut) return [LEFT_OUT, weight ? LEFT_OUT_OPACITY : 0];
  return [weight < 0 ? colours.negative : colours.positive, Math.min(Math.abs(weight) / scale.top, 1)];
}

// All weights that are not 0, the largest first.
function linksOf(weights) {
  return weights
    .flatMap((row, query) => Array.from(row, (weight, key) => ({ query, key, weight })))
    .filter((link) => link.weight)
    .sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
}
