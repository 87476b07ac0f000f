const form = document.querySelector("#filters");
const rows = [...document.querySelectorAll(".event")].map((row) => [row, row.textContent.toLowerCase()]);
const marks = document.querySelectorAll(".track a");

function filter() {
  const chosen = new FormData(form);
  const groups = chosen.getAll("group");
  const wanted = chosen.get("text").trim().toLowerCase();
  let count = 0;
  for (const [row, text] of rows) {
    row.hidden =
      !groups.includes(row.dataset.group) ||
      !text.includes(wanted) ||
      (chosen.has("trouble") && !row.classList.contains("trouble")) ||
      (chosen.has("host") && row.dataset.source !== "host");
    count += !row.hidden;
  }
  for (const mark of marks) {
    mark.classList.toggle("faded", document.getElementById(mark.hash.slice(1)).hidden);
  }
  document.querySelector("#nothing").hidden = count > 0;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
for (const mark of marks) {
  mark.addEventListener("click", () => (document.getElementById(mark.hash.slice(1)).open = true));
}
form.hidden = false;
filter();
