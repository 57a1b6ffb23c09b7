"use strict";
const controls = ["outcome", "filter", "packages"].map((id) => document.getElementById(id));
const [outcome, filter, packages] = controls;
const rows = [...document.querySelectorAll("#copies tbody tr")];
const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());

function update() {
  const words = filter.value.toLowerCase().split(/\s+/);
  let shown = 0;
  let total = 0;
  rows.forEach((row, index) => {
    const chosen = ["", row.dataset.outcome].includes(outcome.value) && (packages.checked || !row.dataset.package);
    row.hidden = !(chosen && words.every((word) => texts[index].includes(word)));
    total += Number(row.dataset.count);
    shown += row.hidden ? 0 : Number(row.dataset.count);
  });
  document.getElementById("shown").textContent = `${shown} of ${total}`;
}

controls.forEach((control) => control.addEventListener("input", update));
update();
