// el("p.faint", {title: "..."}, "text", node). Strings always become text nodes.
function el(name, ...parts) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) Object.assign(node, part);
    else if (part != null && part !== false) node.append(part);
  }
  return node;
}

async function pageData() {
  const bytes = fromBase64(document.getElementById("data").textContent);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function fromBase64(text) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}

const pagePhotos = () => document.getElementById("photos").textContent.split("\n");

const shaded = (text, share, title) =>
  el("span.token", text, { title, style: `background: rgb(var(--warm) / ${0.75 * share})` });

const colourKey = (low, high, style = "") => el("span.faint.colours", low, el("span.scale", { style }), high);

// One stop for the keyboard, within which the arrows move. A touch or the pointer picks too.
function pickable(tokens, label, pick, leave = () => {}) {
  let current = -1;
  function move(at) {
    tokens[current]?.classList.remove("picked");
    tokens[(current = Math.max(0, Math.min(at, tokens.length - 1)))]?.classList.add("picked");
    if (tokens[current]) pick(current);
  }
  const onkeydown = (event) => {
    const to = { ArrowLeft: current - 1, ArrowRight: current + 1, Home: 0, End: Infinity }[event.key];
    if (to !== undefined) event.preventDefault(), move(to);
  };
  const end = () => (tokens[current]?.classList.remove("picked"), leave());
  tokens.forEach((token, at) => (token.onpointerenter = token.onclick = () => move(at)));
  const onpointerleave = (event) => event.pointerType === "mouse" && end();
  return el("span.tokens", tokens, { tabIndex: 0, role: "group", ariaLabel: label, onkeydown, onpointerleave, onblur: end, onfocus: () => move(current) });
}

function weighed(texts, alpha) {
  const shown = texts.map((text, at) => [at ? text : text.trimStart(), alpha[at]]).filter(([text]) => text);
  const reading = el("output.faint"), tokens = shown.map(([text, weight]) => shaded(text, weight, `alpha ${weight.toFixed(2)}`));
  const pick = (at) => (reading.value = `"${shown[at][0].trim()}": ${shown[at][1].toFixed(2)}`);
  return [pickable(tokens, "Each token's weight. Use the arrow keys", pick), el(".reading", colourKey("history 0", "1 photo"), " ", reading)];
}

// Word by word, from the longest common subsequence.
function diff(before, after) {
  const [old, now] = [before, after].map((text) => text.match(/\s*[\p{L}\p{N}]+|\s*\S/gu) ?? []);
  const same = (i, j) => old[i].trim() === now[j].trim();
  const common = Array.from({ length: old.length + 1 }, () => new Uint16Array(now.length + 1));
  for (let i = old.length - 1; i >= 0; i--)
    for (let j = now.length - 1; j >= 0; j--)
      common[i][j] = same(i, j) ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  const runs = [];
  const add = (tag, word) => (runs.at(-1)?.[0] === tag ? (runs.at(-1)[1] += word) : runs.push([tag, word]));
  for (let i = 0, j = 0; i < old.length || j < now.length; ) {
    if (i < old.length && j < now.length && same(i, j)) add("span", now[(i++, j++)]);
    else if (j === now.length || (i < old.length && common[i + 1][j] >= common[i][j + 1])) add("del", old[i++]);
    else add("ins", now[j++]);
  }
  return runs.map(([tag, text]) => el(tag, text));
}

const DECISIONS = {
  accepted: "The revision is taken.",
  kept: "The earlier answer stays.",
  unreadable: "The model picked neither, so the earlier answer stays.",
  unchanged: "The revision changed nothing.",
  empty: "The revision is empty, so the earlier answer stays.",
};

function voteText({ log_odds, choice, revision_is }) {
  const shown = ` With the revision shown ${revision_is === "A" ? "first" : "second"}, the model`;
  if (typeof log_odds === "number") return `${shown} gave it ${Math.round(100 / (1 + Math.exp(-log_odds)))}%.`;
  return `${shown} picked ${!choice ? "neither" : choice === revision_is ? "it" : "the earlier answer"}.`;
}

const step = (name, ...content) => [el("dt", name), el("dd", ...content)];

// Offsets count code points, which JavaScript's own do not. A threshold overrules the verdicts.
function marked(text, claims, threshold) {
  const letters = [...text], parts = [];
  let at = 0;
  for (const { start, end, support, supported } of claims) {
    const isKept = threshold === undefined ? supported : support >= threshold;
    const claim = el(isKept ? "span.supported" : "mark", letters.slice(start, end).join(""));
    parts.push(letters.slice(at, start).join(""), claim, el("sup", (Math.floor(100 * support + 1e-6) / 100).toFixed(2), { title: "support" }));
    at = end;
  }
  return [parts, letters.slice(at).join("")];
}

// A trace may be unfinished, and then there is no answer yet.
function steps(trace, answer, threshold) {
  const first = trace.alpha?.some(Boolean) ? weighed(trace.tokens, trace.alpha) : (trace.initial ?? answer);
  if (trace.initial === undefined) return [step("answer", el("span.final", first))];
  let best = trace.initial;
  const rounds = (trace.rounds ?? []).map(({ feedback, revision, decision, votes = [] }, at) => {
    const number = trace.rounds.length > 1 ? ` ${at + 1}` : "", before = best;
    const cast = votes.map(voteText);
    if (decision === "accepted") best = revision;
    return [
      step(`critique${number}`, feedback),
      revision !== undefined && step(`revision${number}`, decision ? diff(before, revision) : revision),
      decision && step(`decision${number}`, DECISIONS[decision], el("span.faint", cast)),
    ];
  });
  const checked = trace.claims?.length > 0 && marked(trace.initial, trace.claims, threshold);
  const added = trace.added?.length > 0 && step("added", trace.added.join(", "));
  return [step(checked ? "checked" : "initial", checked || first), rounds, added, trace.unchecked && step("unchecked", trace.unchecked), answer !== undefined && step("answer", el("span.final", answer))];
}
