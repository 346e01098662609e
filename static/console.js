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

function refresh() {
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
  const label = button.textContent;
  button.textContent = button.dataset.copied;
  setTimeout(() => (button.textContent = label), 1500);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-copy]")) copy(target);
  if (target.matches("[data-dismiss]")) target.parentElement.remove();
});

document.addEventListener("htmx:before:request", ({ target }) => {
  if (target.id === "live") return;
  for (const message of document.querySelectorAll("#notice, [data-error]")) message.replaceChildren();
  for (const control of document.querySelectorAll("[aria-invalid]")) control.removeAttribute("aria-invalid");
});

document.addEventListener("htmx:after:swap", () => {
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
