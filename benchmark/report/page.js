// Rows are sorted within their group. Cells that hold no number go last.
for (const button of document.querySelectorAll("thead button")) {
  button.addEventListener("click", () => {
    const heading = button.closest("th");
    const table = heading.closest("table");
    const text = (row) => row.cells[heading.cellIndex].textContent.trim();
    const number = (row) => parseFloat(text(row).replaceAll(",", ""));
    const rowsOf = (body) => [...body.rows].filter((row) => row.cells[0].tagName === "TD");
    const numeric = heading.cellIndex > 0 && [...table.tBodies].flatMap(rowsOf).some((row) => !isNaN(number(row)));
    const before = heading.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    const sign = descending ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const byNumber = (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b)) || 0;
    const byText = (a, b) => sign * text(a).localeCompare(text(b));
    for (const body of table.tBodies) body.append(...rowsOf(body).sort(numeric ? byNumber : byText));
  });
}

// A dataset hides the other datasets' columns, and the rows that have nothing in its own.
function filter() {
  const [dataset, method] = ["dataset", "method"].map((id) => document.getElementById(id)?.value ?? "");
  const headings = [...document.querySelectorAll("thead th")];
  for (const heading of headings) heading.hidden = Boolean(dataset) && ![dataset, ""].includes(heading.dataset.dataset);
  const own = headings.filter((heading) => heading.dataset.dataset === dataset);
  for (const body of document.querySelectorAll("tbody")) {
    const rows = [...body.querySelectorAll("tr[data-method]")];
    for (const row of rows) {
      for (const cell of row.cells) cell.hidden = headings[cell.cellIndex].hidden;
      const isEmpty = dataset && own.every((heading) => row.cells[heading.cellIndex].textContent === "-");
      row.hidden = isEmpty || (method && row.dataset.method !== method);
    }
    body.hidden = rows.every((row) => row.hidden);
  }
}
for (const select of document.querySelectorAll("select")) select.addEventListener("change", filter);
filter(); // a reload keeps the choices
