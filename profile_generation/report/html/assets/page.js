// Sortable tables, which a printed page shows unfolded.
(() => {
  let folded = [];
  addEventListener("beforeprint", () => {
    folded = [...document.querySelectorAll("details:not([open])")];
    for (const each of folded) each.open = true;
  });
  addEventListener("afterprint", () => {
    for (const each of folded) each.open = false;
  });

  // On a phone the headline's table is a list, in which each cell needs its heading.
  for (const cell of document.querySelectorAll(".headline td")) {
    cell.dataset.heading = cell.closest("table").tHead.rows[0].cells[cell.cellIndex].textContent.replace("\n", " ");
  }

  // No line breaks at the hyphens of a flag. This is done here, so that the file itself can be searched for a command.
  for (const part of document.querySelectorAll("p, li, #command")) {
    for (const node of [...part.childNodes].filter((each) => each.nodeType === Node.TEXT_NODE)) {
      const flag = (textContent) => Object.assign(document.createElement("span"), { className: "flag", textContent });
      const pieces = node.data.split(/(?<![\w-])(--?[a-z][a-z-]{0,32})/);
      node.replaceWith(...pieces.map((piece, index) => (index % 2 ? flag(piece) : piece)));
    }
  }

  const scales = { KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30 };
  const natural = new Intl.Collator("en", { numeric: true });
  const amount = (text) => {
    const found = text.replaceAll(",", "").replace("−", "-").match(/(-?\d+\.?\d*)\s?([KMG]iB)?/);
    return found ? Number(found[1]) * (scales[found[2]] ?? 1) : NaN;
  };

  for (const header of document.querySelectorAll("th")) {
    header.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of header.parentElement.children) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      const byText = (a, b) => sign * natural.compare(a, b);
      // An absent figure goes last in either direction.
      const byAmount = (a, b) => isNaN(amount(a)) - isNaN(amount(b)) || sign * (amount(a) - amount(b)) || 0;
      const order = header.classList.contains("n") ? byAmount : byText;
      const cell = (row) => row.cells[header.cellIndex].textContent;
      const body = header.closest("table").tBodies[0];
      body.append(...[...body.rows].sort((a, b) => order(cell(a), cell(b))));
    });
  }
})();
