// The address holds the view. Controls only change the address, and `show` draws everything from it.
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const data = JSON.parse($("#data").textContent);
const table = $("#scores");
const dialog = $("dialog");
const keys = Number(table.dataset.keys);
const headings = $$("thead th", table);
const lines = $$("tr[data-line]", table);
const PRINTED_COLUMNS = 4; // beside the names, on A4 or letter paper

function make(tag, attributes = {}, ...children) {
  const isDrawn = ["svg", "line", "circle", "text", "title"].includes(tag);
  const element = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const view = () => new URLSearchParams(location.hash.slice(1));
const titleOf = (heading) => `${heading.dataset.dataset} ${heading.dataset.name}`.trim();
const nameOf = (line) => line.dataset.model || line.cells[0].textContent;
const isEmpty = (cell) => cell.textContent === "-";
const isPublished = (line) => line.classList.contains("published");
const valueOf = (cell) => parseFloat(cell.dataset.value);
const detailsOf = (cell) => data.details[cell.parentElement.dataset.line][cell.cellIndex];
const visible = (elements) => [...elements].filter((element) => !element.hidden);
const items = (texts) => texts.map((text) => make("li", {}, text));

// A measured line and the published one under it move together.
const units = lines.filter((line) => !isPublished(line)).map((line) => {
  const next = line.nextElementSibling;
  return next && isPublished(next) ? [line, next] : [line];
});

function show() {
  const dataset = view().get("dataset") ?? "";
  const models = view().getAll("method");
  for (const select of $$("select")) select.value = dataset;
  for (const box of $$("input")) box.checked = models.includes(box.value);
  if ($("#chosen")) $("#chosen").textContent = models.length || "all";
  $("#reset").hidden = $("#filtered").hidden = !dataset && !models.length;
  $("#filtered").textContent = `Only: ${[dataset, ...models].filter(Boolean).join("; ")}.`;
  filter(dataset, models);
  sort(view().get("sort"), view().get("order") === "descending");
  showLegend();
  showNotes();
  showVerdict(models);
  showChart();
}

function filter(dataset, models) {
  const chosen = units.filter(([line]) => !models.length || models.includes(line.dataset.model));
  const isFilled = (unit, heading) => unit.some((line) => !isEmpty(line.cells[heading.cellIndex]));
  for (const heading of headings.slice(keys)) {
    const isOther = dataset && heading.dataset.dataset !== dataset;
    heading.hidden = Boolean(isOther || (models.length && !chosen.some((unit) => isFilled(unit, heading))));
  }
  const columns = visible(headings.slice(keys));
  for (const unit of units) {
    const isShown = chosen.includes(unit) && (!(dataset || models.length) || columns.some((one) => isFilled(unit, one)));
    for (const line of unit) {
      line.hidden = !isShown;
      for (const cell of line.cells) cell.hidden = headings[cell.cellIndex].hidden;
    }
  }
  for (const body of table.tBodies) body.hidden = !visible($$("tr[data-line]", body)).length;
  $("#wide").hidden = !visible(lines).length;
  $("#nothing").hidden = !$("#wide").hidden;
}

// Within each group. What has no number goes last, and published figures order what was not measured.
function sort(column, isDescending) {
  const heading = column === null ? undefined : headings[Number(column)];
  for (const other of headings) other.removeAttribute("aria-sort");
  heading?.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
  const sign = isDescending ? -1 : 1;
  const byNumber = (a, b) => isNaN(a) - isNaN(b) || sign * (a - b) || 0;
  const isNumbers = heading && hasNumbers(heading);
  const order = (...both) => {
    const [a, b] = both.map((unit) => unit.map((line) => line.cells[heading.cellIndex]));
    if (!isNumbers) return sign * a[0].textContent.localeCompare(b[0].textContent, undefined, { numeric: true });
    return byNumber(valueOf(a[0]), valueOf(b[0])) || byNumber(valueOf(a.at(-1)), valueOf(b.at(-1)));
  };
  for (const unit of heading ? units.toSorted(order) : units) unit[0].parentElement.append(...unit);
}

function hasNumbers(heading) {
  return lines.some((line) => "value" in line.cells[heading.cellIndex].dataset);
}

function visibleCells() {
  return visible(lines).flatMap((line) => visible(line.cells));
}

function showLegend() {
  const cells = visibleCells();
  const signs = new Set(cells.flatMap((cell) => $$("abbr", cell).map((sign) => sign.textContent)));
  for (const sentence of $$("#legend span")) {
    const sign = sentence.textContent.split(" ")[0];
    const isOfHiddenRow = lines.some((line) => line.hidden && sentence.textContent.startsWith(`${nameOf(line)}: `));
    sentence.hidden = !cells.length || isOfHiddenRow || (sign.length === 1 && !signs.has(sign));
  }
}

// Each note names the shown rows that it is true of.
function showNotes() {
  const named = new Map();
  for (const cell of visibleCells()) {
    for (const note of detailsOf(cell).notes ?? []) named.set(note, (named.get(note) ?? new Set()).add(nameOf(cell.parentElement)));
  }
  const notes = [...named].map(([note, names]) => data.texts[note].split(data.row).join([...names].join(", ")));
  $("#own-notes")?.replaceChildren(...items(notes));
}

function showVerdict(models) {
  const section = $("#verdict");
  const pair = lines.filter((line) => !isPublished(line) && models.includes(line.dataset.model));
  section.hidden = pair.length !== 2 || $("#wide").hidden;
  if (section.hidden) return;
  const found = data.verdicts?.[pair.map((line) => line.dataset.line).join()];
  const rows = (found?.rows ?? []).filter(([column]) => !headings[column].hidden);
  const row = (tag, texts) => make("tr", {}, ...texts.map((text) => make(tag, { class: "number" }, text)));
  section.replaceChildren(make("h2", {}, `A: ${nameOf(pair[0])}. B: ${nameOf(pair[1])}.`));
  if (!rows.length) {
    const cause = data.verdicts ? "These two share no episodes here." : "This page has too many rows to hold verdicts. Run fsbench compare.";
    return section.append(make("p", {}, cause));
  }
  const body = rows.map(([column, ...texts]) => row("td", [titleOf(headings[column]), ...texts]));
  const method = `Paired, over ${section.dataset.scope}. ± and p have Holm's correction over the ${found.rows.length} columns that both fill.`;
  section.append(
    make("table", {}, make("thead", {}, row("th", ["", "A − B", "p", "Verdict"])), make("tbody", {}, ...body)),
    make("p", {}, method + (found.seeds ? "" : " With one training run, a verdict holds for these checkpoints only.")),
  );
}

function showChart() {
  const scored = visible(headings).filter((heading) => heading.dataset.dataset);
  const figures = [...Map.groupBy(scored, (heading) => heading.dataset.dataset)].map(([name, own]) => figureOf(name, own));
  $("#chart")?.replaceChildren(...figures.filter(Boolean));
}

// A line for each model, with a point and its interval for each of the dataset's columns.
function figureOf(dataset, columns) {
  const cellsOf = (line) => columns.map((one) => line.cells[one.cellIndex]).filter((cell) => "value" in cell.dataset);
  const shown = visible($$("tr[data-line]", table)).filter((line) => cellsOf(line).length);
  if (!shown.length) return null;
  const ends = (cell) => [-1, 1].map((side) => Math.min(100, Math.max(0, valueOf(cell) + side * (cell.dataset.spread ?? 0))));
  const all = shown.flatMap(cellsOf).flatMap(ends);
  const step = [1, 2, 5, 10, 20].find((size) => Math.max(...all) - Math.min(...all) <= 5 * size);
  const low = step * Math.floor(Math.min(...all) / step);
  const high = Math.max(low + step, step * Math.ceil(Math.max(...all) / step));
  const x = (value) => `${(100 * (value - low)) / (high - low)}%`;
  const ticks = Array.from({ length: (high - low) / step + 1 }, (_, place) => low + place * step);
  const colour = (column) => `color: var(--c${columns.indexOf(column) % 5})`;
  const point = (cell) => {
    const column = headings[cell.cellIndex];
    const [style, y] = [colour(column), 4 + (12 * (columns.indexOf(column) + 0.5)) / columns.length];
    const [from, to] = ends(cell).map(x);
    const marks = $$(".mark", cell).map((mark) => mark.textContent).join("");
    return [
      make("line", { x1: from, x2: to, y1: y, y2: y, style }),
      make("circle", { cx: x(valueOf(cell)), cy: y, r: 3, style }, make("title", {}, `${titleOf(column)}: ${cell.textContent}`)),
      make("text", { x: to, dx: 4, y: y + 4, style }, marks),
    ];
  };
  const guides = () => ticks.map((tick) => make("line", { class: "guide", x1: x(tick), x2: x(tick), y1: 0, y2: 20 }));
  const key = columns.map((column) => make("span", { style: colour(column) }, `● ${column.dataset.name}`));
  return make(
    "figure",
    {},
    make("figcaption", {}, dataset, ...key),
    ...shown.flatMap((line) => [make("span", {}, nameOf(line)), make("svg", {}, ...guides(), ...cellsOf(line).flatMap(point))]),
    make("span", {}, "Accuracy (%)"),
    make("svg", {}, ...ticks.map((tick) => make("text", { x: x(tick), y: 14, "text-anchor": "middle" }, tick))),
  );
}

// Paper does not scroll, so the shown columns are divided among several tables.
function layOutForPrint() {
  const blocks = [[]];
  for (const span of Map.groupBy(visible(headings.slice(keys)), (one) => one.dataset.dataset || one).values()) {
    for (const part of span.length > PRINTED_COLUMNS ? span.map((one) => [one]) : [span]) {
      if (blocks.at(-1).length + part.length > PRINTED_COLUMNS) blocks.push([]);
      blocks.at(-1).push(...part.map((one) => one.cellIndex));
    }
  }
  $("#printed").replaceChildren(...blocks.map((block) => {
    const copy = table.cloneNode(true);
    copy.removeAttribute("id");
    for (const line of $$("thead tr, tr[data-line]", copy)) {
      const isPaired = line.matches(".measured, .published");
      line.hidden ||= !isPaired && block.every((column) => isEmpty(line.cells[column]));
      for (const cell of line.cells) cell.hidden = cell.cellIndex >= keys && !block.includes(cell.cellIndex);
    }
    return copy;
  }));
  if ($("#notes")) $("#notes").open = true;
}

function explain(cell, clicked) {
  const line = cell.parentElement;
  const { notes = [], command = "" } = detailsOf(cell);
  const signs = cell.cellIndex < keys ? [clicked] : $$("abbr", cell);
  const meanings = signs.map((sign) => (sign.matches(".mark") ? `${sign.textContent} ${sign.title}` : sign.title));
  const own = notes.map((note) => data.texts[note].split(data.row).join(nameOf(line)));
  const isExplained = (meaning) => own.some((note) => note.endsWith(meaning) || (meaning[1] === " " && note[0] === meaning[0]));
  $("#subject").textContent = cell.cellIndex < keys ? nameOf(line) : `${nameOf(line)}, ${titleOf(headings[cell.cellIndex])}: ${cell.textContent}`;
  $("ul", dialog).replaceChildren(...items([...meanings.filter((meaning) => !isExplained(meaning)), ...own]));
  $("pre", dialog).textContent = command;
  $("#command").hidden = !command;
  $("#copy").textContent = "Copy the command";
  dialog.showModal();
}

function go(change) {
  const next = view();
  change(next);
  history.pushState(null, "", `#${next}`);
  show();
}

$("#filters").addEventListener("change", () => go((next) => {
  for (const name of ["dataset", "method"]) next.delete(name);
  for (const [name, value] of new FormData($("#filters"))) if (value) next.append(name, value);
}));
$("#reset").addEventListener("click", () => go((next) => ["dataset", "method"].forEach((name) => next.delete(name))));
table.addEventListener("click", ({ target }) => {
  const clicked = target.closest("button, abbr");
  const cell = clicked?.closest("td, th");
  if (cell?.tagName === "TD") explain(cell, clicked);
  if (cell?.tagName !== "TH") return;
  const before = cell.getAttribute("aria-sort");
  const isDescending = before ? before === "ascending" : hasNumbers(cell) && !("lowestFirst" in cell.dataset);
  go((next) => {
    next.set("sort", cell.cellIndex);
    next.set("order", isDescending ? "descending" : "ascending");
  });
});
dialog.addEventListener("click", ({ target }) => (target === dialog || target.id === "close") && dialog.close());
dialog.addEventListener("keydown", (event) => {
  if (event.key !== "Tab") return;
  const stops = $$("button", dialog).filter((button) => button.checkVisibility());
  stops.at((stops.indexOf(document.activeElement) + (event.shiftKey ? -1 : 1)) % stops.length).focus();
  event.preventDefault();
});
$("#copy").addEventListener("click", async ({ target }) => {
  getSelection().selectAllChildren($("pre", dialog));
  try {
    await navigator.clipboard.writeText($("pre", dialog).textContent);
    target.textContent = "Copied";
  } catch {
    target.textContent = "Selected: press Ctrl-C"; // a page without https has no clipboard
  }
});
document.addEventListener("click", ({ target }) => {
  if ($("#menu") && !target.closest("#menu")) $("#menu").open = false;
});
addEventListener("popstate", () => (dialog.close(), show()));
addEventListener("pageshow", show);
addEventListener("beforeprint", layOutForPrint);
addEventListener("afterprint", () => $("#printed").replaceChildren());
show();
