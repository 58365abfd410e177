// A card for one answer. It shows its stages as they come, and can be tried again.
const PATIENCE_SECONDS = 30;
const underWay = new Set(); // of AbortControllers
const activity = new EventTarget();

// work(signal, show) shows its progress, and gives {answer, isCut}. onAnswer gets the answer.
function answerCard(title, work, onAnswer = () => {}) {
  const status = el("span.faint"), list = el("dl.steps"), note = el(".note", { role: "alert" });
  const card = el("section.card", { tabIndex: -1 }, el("h3", title, status), list, note);
  let control, timer;

  function tell(text, canRetry) {
    const retry = el("button", "Try again", { onclick: () => (card.focus(), attempt()) });
    note.replaceChildren(el("p.error", text), canRetry ? retry : "");
    note.scrollIntoView({ block: "nearest" });
  }

  function show(stage, content) {
    status.textContent = stage;
    list.replaceChildren(...el("", content).childNodes);
    note.replaceChildren();
    clearTimeout(timer);
    const silence = `Nothing has come for ${PATIENCE_SECONDS} seconds. The server may be loading, busy or stuck.`;
    timer = setTimeout(() => tell(silence, true), 1000 * PATIENCE_SECONDS);
  }

  async function attempt() {
    control?.abort();
    const own = (control = new AbortController()), began = performance.now();
    underWay.add(own);
    activity.dispatchEvent(new Event("change"));
    show("waiting", []);
    try {
      const { answer, isCut } = await work(own.signal, show);
      status.textContent = `${((performance.now() - began) / 1000).toFixed(1)} s`;
      if (isCut) note.replaceChildren(el("p.cut", "Cut off at max_tokens."));
      onAnswer(answer);
    } catch (error) {
      if (own !== control) return;
      status.textContent = own.signal.aborted ? "stopped" : "failed";
      tell(own.signal.aborted ? "You stopped it." : error.message, true);
    } finally {
      if (own === control) clearTimeout(timer);
      underWay.delete(own);
      activity.dispatchEvent(new Event("change"));
    }
  }

  attempt();
  return card;
}

const asking = ({ id, keys, given }, messages, more) => async (signal, show) => {
  const reply = await call("v1/chat/completions", { model: id, messages, stream: true, ...more, ...given() }, signal);
  const trace = { tokens: [], alpha: [], ...(keys.includes("initial") && { initial: "" }), ...(keys.includes("rounds") && { rounds: [] }) };
  let answer = "";
  for await (const chunk of chunksOf(reply)) {
    const [{ delta, finish_reason }] = chunk.choices;
    answer += delta.content ?? "";
    if (chunk.trace) {
      const known = Object.entries(chunk.trace).filter(([key]) => !chunk.own_keys.includes(key));
      show("done", [steps(Object.fromEntries(known), answer), chunk.own_keys.map((key) => step(key, JSON.stringify(chunk.trace[key])))]);
      return { answer, isCut: finish_reason === "length" };
    }
    if (chunk.progress) extend(trace, chunk.progress);
    show(chunk.progress?.stage ?? "answer", steps(trace, "initial" in trace ? undefined : answer || trace.tokens.join("")));
  }
  throw new Error("The connection closed before the answer ended.");
};

const checking = (image, text) => async (signal, show) => {
  const { answer, trace } = await (await call("v1/check", { image, text }, signal)).json().catch(unreachable);
  show("done", [steps(trace, answer), !trace.claims.length && !trace.unchecked && step("claims", "It names no object to check.")]);
  return { answer };
};

function extend(trace, { stage, round, tokens = [], alpha = [], decision }) {
  const text = tokens.join(""), longer = (before = "") => (before + text).trimStart();
  if (stage === "answer") {
    trace.tokens.push(...tokens);
    trace.alpha.push(...alpha);
    if ("initial" in trace) trace.initial = longer(trace.initial);
  }
  if (!trace.rounds || !round) return;
  const current = (trace.rounds[round - 1] ??= {});
  if (stage === "critique") current.feedback = longer(current.feedback);
  if (stage === "revise") current.revision = longer(current.revision);
  if (decision) current.decision = decision;
}
