// The badge that says the console does not answer, and the way to the login.
const offline = document.getElementById("offline");
let isFrozen = false;

export function loginAddress() {
  return `/login?next=${encodeURIComponent(location.pathname + location.search + location.hash)}`;
}

export function showOffline() {
  offline.hidden = false;
}

function freeze() {
  isFrozen = true;
  showOffline();
}

document.addEventListener("htmx:sse:error", ({ detail }) => {
  if (detail.status === 401) location.replace(loginAddress());
  else freeze();
});

document.addEventListener("htmx:error", ({ target }) => {
  if (target.id === "live") freeze();
  else showOffline();
});

// A proxy answers for a console that is down.
document.addEventListener("htmx:response:error", ({ target, detail }) => {
  if (detail.ctx.response.status === 401) location.replace(loginAddress());
  else if (target.id === "live") freeze();
});

// Only an update shows that the page is live again. An answer to a click does not.
document.addEventListener("htmx:sse:after:message", () => {
  isFrozen = false;
  offline.hidden = true;
});

document.addEventListener("htmx:after:request", () => {
  offline.hidden = !isFrozen;
});
