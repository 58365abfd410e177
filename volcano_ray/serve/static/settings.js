// The modes and their options, as the server describes them.
const USUAL_MODES = ["direct", "anchor", "verify"];

// A field starts at the server's default. Empty or unchanged, it is not sent.
function field({ name, type, choices = [], default: usual, help }) {
  const options = type === "bool" ? [true, false] : type === "list" ? [] : choices, initial = `${usual ?? ""}`;
  const isNumber = ["int", "float"].includes(type);
  const input = options.length > 0
    ? el("select", [...new Set([initial, ...options.map(String)])].map((value) => el("option", value || "default", { value })))
    : el("input", { value: initial, placeholder: initial || "default", inputMode: isNumber ? "decimal" : "text" });
  // The server checks each value, so a mistyped number goes to it as it stands.
  const typed = (text) => (isNumber && Number.isFinite(+text) ? +text : text);
  const given = () => (["", initial].includes(input.value.trim()) ? {} : { [name]: typed(input.value.trim()) });
  return { input, given, view: el(".field", el("label", name, input), help && el("p.faint", help)) };
}

function settingsOf(described) {
  const { max_tokens, temperature } = described[0].defaults;
  const shared = [
    field({ name: "max_tokens", type: "int", default: max_tokens, help: "The longest answer, and the longest stage of one." }),
    field({ name: "temperature", type: "float", default: temperature, help: "At 0, it always gives the likeliest word." }),
  ];
  const modes = described.map(({ id, description, trace_keys, options }) => {
    const box = el("input", { type: "checkbox", checked: USUAL_MODES.includes(id) }), fields = options.map(field);
    const given = () => Object.assign({}, ...[...shared, ...fields].map((each) => each.given()));
    const own = fields.length > 0 && el("details", el("summary.faint", `Options of ${id}`), fields.map((each) => each.view));
    return { id, box, given, keys: trace_keys, view: el(".mode", el("label", box, " ", el("b", id)), el("p.faint", description), own) };
  });
  const isUsual = ({ id }) => USUAL_MODES.includes(id);
  return {
    modes,
    chosen: () => modes.filter(({ box }) => box.checked),
    view: el(".card", el("h3", "Modes to compare"), modes.filter(isUsual).map(({ view }) => view),
      el("details", el("summary", "More modes"), modes.filter((mode) => !isUsual(mode)).map(({ view }) => view)),
      el("details", el("summary", "Length and sampling"), shared.map(({ view }) => view))),
  };
}
