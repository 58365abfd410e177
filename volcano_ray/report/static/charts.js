// Bar charts. They are SVG, so that what is shown is also what is printed and saved.
const COLOURS = ["#ea7a2f", "#3b82c4", "#3fa372", "#9670c9", "#c9a227", "#d1608a", "#5fb3b3", "#8a8f98"];
const WIDTH = 400, TRACK = 340, LINE = 17;

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// series: [{name, values: Map of label to {value, range?}}]. The bars start at zero.
function bars(title, series, format, { top = 0, control } = {}) {
  const labels = new Set(series.flatMap((each) => [...each.values.keys()]));
  const points = series.flatMap((each) => [...each.values.values()]);
  const end = Math.max(top, ...points.map(({ value, range }) => range?.[1] ?? value)) || 1;
  const x = (value) => (TRACK * value) / end, parts = [];
  const fill = (at) => COLOURS[at % COLOURS.length];
  let y = 0;
  for (const label of labels) {
    parts.push(svg("text", { y: (y += LINE) - 4 }, label));
    for (const [at, { values }] of series.entries()) {
      const point = values.get(label);
      if (!point) continue;
      parts.push(svg("rect", { y, width: TRACK, height: 13, rx: 2, opacity: 0.08 }), svg("rect", { y, width: x(point.value), height: 13, rx: 2, fill: fill(at) }));
      if (point.range) {
        const [low, high] = point.range.map(x);
        parts.push(svg("path", { d: `M${low} ${y + 3}v7m0 -3.5H${high}m0 -3.5v7`, stroke: "currentColor" }));
      }
      parts.push(svg("text", { x: WIDTH, y: y + 11, "text-anchor": "end" }, format(point.value)));
      y += LINE - 1;
    }
    y += 3;
  }
  for (const [at, { name }] of series.length > 1 ? series.entries() : []) {
    y += LINE;
    parts.push(svg("g", { class: "key" }, svg("rect", { y: y - 10, width: 10, height: 10, fill: fill(at) }), svg("text", { x: 16, y }, name)));
  }
  const look = { fill: "currentColor", "font-family": "system-ui, sans-serif", "font-size": 13 };
  const plot = svg("svg", { class: "plot", viewBox: `-1 0 ${WIDTH + 2} ${y + 5}`, ...look }, svg("title", {}, title), ...parts);
  const save = saveButton("SVG", title, "svg", () => new XMLSerializer().serializeToString(plot));
  return el("section.card", el(".row.head", el("h3", title), control, save), plot);
}
