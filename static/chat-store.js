// The Chat page's conversations, in IndexedDB: a few images would fill localStorage.
// A chat is {id, title, model, at, turns: [{at, text, urls, content, reasoning, problem, request, stopped}]}.
const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

const turnsOf = (id) => IDBKeyRange.bound([id, 0], [id, Infinity]);
let opened = null;

// Each turn is a record of its own, so that two tabs on one chat do not overwrite each other.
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
  const [about, said] = await Promise.all([titles.get(id), turns.getAll(turnsOf(id))].map(outcome));
  return about && { ...about, turns: said };
}

export async function save({ id, title, model, at }, said) {
  const { transaction, titles, turns } = await stores("readwrite");
  titles.put({ id, title, model, at }, id);
  turns.put(said, [id, said.at]);
  await outcome(transaction);
}

export async function remove(id) {
  const { transaction, titles, turns } = await stores("readwrite");
  titles.delete(id);
  turns.delete(turnsOf(id));
  await outcome(transaction);
}
