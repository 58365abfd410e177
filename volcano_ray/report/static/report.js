const { runs, columns, published, shares, cases } = await pageData();
const photos = pagePhotos();
const PAGE = 25;
const STATES = { fixed: "fixed", broken: "broken", wrong: "still wrong", right: "right", failed: "failed" };
const count = (number) => number.toLocaleString("en");
const formatOf = (metric) => (value) => (shares.includes(metric) ? (100 * value).toFixed(1) : value.toFixed(2));
const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))];
const answersIn = (column) => cases.map((each) => each.answers[column]).filter(Boolean);
const named = (run, what) => (runs.length > 1 ? `${run.name}, ${what}` : what);

document.body.append(el("",
  el("h1", document.title),
  runs.map((run) => el("p.faint", el("b", run.name), ` · ${run.settings.model} · ${run.settings.mode} · ${count(run.samples)} questions`,
    run.failed > 0 && el("span.error", ` · ${count(run.failed)} failed`), run.judge?.model && ` · judged by ${run.judge.model}`)),
  metrics.length > 0 && [el("h2", "Scores"), scores(), cuts(), runs[0].caveat && el("p", runs[0].caveat),
    el("p.faint", "Shares are percentages. Below each figure is its 95% interval, from resampling the photos. ",
      "It has none if it rests on too few photos, or if they all score alike.")],
  el(".columns.plots", byGroup(), variants(), columns.map(perRound), roundsUsed()),
  el("h2", "Cost"), cost(),
  el("h2", "Cases"), browser(),
));

function scores() {
  const row = (name, values, ranges = {}) => [name, ...metrics.map((metric) => metric in values
    ? [formatOf(metric)(values[metric]), ranges[metric] && el("span.faint", ranges[metric].map(formatOf(metric)).join(" to "))] : "")];
  return table(["", ...metrics], [
    ...runs.flatMap((run) => [
      run.initial && row(named(run, "initial answers"), run.initial.metrics, run.initial.intervals),
      row(el("b", named(run, run.initial ? "final answers" : (run.variant ?? "all answers"))), run.metrics, run.intervals),
      ...Object.entries(run.controls ?? {}).map(([name, each]) => row(named(run, name), each.metrics, each.intervals)),
      run.official && row(named(run, "by the official rule"), run.official),
    ]).filter(Boolean),
    ...Object.entries(published).map(([name, values]) => row([name, el("span.faint", "published; official rule")], values)),
  ]);
}

function cuts() {
  return runs.flatMap((run) => [["initial answers", run.initial], ...Object.entries(run.variants ?? { "final answers": run })]
    .filter(([, set]) => set?.cut > 0)
    .map(([name, set]) => el("p", `${named(run, name)}: ${count(set.cut)} captions were cut off, and are scored as they stand.`)));
}

// A plot of one metric, which its menu changes.
function ofMetric(title, seriesOf, metric = metrics[0]) {
  const control = metrics.length > 1 && el("select", { ariaLabel: "Metric", onchange: () => plot.replaceWith(ofMetric(title, seriesOf, control.value)) },
    metrics.map((name) => el("option", name, { selected: name === metric })));
  const plot = bars(title, seriesOf(metric), formatOf(metric), { top: +shares.includes(metric), control });
  return plot;
}

function points(entries, metric) {
  const known = entries.filter(([, values]) => metric in values);
  return Object.fromEntries(known.map(([label, values, ranges]) => [label, { value: values[metric], range: ranges?.[metric] }]));
}

function byGroup() {
  const sets = runs.flatMap((run) => (run.initial && runs.length === 1 ? [["initial", run.initial], ["final", run]] : [[run.name, run]]));
  return runs.some((run) => Object.keys(run.groups).length > 1) && ofMetric("By group", (metric) => sets.map(([name, set]) => ({
    name, values: points(Object.entries(set.groups).map(([group, values]) => [group, values, set.group_intervals?.[group]]), metric),
  })));
}

function variants() {
  return runs.filter((run) => run.variants).map((run) => ofMetric(named(run, run.variant ? `Sweep of ${run.variant.split("=")[0]}` : "Ablations"), (metric) => [{
    name: run.name, values: points(Object.entries(run.variants).map(([name, each]) => [name, each.metrics, each.intervals]), metric),
  }]));
}

function perRound(name, column) {
  const marks = answersIn(column).map((each) => each.right).filter((right) => right?.length > 1);
  const rounds = Array.from({ length: marks[0]?.length - 1 }, (_, at) => `round ${at + 1}`);
  const turns = (from) => tally(marks.flatMap((right) => rounds.filter((_, at) => right[at] === from && right[at + 1] === !from)), rounds);
  return marks.length > 0 && bars(`Fixed and broken answers${columns.length > 1 ? `: ${name}` : ""}`, [
    { name: "fixed", colour: "var(--good)", values: turns(false) },
    { name: "broken", colour: "var(--bad)", values: turns(true) },
  ], count);
}

function roundsUsed() {
  const label = (rounds) => `${rounds} round${rounds === 1 ? "" : "s"}`;
  const series = columns.map((name, column) => {
    const used = answersIn(column).filter((each) => each.trace?.rounds).map((each) => each.trace.rounds.length);
    return used.length > 0 && { name, values: tally(used.map(label), [1, 2, 3].map(label)) };
  }).filter(Boolean);
  return series.length > 0 && bars("Rounds used", series, count);
}

function cost() {
  return table(["", "model calls", "prompt tokens", "new tokens", "seconds", "questions a second"], runs.map(({ name, usage, timings, samples }) => [
    name, ...["calls", "prompt_tokens", "new_tokens"].map((key) => count(usage[key] ?? 0)),
    timings.run_seconds.toFixed(1), timings.run_seconds ? (samples / timings.run_seconds).toFixed(2) : "",
  ]));
}

// An answer is set against its own initial one or, if it has none, against the first run's.
function stateOf(each, column) {
  const { error, right = [] } = each.answers[column] ?? {}, now = right.at(-1);
  const before = right.length > 1 ? right[0] : each.answers[0]?.right?.at(-1);
  if (error) return "failed";
  if (now == null) return null;
  return before === !now ? (now ? "fixed" : "broken") : now ? "right" : "wrong";
}

function searchable(each) {
  const said = Object.values(each.answers).flatMap(({ answer, error, reason, trace }) =>
    [answer, error, reason, trace?.initial, ...(trace?.rounds ?? []).flatMap((round) => [round.feedback, round.revision])]);
  return (each.text ??= [each.id, each.question, each.reference, ...each.history.map((turn) => turn[1]), ...said].join("\n").toLowerCase());
}

function browser() {
  let wanted = null, found = [];
  const groups = [...new Set(cases.flatMap((each) => each.groups))].sort();
  const menu = (label, options) => el("select", { ariaLabel: label, hidden: options.length < 2, onchange: filter }, options.map((name) => el("option", name)));
  const group = menu("Group", ["all groups", ...groups]), column = menu("Run to filter by", columns);
  const search = el("input", { type: "search", placeholder: "Search", ariaLabel: "Search", oninput: filter });
  const buttons = el(".row"), list = el(""), shown = el("span.faint"), more = el("button", "Show more", { onclick: extend });
  column.selectedIndex = columns.length - 1;

  function filter() {
    const text = search.value.toLowerCase();
    const matching = cases.filter((each) => (!group.selectedIndex || each.groups.includes(groups[group.selectedIndex - 1])) && (!text || searchable(each).includes(text)));
    const having = (state) => matching.filter((each) => !state || stateOf(each, column.selectedIndex) === state);
    buttons.replaceChildren(...[null, ...Object.keys(STATES)].map((state) =>
      el("button", `${STATES[state] ?? "all"} ${count(having(state).length)}`, { ariaPressed: state === wanted, onclick: () => ((wanted = state), filter()) })));
    found = having(wanted);
    list.replaceChildren();
    extend();
  }

  function extend() {
    list.append(...found.slice(list.children.length, list.children.length + PAGE).map(card));
    shown.textContent = `${count(list.children.length)} of ${count(found.length)} cases`;
    more.hidden = list.children.length === found.length;
  }

  filter();
  const hasAlpha = cases.some((each) => Object.values(each.answers).some((answer) => answer.trace?.alpha?.some(Boolean)));
  return [el(".row.filters", buttons, column, group, search), hasAlpha && el("p", alphaLegend()), list, el(".row", more, shown)];
}

function card(each) {
  const pictures = each.photos.filter((at) => photos[at]).map((at) => el("img", { src: photos[at], alt: "The photo", onclick: () => view.classList.toggle("wide") }));
  const answers = Object.entries(each.answers).map(([column, { answer, error, trace, own = {}, reason }]) => {
    const state = stateOf(each, column);
    return el("section",
      el("h3", state && el(`span.badge.${state}`, STATES[state]), columns.length > 1 && columns[column]),
      error ? el("p.error", error) : el("dl.steps", steps(trace ?? {}, answer), Object.entries(own).map(([key, value]) => step(key, JSON.stringify(value))), reason && step("judge", reason)));
  });
  const view = el(pictures.length ? "article.card.case" : "article.card.case.bare",
    pictures.length > 0 && el("", pictures),
    el("",
      el("p.faint", [each.id, ...each.groups].join(" · ")),
      el("dl.steps", each.history.map(([role, text]) => step(role, el("span.faint", text))), step("question", el("b", each.question)), each.reference && step("reference", each.reference)),
      el(".columns", answers)));
  return view;
}
