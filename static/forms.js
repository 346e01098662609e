// A form shows what is saved, with the person's edits over it, and sends only those edits.
// An element with `data-saved` has the saved texts of the controls inside it, by name.
import { arrangeFields, textOf } from "./fields.js";

const edits = new Map();
const savedTexts = new WeakMap();
const lastTold = new WeakMap();

function show(control, text) {
  if (textOf(control) === text) return;
  if (control.type === "checkbox") control.checked = text === "true";
  else control.value = text;
}

function follow(control, text, revision) {
  // A save that was undone at once leaves the same text, under a new revision.
  const told = `${revision} ${text}`;
  if (lastTold.get(control) !== told) {
    lastTold.set(control, told);
    noteSaved(control, text);
  }
  show(control, edits.get(control) ?? savedTexts.get(control));
}

function noteSaved(control, text) {
  savedTexts.set(control, text);
  if (edits.get(control) === text) edits.delete(control);
}

export function followSavedValues() {
  for (const holder of document.querySelectorAll("[data-saved]")) {
    const texts = JSON.parse(holder.dataset.saved);
    for (const control of holder.querySelectorAll("input:not([type=hidden]), select")) {
      if (control.name in texts) follow(control, texts[control.name], holder.dataset.revision);
    }
  }
  arrangeFields();
}

// After Back, a browser would put its old values into a page that has been rendered anew.
export function preventRestoring() {
  for (const control of document.querySelectorAll(":is(input, select, textarea):not([autocomplete])")) {
    control.setAttribute("autocomplete", "off");
  }
}

function savedControls(form) {
  return [...(form.elements ?? [])].filter((control) => savedTexts.has(control));
}

// Or it would show the whole page as it was left.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) location.reload();
});

document.addEventListener("input", ({ target }) => {
  if (!savedTexts.has(target)) return;
  if (textOf(target) === savedTexts.get(target)) edits.delete(target);
  else edits.set(target, textOf(target));
  // An open question would save what the form held when it was asked.
  document.getElementById("question")?.remove();
});

document.addEventListener("htmx:config:request", ({ target, detail }) => {
  const { body } = detail.ctx.request;
  for (const control of savedControls(target)) {
    if (edits.has(control)) body.set(control.name, edits.get(control));
    else body.delete(control.name);
  }
});

document.addEventListener("htmx:after:request", ({ detail }) => {
  const { request, response, sourceElement } = detail.ctx;
  if (response.status !== 204) return;
  const path = new URL(request.action, location.href).pathname;
  if (path === "/settings/restore") {
    edits.clear();
    return;
  }
  const form = path === "/settings" ? document.getElementById("settings") : sourceElement;
  for (const control of savedControls(form)) {
    if (request.body.has(control.name)) noteSaved(control, request.body.get(control.name));
  }
  if (form.matches("#new-profile form")) form.closest("details").open = false;
});
