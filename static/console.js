// What htmx leaves to do: charts, copying, and forms inside a block that updates itself.
import { drawCharts, followMemory } from "./charts.js";

const offline = document.getElementById("offline");
const lastSaved = new WeakMap();

// A control follows its saved value when that changes, and otherwise keeps what was typed.
function followSavedValues() {
  for (const control of document.querySelectorAll("[data-saved]")) {
    const saved = control.dataset.saved;
    if (lastSaved.get(control) === saved) continue;
    if (lastSaved.has(control)) {
      if (control.type === "checkbox") control.checked = saved === "true";
      else control.value = saved;
    }
    lastSaved.set(control, saved);
  }
}

// On a phone a table has no head, so each figure carries its column's name.
function labelFigures() {
  for (const table of document.querySelectorAll("table.cards")) {
    const names = [...(table.tHead?.rows[0].cells ?? [])].map((cell) => cell.textContent);
    for (const cell of table.querySelectorAll("td.n")) cell.dataset.label = names[cell.cellIndex];
  }
}

// The forecast is at the top of a long form, so its answer is repeated beside the Save button.
function repeatForecast() {
  const link = document.getElementById("fits-in-bar");
  if (!link) return;
  link.textContent = document.getElementById("fits-up-to")?.textContent ?? "";
  link.hidden = !link.textContent;
}

function refresh() {
  repeatForecast();
  labelFigures();
  followSavedValues();
  drawCharts();
}

async function copy(button) {
  const response = await fetch(button.dataset.copy);
  // The page itself has the text or the error, where the clipboard is out of reach.
  if (!response.ok || !navigator.clipboard) return location.assign(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(await response.text());
  } catch {
    return location.assign(button.dataset.copy);
  }
  sayCopied(button);
}

// Where the clipboard is out of reach, the text is left selected.
async function copyBeside(button) {
  const text = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(text.textContent);
    sayCopied(button);
  } catch {
    getSelection().selectAllChildren(text);
  }
}

function sayCopied(button) {
  const label = button.textContent;
  button.textContent = button.dataset.copied;
  setTimeout(() => (button.textContent = label), 1500);
}

// The second click of a double click, which may land on whatever has taken the first button's place.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  },
  { capture: true },
);

// A field's error is about what it held.
document.addEventListener("input", ({ target }) => {
  target.closest(".field")?.querySelector("[data-error]")?.replaceChildren();
  target.removeAttribute("aria-invalid");
  if (target.id === "hub-id") document.getElementById("offer").replaceChildren();
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-copy]")) copy(target);
  if (target.matches("[data-copy-beside]")) copyBeside(target);
  if (target.matches("[data-dismiss]")) target.parentElement.remove();
});

document.addEventListener("htmx:before:request", ({ target }) => {
  if (["live", "forecast-body", "estimator"].includes(target.id)) return;
  for (const message of document.querySelectorAll("#notice, [data-error]")) message.replaceChildren();
  for (const control of document.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
});

document.addEventListener("htmx:after:swap", () => {
  offline.hidden = true;
  refresh();
  const control = document.querySelector(".field:has([data-error] .problem) [data-saved]:not([aria-invalid])");
  control?.setAttribute("aria-invalid", "true");
  control?.focus();
});

for (const name of ["htmx:sse:error", "htmx:error"]) {
  document.addEventListener(name, ({ detail }) => {
    if (detail.status === 401) location.reload();
    offline.hidden = false;
  });
}
document.addEventListener("htmx:sse:after:connection", () => (offline.hidden = true));

refresh();
const memory = document.querySelector("[data-memory]");
if (memory) followMemory(memory);
