// What htmx leaves to do: charts, copying, and the errors of forms.
import { drawCharts, followMemory } from "./charts.js";
import { loginAddress, showOffline } from "./connection.js";
import { followSavedValues, preventRestoring } from "./forms.js";

// On a phone a table has no head, so each figure, and each cell marked `named`, carries its column's name.
function labelFigures() {
  for (const table of document.querySelectorAll("table.cards")) {
    const names = [...(table.tHead?.rows[0].cells ?? [])].map((cell) => cell.textContent);
    for (const cell of table.querySelectorAll("td.n, td.named")) cell.dataset.label = names[cell.cellIndex];
  }
}

// The forecast is at the top of a long form, so its answer is repeated beside the Save button.
function repeatForecast() {
  const link = document.getElementById("fits-in-bar");
  if (!link) return;
  link.textContent = document.getElementById("fits-up-to")?.textContent ?? "";
  link.hidden = !link.textContent;
}

// So that Back and a refresh return to the question that Compare was showing.
function keepAddress() {
  const address = document.querySelector("[data-address]")?.dataset.address;
  if (address && address !== location.pathname + location.search) history.replaceState(null, "", address);
}

function refresh() {
  preventRestoring();
  repeatForecast();
  labelFigures();
  followSavedValues();
  drawCharts();
}

async function copy(button) {
  const response = await fetch(button.dataset.copy).catch(showOffline);
  if (!response) return;
  if (response.redirected) return location.assign(loginAddress());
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

document.addEventListener("htmx:after:swap", ({ detail }) => {
  if (detail.ctx.target?.id === "setup") keepAddress();
  refresh();
  const control = document.querySelector(".field:has([data-error] .problem) [aria-describedby]:not([aria-invalid])");
  control?.setAttribute("aria-invalid", "true");
  control?.focus();
});

refresh();
const memory = document.querySelector("[data-memory]");
if (memory) followMemory(memory);
