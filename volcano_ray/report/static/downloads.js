// Tables as CSV and LaTeX, and plots as SVG.
function saveButton(label, title, suffix, content) {
  const save = () => {
    const href = URL.createObjectURL(new Blob([content()]));
    el("a", { href, download: `${title.toLowerCase().replace(/\W+/g, "-")}.${suffix}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return el("button.small", label, { ariaLabel: `${title} as ${label}`, onclick: save });
}

function asCsv(rows) {
  const inert = (text) => (/^\s*[=+\-@]/.test(text) && Number.isNaN(+text) ? `'${text}` : text);
  const line = (cells) => cells.map((cell) => `"${inert(cell).replaceAll('"', '""')}"`).join(",");
  return `\ufeff${rows.map(line).join("\r\n")}\r\n`;
}

function asLatex([headings, ...rows]) {
  const named = { "\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless", ">": "textgreater", "|": "textbar" };
  const escape = (text) => text.replace(/[\\~^<>|&%$#_{}]/g, (sign) => (named[sign] ? `\\${named[sign]}{}` : `\\${sign}`));
  const line = (cells) => `${cells.map(escape).join(" & ").replace(/^[[*]/, "{}$&")} \\\\`;
  const opening = `\\begin{tabular}{l${"r".repeat(headings.length - 1)}}`;
  return [opening, "\\hline", line(headings), "\\hline", ...rows.map(line), "\\hline", "\\end{tabular}", ""].join("\n");
}

// A cell is text, or {text, range?, exact?} with an interval's two ends and a form for programs.
function table(title, headings, rows) {
  const plain = (cell) => (cell.range ? `${cell.text} [${cell.range.join(", ")}]` : (cell.text ?? cell));
  const hasRange = headings.map((_, at) => rows.some((row) => row[at].range));
  const spread = (row) => row.flatMap((cell, at) => [cell.exact ?? cell.text ?? cell, ...(hasRange[at] ? (cell.range ?? ["", ""]) : [])]);
  const spreadHeadings = headings.flatMap((name, at) => (hasRange[at] ? [name, `${name} low`, `${name} high`] : name));
  const shown = (cell) => el("td", cell.text ?? cell, cell.range && el("span.faint", cell.range.join(" to ")));
  return el("section.card", { ariaLabel: title },
    el(".row.head", el("h2", title),
      saveButton("CSV", title, "csv", () => asCsv([spreadHeadings, ...rows.map(spread)])),
      saveButton("LaTeX", title, "tex", () => asLatex([headings, ...rows.map((row) => row.map(plain))]))),
    el(".scrolls", { tabIndex: 0 }, el("table",
      el("tr", headings.map((name) => el("th", name))), rows.map((row) => el("tr", row.map(shown))))));
}
