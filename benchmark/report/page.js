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

// A score links to its details, which open when they are reached.
for (const link of document.querySelectorAll("td a")) {
  link.addEventListener("click", () => (document.querySelector(link.hash).open = true));
}
