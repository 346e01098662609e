// The Chat page: a small client of /v1/chat/completions.
const byId = (id) => document.getElementById(id);
// Raw HTML stays text, and a reply cannot make the browser fetch an image.
const markdown = markdownit({ html: false, breaks: true }).disable("image");
let messages = [];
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

function showReply(turn, { content, reasoning }) {
  const atEnd = innerHeight + scrollY > document.body.scrollHeight - 80;
  turn.querySelector("details").hidden = !reasoning;
  turn.querySelector("details pre").textContent = reasoning;
  turn.querySelector(".markdown").innerHTML = markdown.render(content);
  if (atEnd) scrollTo(0, document.body.scrollHeight);
}

async function showTimings(turn, id, stopped) {
  const link = Object.assign(turn.querySelector(".timings"), { href: `/requests/${id}` });
  const response = stopped ? null : await fetch(`/api/requests/${id}`);
  link.textContent = stopped ? link.dataset.stopped : `#${id}`;
  link.hidden = false;
  if (!response?.ok) return;
  const logged = await response.json();
  const figures = {
    first: logged.ttft_seconds && `${logged.ttft_seconds.toFixed(2)} s`,
    rate: logged.completion_tokens > 1 ? ((logged.completion_tokens - 1) / logged.stages.decode).toFixed(1) : null,
    prompt: logged.prompt_tokens,
    cached: logged.cached_tokens,
    out: logged.completion_tokens,
  };
  link.textContent = link.dataset.format.replace(/\{(\w+)\}/g, (_, name) => figures[name] ?? "–");
}

// Returns whether the question got an answer, or part of one.
async function answer(question, signal) {
  const turn = addTurn("answered");
  const history = messages;
  const texts = { content: "", reasoning: "" };
  let id = null;
  let frame = null;
  turn.scrollIntoView({ block: "center" });
  try {
    const body = JSON.stringify({ model: byId("model").value, messages: [...history, question], stream: true });
    const response = await fetch("/v1/chat/completions", { method: "POST", body, signal });
    id = response.headers.get("x-request-id");
    if (!response.ok) throw new Error((await response.json()).error.message);
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      texts.content += event.choices[0]?.delta.content ?? "";
      texts.reasoning += event.choices[0]?.delta.reasoning_content ?? "";
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => showReply(turn, texts));
    }
    if (!texts.content.trim()) throw new Error(turn.querySelector(".problem").dataset.empty);
  } catch (error) {
    Object.assign(turn.querySelector(".problem"), { textContent: error.message, hidden: signal.aborted });
  }
  showReply(turn, texts);
  if (texts.content) history.push(question, { role: "assistant", content: texts.content });
  if (id) showTimings(turn, id, signal.aborted);
  return Boolean(texts.content);
}

function showBusy() {
  byId("stop").hidden = !reply;
  byId("send").hidden = Boolean(reply);
}

async function send(event) {
  event.preventDefault();
  const text = byId("text").value;
  if (reply || !(text.trim() || byId("images").files.length)) return;
  const urls = await Promise.all([...byId("images").files].map(asDataUrl));
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  showQuestion(text, urls);
  byId("composer").reset();
  reply = new AbortController();
  showBusy();
  const answered = await answer({ role: "user", content: urls.length ? parts : text }, reply.signal);
  reply = null;
  showBusy();
  if (!answered) byId("text").value ||= text;
  byId("text").focus();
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
byId("new").addEventListener("click", () => {
  reply?.abort();
  messages = [];
  byId("turns").replaceChildren();
  byId("hint").hidden = false;
});
offerImages();
