// The list of cases. Its filters live in the address, so that any view has a link.
const PAGE = 25;
const STATES = { fixed: "fixed", broken: "broken", wrong: "wrong", right: "right", unscored: "unscored", unreadable: "unreadable", cut: "cut off", failed: "failed" };

function caseList({ columns, cases, sampled }, photos) {
  const answersOf = (each, column) => each.rows.map((row) => row.answers[column]).filter(Boolean);
  const has = (each, column, state) => each.states[column] === state || answersOf(each, column).some(({ flags }) => flags.includes(state));
  const leastSupport = (each, column) => Math.min(1, ...answersOf(each, column).flatMap(({ trace }) => (trace.claims ?? []).map(({ support }) => support)));
  // By verdict where there is one, since two right answers may be worded differently.
  const differs = (each) => each.rows.some((row) => new Set(Object.values(row.answers).map(({ right, answer }) => right ?? answer)).size > 1);
  const checking = columns.findLastIndex(({ claims }) => claims.some(Boolean));

  const menu = (label, options) => el("select", { ariaLabel: label, hidden: options.length < 2 }, options.map(([value, text]) => el("option", text, { value })));
  const groups = [...new Set(cases.flatMap((each) => each.groups))].sort();
  const controls = {
    column: menu("Answers to filter by", columns.map(({ name }, at) => [at, name])),
    group: menu("Group", [["", "all groups"], ...groups.map((name) => [name, name])]),
    differ: menu("Agreement", [["", "agreeing or not"], ...(columns.length > 1 ? [["1", "where they differ"]] : [])]),
    sort: menu("Order", [["", "in their order"], ...(checking >= 0 ? [["support", "least supported first"]] : [])]),
    search: el("input", { type: "search", placeholder: "Search", ariaLabel: "Search" }),
    threshold: el("input", { type: "range", min: 0, max: 1, step: 0.01 }),
  };
  const shown = checking >= 0 ? checking : columns.length - 1;
  const usual = { column: `${shown}`, sort: checking >= 0 ? "support" : "", threshold: `${columns[shown].threshold}` };
  const occurring = Object.keys(STATES).filter((state) => columns.some(({ counts }) => counts[state]));
  const buttons = ["", ...occurring].map((state) => el("button", { value: state, onclick: () => go({ state }) }));
  const kept = el("output"), list = el(""), status = el("span.faint", { role: "status" });
  const more = el("button", "Show more", { onclick: () => extend()[0].focus() });
  let view = {}, found = [], writing;

  function go(changes) {
    view = { ...view, case: "", ...changes };
    show();
    // Not at every step of the slider: browsers limit how often the address may change.
    clearTimeout(writing);
    const given = Object.entries(view).filter(([name, value]) => value !== (usual[name] ?? ""));
    writing = setTimeout(() => history.replaceState(null, "", `#${new URLSearchParams(given)}`), 200);
  }

  function follow() {
    clearTimeout(writing);
    view = { ...usual, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
    show();
    if (location.hash) section.scrollIntoView();
  }

  function show() {
    for (const [name, control] of Object.entries(controls)) if (control.value !== (view[name] ?? "")) control.value = view[name] ?? "";
    const column = columns[view.column] ? +view.column : shown, words = (view.search ?? "").toLowerCase().split(/\s+/).filter(Boolean);
    const matching = cases.filter((each) => (!view.group || each.groups.includes(view.group)) && (!view.differ || differs(each)) && words.every((word) => searchable(each).includes(word)));
    const having = (state) => matching.filter((each) => !state || has(each, column, state));
    for (const button of buttons) {
      button.textContent = `${STATES[button.value] ?? "all"} ${count(having(button.value).length)}`;
      button.ariaPressed = !view.case && button.value === (view.state ?? "");
    }
    found = view.case ? cases.filter((each) => each.id === view.case) : having(view.state);
    if (view.sort) found = found.map((each) => [leastSupport(each, column), each]).sort(([a], [b]) => a - b).map(([, each]) => each);
    if (checking >= 0) kept.value = whatItKeeps(columns[column].claims.some(Boolean) ? columns[column] : columns[checking], +controls.threshold.value);
    list.replaceChildren();
    extend();
  }

  function extend() {
    const threshold = view.threshold === usual.threshold ? undefined : +controls.threshold.value;
    const added = found.slice(list.children.length, list.children.length + PAGE).map((each) => card(each, columns, photos, threshold));
    list.append(...added);
    status.textContent = `${count(list.children.length)} of ${count(found.length)} cases`;
    more.hidden = list.children.length === found.length;
    return added;
  }

  for (const [name, control] of Object.entries(controls)) control.oninput = () => go({ [name]: control.value });
  const section = el("section", { ariaLabel: "Cases" },
    el("h2", "Cases"),
    sampled && el("p", `These ${count(cases.length)} cases are a sample, picked by a hash of their ids. The filters count only them. The figures above, and the threshold's, are of all the rows.`),
    el(".row.filters", el(".row", buttons), controls.column, controls.group, controls.differ, controls.sort, controls.search),
    checking >= 0 && el(".card.threshold", el("label.row", "Least support", controls.threshold), kept),
    list, el(".row", more, status));
  addEventListener("hashchange", () => (follow(), list.firstChild?.focus({ preventScroll: true })));
  queueMicrotask(follow);
  return section;
}

function whatItKeeps({ claims, texts, threshold: ran }, threshold) {
  const from = (steps, least) => steps.slice(Math.round(least * (steps.length - 1))).reduce((sum, each) => sum + each, 0);
  const part = (steps) => `${count(from(steps, threshold))} of ${count(from(steps, 0))}`;
  const answers = threshold === ran ? "" : ` The answers below are still those of the run's ${ran}.`;
  return `${threshold.toFixed(2)} keeps ${part(claims)} claims, and leaves ${part(texts)} texts whole.${answers}`;
}

function searchable(each) {
  const said = ({ answer, error, reason, trace }) => [answer, error, reason, trace.initial, (trace.rounds ?? []).map((round) => [round.feedback, round.revision])];
  const texts = (row) => [row.id, row.asked ?? row.question, row.reference, row.history.map((turn) => turn[1]), Object.values(row.answers).map(said)];
  return (each.text ??= each.rows.map(texts).flat(Infinity).join("\n").toLowerCase());
}

function card(each, columns, photos, threshold) {
  const badge = (state) => state && el(`span.badge.${state}`, STATES[state]);
  const name = (column) => columns.length > 1 && columns[column].name;
  const isOne = each.rows.length === 1;
  const answer = ([column, { answer, error, trace, own, reason, right, flags }]) => el("section",
    el("h3", badge(isOne ? each.states[column] : right !== null && (right ? "right" : "wrong")), flags.map(badge), name(column)),
    error ? el("p.error", error) : el("dl.steps", steps(trace, answer, threshold), Object.entries(own).map(([key, value]) => step(key, JSON.stringify(value))), reason && step("judge", reason)));
  const row = ({ history, asked, question, reference, answers }) => el(".asked",
    el("dl.steps", history.map(([role, text]) => step(role, el("span.faint", text))),
      question != null && step("question", el("b", asked ?? `${question}`)), reference !== "" && step("reference", reference)),
    el(".columns", Object.entries(answers).map(answer)));
  const enlarge = () => view.classList.toggle("wide");
  const pictures = each.rows[0].photos.filter((at) => photos[at]).map((at) => el("button.picture", { onclick: enlarge }, el("img", { src: photos[at], alt: "The photo. Press to enlarge it" })));
  const view = el(pictures.length ? "article.card.case" : "article.card.case.bare", { tabIndex: -1 },
    pictures.length > 0 && el("", pictures),
    el("",
      el("p.faint", el("a", each.id, { href: `#${new URLSearchParams({ case: each.id })}` }), each.groups.map((group) => ` · ${group}`)),
      !isOne && el("h3", "All rotations together: ", Object.entries(each.states).map(([column, state]) => [name(column), " ", badge(state)])),
      each.rows.map(row)));
  return view;
}
