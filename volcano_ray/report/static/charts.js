const COLOURS = ["#ea7a2f", "#3b82c4", "#3fa372", "#9670c9", "#c9a227", "#d1608a"];

// series: [{name, colour?, values: {label: {value, range?}}}]. The bars start at zero.
function bars(title, series, format, { top = 0, control } = {}) {
  const labels = [...new Set(series.flatMap((each) => Object.keys(each.values)))];
  const points = series.flatMap((each) => Object.values(each.values));
  const end = Math.max(top, ...points.map(({ value, range }) => range?.[1] ?? value)) || 1;
  const share = (value) => `${(100 * value) / end}%`;
  const colour = (at) => `background: ${series[at].colour ?? COLOURS[at % COLOURS.length]}`;
  const rows = labels.flatMap((label) =>
    series.map((each, at) => {
      const point = each.values[label], range = point?.range, first = at ? "" : ".first";
      return [
        el(`span${first}`, at ? "" : label),
        el(`.track${first}`, { title: range ? `${each.name}: ${range.map(format).join(" to ")}` : each.name },
          point && el(".bar", { style: `width: ${share(point.value)}; ${colour(at)}` }),
          range && el(".range", { style: `left: ${share(range[0])}; width: ${share(range[1] - range[0])}` })),
        el(`span${first}`, point ? format(point.value) : ""),
      ];
    }));
  const key = series.map((each, at) => el("span", el("i", { style: colour(at) }), each.name));
  return el("section.card", el("h3", title, control), el(".plot", rows), series.length > 1 && el(".row.key.faint", key));
}

function tally(labels, order = []) {
  const counts = Object.assign(Object.create(null), Object.fromEntries(order.map((label) => [label, { value: 0 }])));
  for (const label of labels) (counts[label] ??= { value: 0 }).value++;
  return counts;
}
