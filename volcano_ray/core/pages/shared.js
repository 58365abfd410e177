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

function table(headings, rows) {
  const line = (tag, cells) => el("tr", cells.map((cell) => el(tag, cell)));
  return el(".card.scrolls", el("table", line("th", headings), rows.map((row) => line("td", row))));
}

const shaded = (text, share, title) =>
  el("span.token", text, { title, style: `background: rgb(var(--warm) / ${0.75 * share})` });

const weighed = (tokens, alpha) =>
  tokens.map((text, at) => shaded(at ? text : text.trimStart(), alpha[at], `alpha ${alpha[at].toFixed(2)}`));

const alphaLegend = () =>
  el("span.faint", "alpha: history ", el("span.scale"), " image");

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
  accepted: "takes the revision",
  kept: "keeps the earlier answer",
  unreadable: "names neither, so the earlier answer stays",
  unchanged: "not needed: nothing changed",
  empty: "not needed: the revision is empty",
};

const voteText = ({ log_odds, reply, choice, revision_is }) =>
  typeof log_odds === "number"
    ? ` (log-odds of ${log_odds.toFixed(1)} for the revision as ${revision_is})`
    : ` (said "${reply ?? choice}"; the revision was ${revision_is})`;

const step = (name, ...content) => [el("dt", name), el("dd", ...content)];

// Offsets count code points, which JavaScript's own do not.
function marked(text, claims) {
  const letters = [...text], parts = [];
  let at = 0;
  for (const { start, end, support, supported } of claims) {
    const claim = el(supported ? "span.supported" : "mark", letters.slice(start, end).join(""), { title: `support ${support}` });
    parts.push(letters.slice(at, start).join(""), claim);
    at = end;
  }
  return [parts, letters.slice(at).join("")];
}

// A trace may be unfinished, and then there is no answer yet.
function steps(trace, answer) {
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
  const checked = trace.claims?.length > 0 && marked(trace.initial, trace.claims);
  return [step("initial", checked || first), rounds, trace.unchecked && step("unchecked", trace.unchecked), answer !== undefined && step("answer", el("span.final", answer))];
}
