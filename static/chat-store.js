// The Chat page's conversations, in IndexedDB: a few images would fill localStorage.
// A chat is {id, title, model, at, turns: [{text, urls, content, reasoning, problem, request, stopped}]}.
const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

let opened = null;

// The titles are apart from the turns, so that listing them reads no image.
async function stores(mode) {
  opened ??= outcome(
    Object.assign(indexedDB.open("chats", 1), {
      onupgradeneeded: ({ target }) => ["titles", "turns"].forEach((name) => target.result.createObjectStore(name)),
    }),
  );
  const transaction = (await opened).transaction(["titles", "turns"], mode);
  return { transaction, titles: transaction.objectStore("titles"), turns: transaction.objectStore("turns") };
}

export async function list() {
  const { titles } = await stores("readonly");
  return (await outcome(titles.getAll())).sort((one, other) => other.at - one.at);
}

export async function load(id) {
  const { titles, turns } = await stores("readonly");
  const [about, said] = await Promise.all([titles.get(id), turns.get(id)].map(outcome));
  return about && { ...about, turns: said };
}

export async function save({ turns: said, ...about }) {
  const { transaction, titles, turns } = await stores("readwrite");
  titles.put(about, about.id);
  turns.put(said, about.id);
  await outcome(transaction);
}

export async function remove(id) {
  const { transaction, titles, turns } = await stores("readwrite");
  titles.delete(id);
  turns.delete(id);
  await outcome(transaction);
}
