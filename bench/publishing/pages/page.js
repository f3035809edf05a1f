"use strict";
const form = document.getElementById("filters");

// The number that a cell starts with, with hours as seconds; NaN if it has none.
function number(text) {
  return parseFloat(text.replace(/[§,]/g, "")) * (/\dh$/.test(text) ? 3600 : 1);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const words = heading.classList.contains("text");
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : words;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");

  const text = (row) => row.cells[heading.cellIndex].textContent;
  const missing = (value) => (words ? value === "-" : Number.isNaN(number(value)));
  const order = (a, b) => (words ? a.localeCompare(b, "en", { numeric: true }) : number(a) - number(b));
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [text(first), text(second)];
    return missing(a) || missing(b) ? missing(a) - missing(b) : order(a, b) * (ascending ? 1 : -1);
  });
  body.append(...rows);
}

function filter() {
  const wanted = Object.fromEntries(new FormData(form));
  const names = wanted.methods.toLowerCase().split(",").map((name) => name.trim()).filter(Boolean);
  const fits = (row) =>
    !names.length || names.some((name) => row.querySelector(".name").textContent.toLowerCase().includes(name));
  for (const table of document.querySelectorAll(".table")) {
    const rows = [...table.querySelectorAll("tbody tr")];
    for (const row of rows) row.hidden = !fits(row) && !row.classList.contains("floor");
    const facets = Object.entries(JSON.parse(table.dataset.facets));
    table.hidden = !rows.some(fits) || facets.some(([key, own]) => wanted[key] && !own.includes(wanted[key]));
  }
  // A plot shows its whole board, whatever is picked.
  for (const plots of document.querySelectorAll(".plots")) plots.hidden = Object.values(wanted).some(Boolean);
  document.getElementById("nothing").hidden = !!document.querySelector(".table:not([hidden])");
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("th button")) sortBy(target.parentElement);
});
if (form) {
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
  addEventListener("pageshow", filter);
}
