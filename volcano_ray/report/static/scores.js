// The report's tables and plots. Every figure comes from the page's data.
const count = (number = 0) => number.toLocaleString("en");
const counted = (number = 0) => ({ text: count(number), exact: `${number}` });

function figures({ columns, published, shares }) {
  const metrics = [...new Set(columns.flatMap((column) => Object.keys(column.scores.metrics ?? {})))];
  const formatOf = (metric) => (value) => (shares.includes(metric) ? (100 * value).toFixed(1) : value.toFixed(2));
  const isAlone = columns.length === 1, [first] = columns;
  const named = (column, what) => (isAlone ? what : `${column.name}, ${what}`);

  function scores() {
    const row = (name, values, ranges) => [name, ...metrics.map((metric) =>
      metric in values ? { text: formatOf(metric)(values[metric]), range: ranges?.[metric]?.map(formatOf(metric)) } : "")];
    const rows = columns.flatMap(({ name, initial, scores }) => [
      initial && row(named({ name }, "initial answers"), initial.metrics, initial.intervals),
      row(isAlone ? (scores.variant ?? (initial ? "final answers" : "all answers")) : name, scores.metrics, scores.intervals),
      ...Object.entries(scores.controls ?? {}).map(([control, each]) => row(named({ name }, control), each.metrics, each.intervals)),
      scores.official && row(named({ name }, "by the official rule"), scores.official),
    ]);
    const papers = Object.entries(published).map(([name, values]) => row(`${name}, as published`, values));
    return [
      table("Scores", ["", ...metrics], [...rows.filter(Boolean), ...papers]),
      el("p.faint", "Shares are percentages. Below each figure is its 95% interval, from resampling the photos. ",
        "It has none if it rests on too few photos, or if they all score alike."),
      first.run.caveat && el("p", first.run.caveat),
      first.initial?.cut > 0 && el("p", `${count(first.initial.cut)} of the initial answers were cut off, and are scored as they stand.`),
    ];
  }

  function answers() {
    const hasBaseline = !isAlone || Boolean(first.initial), changed = hasBaseline ? { fixed: "fixed", broken: "broken" } : {};
    const scored = metrics.length > 0 ? { ...changed, unreadable: "unreadable", unscored: "unscored" } : {};
    const kinds = { questions: "questions", ...scored, cut: "cut off", failed: "failed" };
    return [
      table("Answers", ["", ...Object.values(kinds)], columns.map(({ name, counts }) => [name, ...Object.keys(kinds).map((kind) => counted(counts[kind]))])),
      metrics.length > 0 && el("p.faint",
        hasBaseline && `A question is fixed if it was wrong in ${isAlone ? "its initial answer" : first.name} and is right in the end, and broken if the reverse. `,
        "Unreadable and failed answers count as wrong, cut-off ones are scored as they stand, and unscored ones are left out."),
    ];
  }

  function cost() {
    const row = ({ name, usage, is_variant, run }) =>
      [name, ...["calls", "prompt_tokens", "new_tokens"].map((key) => counted(usage[key])), is_variant ? "shared" : run.timings.run_seconds.toFixed(1)];
    return table("Cost", ["", "model calls", "prompt tokens", "new tokens", "seconds"], columns.map(row));
  }

  // A plot of one metric, which its menu changes. A set is [name, [[label, values, intervals]]].
  function ofMetric(title, sets) {
    const control = el("select", { ariaLabel: `Metric of ${title}`, hidden: metrics.length < 2, onchange: () => (draw(), control.focus()) }, metrics.map((name) => el("option", name)));
    const place = el("");
    function draw() {
      const metric = control.value, point = ([label, values, ranges]) => [label, { value: values[metric], range: ranges?.[metric] }];
      const series = sets.map(([name, rows]) => ({ name, values: new Map(rows.filter(([, values]) => metric in values).map(point)) }));
      place.replaceChildren(bars(title, series, formatOf(metric), { top: +shares.includes(metric), control }));
    }
    draw();
    return place;
  }

  function plots() {
    const whole = (sets) => [["", sets.map(([name, set]) => [name, set.metrics, set.intervals])]];
    const sets = isAlone && first.initial ? [["initial", first.initial], ["final", first.scores]] : columns.map(({ name, scores }) => [name, scores]);
    const groups = (set) => Object.entries(set.groups ?? {}).map(([group, values]) => [group, values, set.group_intervals?.[group]]);
    const looping = columns.filter(({ rounds }) => Object.keys(rounds).length > 0);
    const used = (rounds) => new Map(Object.entries(rounds).map(([number, value]) => [`${number} round${number === "1" ? "" : "s"}`, { value }]));
    return el(".columns.plots",
      metrics.length > 0 && [
        sets.length > 1 && ofMetric("Overall", whole(sets)),
        sets.some(([, set]) => groups(set).length > 1) && ofMetric("By group", sets.map(([name, set]) => [name, groups(set)])),
        columns.map((column) => column.ablations && ofMetric(named(column, "Ablations"), whole(Object.entries(column.ablations)))),
      ],
      looping.length > 0 && bars("Rounds used", looping.map(({ name, rounds }) => ({ name, values: used(rounds) })), count));
  }

  return [metrics.length > 0 && scores(), answers(), plots(), cost()];
}
