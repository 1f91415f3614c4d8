const table = document.querySelector("#layers");
if (table) {
  const body = table.tBodies[0], headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    const order = (a, b) => "value" in a.dataset
      ? a.dataset.value - b.dataset.value || 0
      : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    headings.forEach(other => other.removeAttribute("aria-sort"));
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    body.append(...[...body.rows].sort((a, b) => sign * order(a.cells[column], b.cells[column])));
  }));
  document.querySelector("input").addEventListener("input", event => {
    for (const row of body.rows) row.hidden = !row.textContent.toLowerCase().includes(event.target.value.toLowerCase());
  });
}
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach(part => part.open = true));
