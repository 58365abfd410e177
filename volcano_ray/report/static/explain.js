const { model, panels, side, opacity, colours, trace, answer, cases, feedback_attends_more } = await pageData();
const [photo] = pagePhotos();
const most = Math.max(...panels.flatMap((panel) => panel.amounts));

function heatMap(levels, caption) {
  const canvas = el("canvas", { width: side, height: side, style: `opacity: ${photo ? opacity : 1}` });
  const label = el("figcaption.faint");
  const view = el("figure", el(".map", photo && el("img", { src: photo, alt: "The photo" }), canvas), label);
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
  const text = tokens.map((token, at) => {
    const show = () => large.show(...one(at));
    return Object.assign(shaded(at ? token : token.trimStart(), amounts[at] / most, ""),
      { tabIndex: 0, onmouseenter: show, onfocus: show, onmouseleave: restore, onblur: restore });
  });
  return el("section.card", el("h3", name), large,
    text.length > 0 && [el("p.said.text", text), el(".salient", salient.map((at) => heatMap(...one(at))))]);
}

document.body.append(el("",
  el("h1.text", document.title),
  el("p.faint", model),
  el("p", cases
    ? `The feedback attends more to the image than the initial answer in ${feedback_attends_more} of ${cases}.`
    : "Point at a word to see where the model looked. The darker a word, the more it attended to the image."),
  el(".columns.stages", panels.map(stage)),
  el("p.faint", "Amount is the pooled attention summed over the image. Coverage is the share of the image's positions " +
    "above the two stages' common mean. The two large maps share a scale, and each token's has its own."),
  trace && [el("h2", "The whole loop"), el(".card", el("dl.steps", steps(trace, answer)))],
));
