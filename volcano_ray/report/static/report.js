const data = await pageData();
const about = ({ name, settings, judge }) =>
  el("p.faint", el("b", name), ` · ${settings.model} · ${settings.mode}`, judge?.model && ` · judged by ${judge.model}`);

document.body.append(el("main",
  el("h1", document.title),
  el(".card.finding", data.findings.map((sentence) => el("p", sentence))),
  data.explanation.map((paragraph) => el("p", paragraph)),
  data.runs.map(about),
  figures(data),
  caseList(data, pagePhotos()),
));
