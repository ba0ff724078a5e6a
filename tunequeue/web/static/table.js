// The report's tables of trials. All rows are sorted and filtered, and only the first ones are put on the page.
"use strict";

for (const section of document.querySelectorAll(".trials")) {
  const PAGE = 100;
  const rows = JSON.parse(section.querySelector("script").textContent);
  const [filter, status, body, more] = ["input", "[role=status]", "tbody", ".more"].map((s) => section.querySelector(s));
  const headings = [...section.querySelectorAll("th")];
  const collator = new Intl.Collator("en", { numeric: true });
  const isFraction = (cell) => typeof cell === "number" && !Number.isInteger(cell);
  const text = (cell) => String(isFraction(cell) ? Number(cell.toPrecision(6)) : (cell ?? ""));
  let limit = PAGE;

  // Numbers come before text, and empty cells last, in either direction.
  const kind = (cell) => (cell === null ? 2 : typeof cell === "number" ? 0 : 1);
  const compare = (a, b, sign) => kind(a) - kind(b) || sign * (kind(a) === 0 ? a - b : collator.compare(a, b));

  const show = () => {
    const words = filter.value.toLowerCase().match(/\S+/g) ?? [];
    const has = (row, word) => row.some((cell) => text(cell).toLowerCase().includes(word));
    const matching = rows.filter((row) => words.every((word) => has(row, word)));
    body.replaceChildren();
    for (const row of matching.slice(0, limit)) {
      const line = body.insertRow();
      for (const cell of row) line.insertCell().textContent = text(cell);
    }
    status.textContent = `Showing ${body.rows.length} of ${matching.length}. Press a heading to sort.`;
    more.hidden = matching.length <= limit;
  };

  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      rows.sort((a, b) => compare(a[column], b[column], sign));
      limit = PAGE;
      show();
    }),
  );
  filter.addEventListener("input", () => {
    limit = PAGE;
    show();
  });
  more.addEventListener("click", () => {
    limit += 5 * PAGE;
    show();
  });
  show();
}
