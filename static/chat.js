// The Chat page: a small client of /v1/chat/completions.
import * as store from "./chat-store.js";
import { loginAddress } from "./connection.js";

const SAVE_EVERY_MS = 1000;
const DRAFT = "chat-draft";
const byId = (id) => document.getElementById(id);
// Raw HTML stays text, and a reply cannot make the browser fetch an image.
const markdown = markdownit({ html: false, breaks: true }).disable("image");
let chat = null;
let reply = null;

function addTurn(template) {
  byId("hint").hidden = true;
  return byId("turns").appendChild(byId(template).content.firstElementChild.cloneNode(true));
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function showQuestion(text, urls) {
  const turn = addTurn("asked");
  const pictures = turn.querySelector(".pictures");
  turn.querySelector("p").textContent = text;
  for (const src of urls) {
    pictures.append(Object.assign(new Image(), { src, className: "thumb", alt: pictures.dataset.alt }));
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function scrollToEnd() {
  scrollTo(0, document.body.scrollHeight);
}

// Someone who has scrolled up to read is left there.
function stayingAtEnd(change) {
  const wasAtEnd = innerHeight + scrollY > document.body.scrollHeight - 80;
  change();
  if (wasAtEnd) scrollToEnd();
}

function showReply(turn, { content, reasoning }) {
  turn.querySelector("details").hidden = !reasoning;
  turn.querySelector("details pre").textContent = reasoning;
  turn.querySelector(".markdown").innerHTML = markdown.render(content);
}

async function showTimings(turn, id, stopped) {
  const link = Object.assign(turn.querySelector(".timings"), { href: `/requests/${id}` });
  link.textContent = stopped ? link.dataset.stopped : `#${id}`;
  link.hidden = false;
  const response = stopped ? null : await fetch(`/api/requests/${id}`).catch(() => null);
  if (!response?.ok) return;
  const logged = await response.json();
  const figures = {
    first: logged.ttft_seconds && `${logged.ttft_seconds.toFixed(2)} s`,
    rate: logged.completion_tokens > 1 ? ((logged.completion_tokens - 1) / logged.stages.decode).toFixed(1) : null,
    prompt: logged.prompt_tokens,
    cached: logged.cached_tokens,
    out: logged.completion_tokens,
  };
  const text = link.dataset.format.replace(/\{(\w+)\}/g, (_, name) => figures[name] ?? "–");
  stayingAtEnd(() => (link.textContent = text));
}

function showProblem(turn, problem) {
  Object.assign(turn.querySelector(".problem"), { textContent: problem, hidden: !problem });
}

function showUnkept(error) {
  byId("unkept").hidden = false;
  byId("unkept").querySelector("span").textContent = error?.message ?? "";
}

function asMessages({ text, urls, content }) {
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question = { role: "user", content: urls.length ? parts : text };
  return content ? [question, { role: "assistant", content }] : [question];
}

// `said` is saved as it grows, so that a refresh keeps the reply so far.
async function answer(own, said, signal) {
  const turn = addTurn("answered");
  const messages = own.turns.filter((one) => one.content || one === said).flatMap(asMessages);
  const saving = setInterval(() => keep(own, said), SAVE_EVERY_MS);
  const words = turn.querySelector(".problem").dataset;
  let frame = null;
  turn.scrollIntoView({ block: "center" });
  try {
    const body = JSON.stringify({ model: own.model, messages, stream: true });
    const response = await fetch("/v1/chat/completions", { method: "POST", body, signal });
    said.request = response.headers.get("x-request-id");
    byId("logged-out").hidden = response.status !== 401;
    if (response.status === 401) throw new Error(words.loggedOut);
    if (!response.ok) throw new Error((await response.json()).error.message);
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      said.content += event.choices[0]?.delta.content ?? "";
      said.reasoning += event.choices[0]?.delta.reasoning_content ?? "";
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => stayingAtEnd(() => showReply(turn, said)));
    }
    if (!said.content.trim()) throw new Error(words.empty);
  } catch (error) {
    // A TypeError is how fetch reports a lost connection, and a SyntaxError is a proxy's error page.
    const isOffline = error instanceof TypeError || error instanceof SyntaxError;
    if (!signal.aborted) said.problem = isOffline ? words.offline : error.message;
  }
  clearInterval(saving);
  said.stopped = signal.aborted;
  await keep(own, said);
  stayingAtEnd(() => showAnswer(turn, said));
}

function showAnswer(turn, said) {
  showReply(turn, said);
  showProblem(turn, said.problem);
  if (said.request) showTimings(turn, said.request, said.stopped);
}

function showBusy() {
  byId("stop").hidden = !reply;
  byId("send").hidden = Boolean(reply);
}

async function send(event) {
  event.preventDefault();
  await restored;
  const text = byId("text").value;
  if (reply || !(text.trim() || byId("images").files.length)) return;
  const urls = await Promise.all([...byId("images").files].map(asDataUrl));
  const said = { at: Date.now(), text, urls, content: "", reasoning: "", problem: "", request: null, stopped: true };
  const own = Object.assign(chat, { model: byId("model").value, at: said.at });
  own.title ||= text.trim().slice(0, 60) || new Date().toLocaleString();
  own.turns.push(said);
  showQuestion(text, urls);
  byId("composer").reset();
  reply = new AbortController();
  showBusy();
  keep(own, said).then(showChats);
  await answer(own, said, reply.signal);
  reply = null;
  showBusy();
  if (!said.content && own === chat) byId("text").value ||= text;
  byId("text").focus();
}

async function keep(own, said) {
  if (!own.isDeleted) await store.save(own, said).catch(showUnkept);
}

async function showChats() {
  const chats = (await store.list().catch(showUnkept)) ?? [];
  const options = chats.map(({ id, title }) => new Option(title, id, false, id === chat.id));
  byId("chats").replaceChildren(byId("chats").options[0], ...options);
  byId("chats").hidden = !chats.length;
  byId("delete").hidden = !chat.turns.length;
}

// The address names the chat, so that each tab comes back to its own.
async function open(id) {
  reply?.abort();
  const kept = id && (await store.load(id).catch(showUnkept));
  chat = kept || { id: `${Date.now()}-${Math.random().toString(36).slice(2, 8)}`, title: "", turns: [] };
  history.replaceState(null, "", `#${chat.id}`);
  byId("turns").replaceChildren();
  byId("hint").hidden = false;
  byId("logged-out").querySelector("a").href = loginAddress();
  if ([...byId("model").options].some((option) => option.value === chat.model)) byId("model").value = chat.model;
  offerImages();
  for (const said of chat.turns) {
    showQuestion(said.text, said.urls);
    showAnswer(addTurn("answered"), said);
  }
  const pictures = [...byId("turns").querySelectorAll("img")];
  await Promise.allSettled([showChats(), ...pictures.map((picture) => picture.decode())]);
  scrollToEnd();
}

// A link from a model's page begins a chat with that model. Any other goes back to the last chat.
async function restore() {
  try {
    byId("text").value ||= sessionStorage.getItem(DRAFT) ?? "";
  } catch (error) {
    showUnkept(error);
  }
  const last = location.search ? null : (await store.list().catch(showUnkept))?.[0]?.id;
  await open(location.hash.slice(1) || last);
}

async function deleteChat() {
  if (!confirm(byId("delete").dataset.question)) return;
  chat.isDeleted = true;
  await store.remove(chat.id).catch(showUnkept);
  await open(null);
}

function offerImages() {
  byId("attach").hidden = byId("model").selectedOptions[0].dataset.kind !== "vision";
  byId("images").value = "";
}

byId("composer").addEventListener("submit", send);
byId("text").addEventListener("keydown", (event) => {
  // While an input method is composing, Enter picks a candidate.
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229) send(event);
});
byId("stop").addEventListener("click", () => reply?.abort());
byId("model").addEventListener("change", offerImages);
byId("new").addEventListener("click", () => open(null));
byId("chats").addEventListener("change", ({ target }) => open(target.value));
byId("delete").addEventListener("click", deleteChat);
// What is half typed outlasts a refresh, and a visit to the login.
addEventListener("pagehide", () => sessionStorage.setItem(DRAFT, byId("text").value));
history.scrollRestoration = "manual";
offerImages();
const restored = restore();
