const MODES = await pageData(); // by name: the keys of its trace, and its options
const LONGEST_SIDE = 2048;
let photo = null, turns = [], running = null;

const number = (value, min, max, step) => el("input", { type: "number", value, min, max, step });
const modes = Object.keys(MODES).map((mode, at) => el("input", { type: "checkbox", value: mode, checked: at < 3 }));
const beta = number(2, 0, 1000, "any"), tokens = number(96, 1, 4096, 1);
const key = el("input", { type: "password", autocomplete: "off", onchange: introduce });
const keyField = el("label.card", { hidden: true }, "API key ", key);
const file = el("input", { type: "file", accept: "image/*", onchange: () => take(file.files[0]) });
const preview = el("span.faint", "Drop a photo here, paste one, or click");
const drop = el("label.card.drop", file, preview);
const question = el("input", { placeholder: "Ask about the photo", ariaLabel: "Question", required: true });
const send = el("button.main", "Ask");
const stop = el("button", "Stop", { type: "button", hidden: true, onclick: () => running?.abort() });
const checkpoint = el("p.faint"), problem = el("p.error", { role: "alert" }), log = el("");

document.body.append(
  el("h1", "volcano-ray"),
  checkpoint,
  el(".chat",
    el("aside", drop, keyField,
      el(".card", el("h3", "Side by side"), modes.map((box) => el("label", box, ` ${box.value}`)),
        el("p", el("label", beta, " RVD's beta")), el("p", el("label", tokens, " tokens a stage")), alphaLegend()),
      el("button", "New conversation", { onclick: reset })),
    el("main", log, el("form", { onsubmit: ask }, question, send, stop), problem,
      el("p.faint", "To watch a mistake snowball, edit an answer into a false one, then ask about it."))),
);
document.ondragover = (event) => (event.preventDefault(), drop.classList.add("over"));
document.ondragleave = () => drop.classList.remove("over");
document.ondrop = (event) => (event.preventDefault(), document.ondragleave(), take(event.dataTransfer.files[0]));
document.onpaste = (event) => take(event.clipboardData.files[0]);
introduce();

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key.value.trim()}` };
  const reply = await fetch(path, { ...options, headers });
  if (reply.status === 401) keyField.hidden = false;
  if (!reply.ok) throw new Error((await reply.json().catch(() => null))?.error?.message ?? `HTTP ${reply.status}`);
  return reply;
}

async function introduce() {
  checkpoint.textContent = await call("v1/models")
    .then(async (reply) => (await reply.json()).data[0].checkpoint)
    .catch((error) => error.message);
}

// A large photo is scaled here, so that it stays under the server's limits.
async function take(chosen) {
  if (!chosen) return;
  const bitmap = await createImageBitmap(chosen).catch(() => null);
  problem.textContent = bitmap ? "" : `${chosen.name} is not an image that this browser can read.`;
  if (!bitmap) return;
  const scale = LONGEST_SIDE / Math.max(bitmap.width, bitmap.height);
  if (scale < 1) {
    const canvas = el("canvas", { width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale) });
    canvas.getContext("2d").drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    photo = canvas.toDataURL();
  } else {
    photo = await new Promise((done) =>
      Object.assign(new FileReader(), { onload: (event) => done(event.target.result) }).readAsDataURL(chosen));
  }
  preview.replaceChildren(el("img", { src: photo, alt: "The photo" }));
  reset();
  question.focus();
}

function reset() {
  running?.abort();
  turns = [];
  log.replaceChildren();
}

async function ask(event) {
  event.preventDefault();
  const chosen = modes.filter((box) => box.checked).map((box) => box.value), text = question.value.trim();
  problem.textContent = chosen.length ? "" : "Choose at least one mode.";
  if (running || !text || !chosen.length) return;
  const messages = turns.flatMap((turn) => [
    { role: "user", content: turn.text },
    { role: "assistant", content: turn.kept.value },
  ]);
  messages.push({ role: "user", content: text });
  if (photo) messages[0].content = [{ type: "image_url", image_url: { url: photo } }, { type: "text", text: messages[0].content }];

  const kept = el("textarea", { rows: 1, oninput: () => kept.classList.add("edited") });
  const memory = el("label.faint", { hidden: true }, "The answer that every mode will remember. You can edit it.", kept);
  const cards = chosen.map(() => el("section.card"));
  const view = el(".turn", el("h2.text", text), el(".columns", cards), memory);
  log.append(view);
  question.value = "";
  [running, send.disabled, stop.hidden] = [new AbortController(), true, false];
  const answers = await Promise.all(chosen.map((mode, at) => stream(mode, messages, cards[at], running.signal)));
  [running, send.disabled, stop.hidden] = [null, false, true];
  const answer = answers.find((each) => each !== undefined);
  if (answer === undefined) question.value ||= text;
  else if (view.isConnected) {
    [kept.value, memory.hidden] = [answer, false];
    turns.push({ text, kept });
  }
}

async function stream(mode, messages, card, signal) {
  const began = performance.now(), status = el("span.faint", "waiting"), list = el("dl.steps");
  card.append(el("h3", mode, status), list);
  const request = { model: mode, messages, stream: true, max_tokens: +tokens.value };
  const { keys, options } = MODES[mode];
  if (options.includes("beta")) request.beta = +beta.value;
  const trace = { tokens: [], alpha: [], ...(keys.includes("initial") && { initial: "" }), ...(keys.includes("rounds") && { rounds: [] }) };
  let answer = "";
  try {
    const reply = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
    for await (const chunk of events(reply)) {
      if (chunk.error) throw new Error(chunk.error.message);
      answer += chunk.choices[0].delta.content ?? "";
      if (chunk.progress) extend(trace, chunk.progress);
      status.textContent = chunk.trace ? `${((performance.now() - began) / 1000).toFixed(1)} s` : (chunk.progress?.stage ?? "answer");
      const shown = chunk.trace
        ? steps(Object.fromEntries(keys.map((key) => [key, chunk.trace[key]])), answer)
        : steps(trace, "initial" in trace ? undefined : answer || trace.tokens.join(""));
      list.replaceChildren(...el("", shown).childNodes);
      if (chunk.trace) return answer;
    }
    throw new Error("The connection closed before the answer ended.");
  } catch (error) {
    status.textContent = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) card.append(el("p.error", error.message));
  }
}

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

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}
