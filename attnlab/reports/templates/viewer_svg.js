// Draws a view as a labelled SVG file, on white, for a paper or a slide.
const SVG = "http://www.w3.org/2000/svg";
const MOST_LINES = 2000;
const FAINTEST = 0.005; // the least opacity that is drawn
const shown = (token) => (token === " " ? "\u2423" : token);
const formatted = (weight) => String(Number(weight.toPrecision(2)));

function svgElement(tag, attributes, children = []) {
  const made = document.createElementNS(SVG, tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  for (const child of children) made.append(child);
  return made;
}

// XML cannot hold control characters, so they are spelt out.
function svgText(text, x, y, attributes = {}) {
  const printable = text.toWellFormed().replace(/[\x00-\x1f\ufffe\uffff]/g, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`);
  return svgElement("text", { x, y, "dominant-baseline": "central", ...attributes }, [printable]);
}

function textWidth(texts, font = "13px sans-serif") {
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = font;
  return Math.max(...texts.map((text) => pen.measureText(shown(text)).width));
}

function linkLines(links, scale, colours, cell, width) {
  return links.slice(0, MOST_LINES).flatMap(({ query, key, weight }) => {
    const [colour, opacity] = colourOf(weight, key, scale, colours);
    const ends = { x1: 0, x2: width, y1: cell * (query + 0.5), y2: cell * (key + 0.5) };
    return opacity < FAINTEST ? [] : [svgElement("line", { ...ends, opacity, stroke: `rgb(${colour})`, "stroke-width": 2.5 })];
  });
}

// Each of the next two gives its elements, and the box that they fill, around the origin.
function mapDrawing(kind, weights, scale, cell) {
  const [left, above] = [textWidth(kind.queries) + 8, textWidth(kind.keys) + 8];
  const [width, height] = [cell * kind.keys.length, cell * kind.queries.length];
  const cells = linksOf(weights).flatMap(({ query, key, weight }) => {
    const [colour, opacity] = colourOf(weight, key, scale, COLOURS.light);
    const box = { x: cell * key, y: cell * query, width: cell, height: cell };
    return opacity < FAINTEST ? [] : [svgElement("rect", { ...box, opacity: opacity.toFixed(3), fill: `rgb(${colour})` })];
  });
  const turned = { transform: "rotate(-90)" };
  const elements = [
    ...cells,
    svgElement("rect", { width, height, fill: "none", stroke: "#d5dbe3" }),
    ...kind.queries.map((token, at) => svgText(shown(token), -5, cell * (at + 0.5), { "text-anchor": "end" })),
    ...kind.keys.map((token, at) => svgText(shown(token), 5, cell * (at + 0.5), turned)),
    svgText(kind.axes[0], 0, -left - 12, { ...turned, "text-anchor": "end", fill: "#5a6675" }),
    svgText(kind.axes[1], 0, -above - 12, { fill: "#5a6675" }),
  ];
  const axis = textWidth(kind.axes);
  return { elements, left: left + 24, above: above + 24, width: Math.max(width, axis), height: Math.max(height, axis) };
}

function linksDrawing(kind, weights, scale, cell) {
  const [left, gap] = [textWidth(kind.queries) + 8, 240];
  const elements = [
    ...linkLines(linksOf(weights), scale, COLOURS.light, cell, gap),
    ...kind.queries.map((token, at) => svgText(shown(token), -5, cell * (at + 0.5), { "text-anchor": "end" })),
    ...kind.keys.map((token, at) => svgText(shown(token), gap + 5, cell * (at + 0.5))),
    svgText(kind.axes[0], -left, -12, { fill: "#5a6675" }),
    svgText(kind.axes[1], gap + 5, -12, { fill: "#5a6675" }),
  ];
  const height = cell * Math.max(kind.queries.length, kind.keys.length);
  return { elements, left, above: 24, width: gap + 8 + textWidth([...kind.keys, kind.axes[1]]), height };
}

function scaleDrawing(scale, note) {
  const [steps, width, least] = [32, 128, scale.isSigned ? -scale.top : 0];
  const bars = range(steps).map((step) => {
    const [colour, opacity] = colourOf(least + ((step + 0.5) / steps) * (scale.top - least), -1, scale, COLOURS.light);
    return svgElement("rect", { x: 36 + (step * width) / steps, y: -6, width: width / steps, height: 12, opacity, fill: `rgb(${colour})` });
  });
  return [svgText(formatted(least), 30, 0, { "text-anchor": "end" }), ...bars, svgText(`${formatted(scale.top)}   ${note}`, width + 42, 0)];
}

function viewAsSvg({ kind, weights, scale, isMap, title, notes }) {
  const [cell, margin, line] = [22, 12, 22];
  const { elements, left, above, width, height } = (isMap ? mapDrawing : linksDrawing)(kind, weights, scale, cell);
  const note = scale.leftOut === null ? "weight" : "weight; the start token is grey";
  const bottom = margin + line + above + height + line;
  const size = {
    width: 2 * margin + Math.max(left + width, textWidth([title], "bold 13px sans-serif"), textWidth(notes), 210 + textWidth([note])),
    height: bottom + line * notes.length + margin + line / 2,
  };
  const group = (x, y, children) => svgElement("g", { transform: `translate(${x} ${y})` }, children);
  const style = "font: 13px sans-serif; white-space: pre";
  const svg = svgElement("svg", { ...size, viewBox: `0 0 ${size.width} ${size.height}`, style }, [
    svgElement("rect", { ...size, fill: "white" }),
    svgText(title, margin, margin + 6, { "font-weight": "bold" }),
    group(margin + left, margin + line + above, elements),
    group(margin, bottom, scaleDrawing(scale, note)),
    ...notes.map((text, at) => svgText(text, margin, bottom + line * (at + 1))),
  ]);
  return new XMLSerializer().serializeToString(svg);
}
