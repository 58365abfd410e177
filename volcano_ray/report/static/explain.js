const { model, panels, side, opacity, colours, aspect, top, trace, answer, cases, feedback_attends_more } = await pageData();
const [photo] = pagePhotos();
const most = Math.max(...panels.flatMap((panel) => panel.amounts));

function heatMap(levels, caption) {
  const canvas = el("canvas", { width: side, height: side, style: `opacity: ${photo ? opacity : 1}` });
  const label = el("figcaption.faint");
  const view = el("figure", el(".map", { style: `--aspect: ${aspect}` }, photo && el("img", { src: photo, alt: "The photo" }), canvas), label);
  view.show = (encoded, text) => {
    const pixels = new ImageData(side, side);
    fromBase64(encoded).forEach((level, at) => pixels.data.set(colours[level], 4 * at));
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    label.textContent = text;
  };
  view.show(levels, caption);
  return view;
}

function stage({ name, amount, coverage, tokens, amounts, maps, overall, salient }) {
  const whole = [overall, `all tokens: amount ${amount.toFixed(2)}, coverage ${Math.round(100 * coverage)}%`];
  const one = (at) => [maps[at], `"${tokens[at].trim()}": amount ${amounts[at].toFixed(2)}`];
  const large = heatMap(...whole), restore = () => large.show(...whole);
  const words = tokens.map((token, at) => shaded(at ? token : token.trimStart(), amounts[at] / most, ""));
  const text = pickable(words, `The tokens of the ${name}. Use the arrow keys`, (at) => large.show(...one(at)), restore);
  return el("section.card", el("h3", name), large,
    words.length > 0 && [el("p.said.text", text), el(".salient", salient.map((at) => heatMap(...one(at))))]);
}

const ramp = [0, 64, 128, 192, 255].map((level) => `rgb(${colours[level].slice(0, 3)})`);

document.body.append(el("",
  el("h1.text", document.title),
  el("p.faint", model),
  el("p", cases
    ? `The feedback attends more to the image than the initial answer in ${feedback_attends_more} of ${cases}.`
    : "Pick a word, by pointer or by arrow keys, to see where the model looked."),
  el("p.row.keys",
    colourKey("attention at a point: 0", top.toPrecision(2), `background: linear-gradient(90deg, ${ramp})`),
    !cases && colourKey("a word's amount: 0", most.toFixed(2))),
  el(".columns.stages", panels.map(stage)),
  el("p.faint", "Amount is the pooled attention summed over the image. Coverage is the share of the image's positions " +
    "above the two stages' common mean. The two large maps share the key's scale, and each token's runs up to its own peak."),
  trace && [el("h2", "The whole loop"), el(".card", el("dl.steps", steps(trace, answer)))],
));
