// The page: a photo, a conversation about it, and the modes' answers side by side.
const examples = await pageData(), examplePhotos = pagePhotos();
let photo = null, settings = null, turns = [];

const drop = photoBox(takePhoto), log = el(".log", { tabIndex: -1 }), panel = el(""), checkpoint = el("p.faint");
const problem = el(".note", { role: "alert" });
const question = el("input", { placeholder: "A question, or a text to check", ariaLabel: "Question" });
const ask = el("button.main", "Ask");
const check = el("button", "Check text", { type: "button", onclick: () => submit(checkText) });
const stop = el("button", "Stop", { type: "button", disabled: true, onclick: () => (stopAll(), question.focus()) });
const welcome = el("section",
  examples.length > 0 && [el("h2", "Try an example"), el(".columns.examples", examples.map((example, at) =>
    el("button.card", { onclick: () => play(example, examplePhotos[at]) }, el("img", { src: examplePhotos[at], alt: "" }), el("b", example.title), el("span.faint", example.about))))],
  el("p", "With your own photo, ask a question, or type a caption and press Check text. ",
    "To watch a mistake snowball, edit an answer into a false one, then ask about it."));

document.body.append(
  el("h1", "volcano-ray"),
  el("p", "A vision-language model can describe what is not in a photo, and then believe its own words. Here you can compare the cures, side by side."),
  checkpoint,
  el(".chat",
    el(".photo", drop, keyField, el("button", "New conversation", { onclick: () => (reset(), (question.value = ""), question.focus()) })),
    el("main", welcome, log),
    el("form", { onsubmit: (event) => (event.preventDefault(), submit(askModes)) }, problem, question, ask, check, stop),
    el("aside", panel)),
);
activity.addEventListener("change", () => {
  stop.disabled = !underWay.size;
  ask.ariaDisabled = check.ariaDisabled = underWay.size > 0;
});
apiKey.onchange = connect;
await connect();

function complain(text, retry) {
  problem.replaceChildren(...(text ? [el("p.error", text), retry ? el("button", "Try again", { type: "button", onclick: retry }) : ""] : []));
}

async function connect() {
  try {
    const { data } = await (await call("v1/models", null, AbortSignal.timeout(1000 * PATIENCE_SECONDS))).json();
    checkpoint.textContent = `Model: ${data[0].checkpoint}`;
    panel.replaceChildren((settings ??= settingsOf(data)).view);
    complain();
  } catch (error) {
    complain(error.message, connect);
  }
}

function stopAll() {
  for (const each of underWay) each.abort();
}

function reset() {
  stopAll();
  turns = [];
  log.replaceChildren();
  welcome.hidden = false;
  complain();
}

async function takePhoto(file) {
  try {
    const url = await asDataUrl(file);
    if (log.children.length > 0 && !confirm("Start a new conversation with this photo? The present one will be cleared.")) return;
    reset();
    drop.show((photo = url));
    question.focus();
  } catch (error) {
    complain(error.message);
  }
}

function play({ history, modes, question: asked, text, tokens }, url) {
  if (!settings) return connect();
  reset();
  drop.show((photo = url));
  log.focus({ preventScroll: true }); // not the question, for which a phone would show its keyboard
  if (text) return checkText(text);
  if (history) addTurn(history[0], []).remember(history[1], true);
  for (const { id, box } of settings.modes) box.checked = modes.includes(id);
  askModes(asked, tokens && { max_tokens: tokens });
}

function submit(send) {
  const text = question.value.trim();
  if (!settings) return connect();
  if (underWay.size) return complain("Wait for the answers, or press Stop.");
  if (!photo) return complain("There is no photo yet. Add one, or try an example.");
  if (!text) return complain("Type a question or a text first.");
  if (send === askModes && !settings.chosen().length) return complain("Choose at least one mode.");
  complain();
  question.value = "";
  send(text);
}

function addView(heading, ...content) {
  const view = el(".turn", el("h2.text", heading), content);
  welcome.hidden = true;
  log.append(view);
  view.scrollIntoView({ block: getComputedStyle(log.closest(".chat")).display === "grid" ? "nearest" : "start" });
}

// A turn joins the history once it has an answer. The first mode's is the one that is remembered.
function addTurn(text, cards) {
  const kept = el("textarea", { rows: 1, oninput: () => kept.classList.add("edited") });
  const memory = el("label.faint", { hidden: true }, "The answer that every mode will remember. You can edit it.", kept);
  addView(text, el(".columns", cards), memory);
  turns.push({ text, kept, memory });
  return {
    remember(answer, isMadeUp = false) {
      if (kept.classList.contains("edited")) return;
      [kept.value, memory.hidden] = [answer, false];
      kept.classList.toggle("edited", isMadeUp);
    },
  };
}

function askModes(text, more) {
  const earlier = turns.filter(({ memory }) => !memory.hidden);
  const messages = [...earlier.flatMap(({ text, kept }) => [{ role: "user", content: text }, { role: "assistant", content: kept.value }]), { role: "user", content: text }];
  messages[0].content = [{ type: "image_url", image_url: { url: photo } }, { type: "text", text: messages[0].content }];
  const answers = [];
  const onAnswer = (at) => (answer) => ((answers[at] = answer), turn.remember(answers.find((each) => each !== undefined)));
  const turn = addTurn(text, settings.chosen().map((mode, at) => answerCard(mode.id, asking(mode, messages, more), onAnswer(at))));
}

function checkText(text) {
  addView("Your text, checked", answerCard("check", checking(photo, text)),
    el("p.faint", "Beside each object is the model's support for it, from 0 to 1. Those in red have too little."));
}
