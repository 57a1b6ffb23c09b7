"use strict";
const action = document.getElementById("action");
const filter = document.getElementById("filter");
const rows = [...document.querySelectorAll("#copies tbody tr")];
const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());

function update() {
  const words = filter.value.toLowerCase().split(/\s+/);
  let shown = 0;
  let total = 0;
  rows.forEach((row, index) => {
    const chosen = !action.value || row.dataset.action === action.value;
    row.hidden = !(chosen && words.every((word) => texts[index].includes(word)));
    total += Number(row.dataset.count);
    shown += row.hidden ? 0 : Number(row.dataset.count);
  });
  document.getElementById("shown").textContent = `${shown} of ${total}`;
}

action.addEventListener("input", update);
filter.addEventListener("input", update);
update();
