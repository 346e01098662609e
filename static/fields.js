// Keeps a setting out of the way while it has no effect, and in sight while it needs attention.
// It changes no value. web/pages/form_layout.py decides the same for the saved values.
const wantedAttention = new WeakMap();
let isLinkFollowed = false;

export function textOf(control) {
  return control.type === "checkbox" ? String(control.checked) : control.value;
}

function textIn(form, name) {
  return textOf(form.querySelector(`[name="${name}"]:not([type=hidden])`)).trim();
}

function hasEffect(field, form) {
  const idleWhen = Object.entries(JSON.parse(field.dataset.idleWhen ?? "{}"));
  return !("never" in field.dataset) && !idleWhen.some(([name, texts]) => texts.includes(textIn(form, name)));
}

function linkedField() {
  return document.getElementById(location.hash.slice(1))?.closest("[data-setting]");
}

function hasError(field) {
  return Boolean(field.querySelector("[data-error] .problem:not(:empty)"));
}

function openSection(field) {
  const section = field.closest("details[data-section]");
  if (section) section.open = true;
}

function arrange(field, showsAll) {
  const form = field.closest("form");
  const isIdle = !hasEffect(field, form);
  const isChanged = "touched" in field.dataset || textIn(form, field.dataset.setting) !== field.dataset.default;
  const attention = hasError(field) ? "error" : isChanged && "changed";
  const isInUse = field === linkedField() || field.contains(document.activeElement);
  field.hidden = isIdle && !(attention || isInUse || showsAll);
  // Only when it is news, so that a section which the person has closed stays closed.
  if (attention && attention !== wantedAttention.get(field)) openSection(field);
  wantedAttention.set(field, attention);
  field.querySelector("[data-idle-note]")?.toggleAttribute("hidden", !isIdle);
  form.querySelector(`[data-lists="${field.dataset.setting}"]`)?.toggleAttribute("hidden", field.hidden);
}

export function arrangeFields() {
  const showsAll = document.getElementById("show-idle")?.checked;
  for (const field of document.querySelectorAll("[data-setting]")) arrange(field, showsAll);
  for (const section of document.querySelectorAll("[data-section]")) {
    section.hidden = !section.querySelector("[data-setting]:not([hidden])");
  }
  if (!isLinkFollowed) followLink();
}

function followLink() {
  isLinkFollowed = true;
  const field = linkedField();
  if (!field) return;
  openSection(field);
  field.scrollIntoView({ block: "center" });
}

addEventListener("hashchange", () => {
  isLinkFollowed = false;
  arrangeFields();
});

// A second click on a link changes no address, and its section may have been closed since.
document.addEventListener("click", ({ target }) => {
  if (location.hash && target.closest("a")?.href === location.href) followLink();
});

document.addEventListener("input", arrangeFields);

// A live update knows only the saved values, and would hide a field while it is being typed in.
document.addEventListener("htmx:before:morph:attr", (event) => {
  if (event.detail.attrName === "hidden" && event.target.closest("#settings")) event.preventDefault();
});
