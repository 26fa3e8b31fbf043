// What both halves of the page use: writing text, and calling the server with a key.
// Text from a caller or the model only ever enters the page as a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// Writing the same text again would end a selection, and a screen reader would repeat an alert.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function say(id, text) {
  write(byId(id), text);
  byId(id).hidden = !text;
}

export function errorOf(record) {
  return record?.error?.message ?? record?.error;
}

// `kind` is "API" or "admin".
export function keyOf(kind) {
  return byId(`${kind.toLowerCase()}-key`).value.trim();
}

export class Refusal extends Error {}

let hasShownKeys = false;

function keyRefusal(message, sent) {
  if (!hasShownKeys) byId("keys").open = hasShownKeys = true;
  const needed = message.match(/the (API|admin) key/)?.[1];
  const where = "under Keys, at the top of the page";
  if (!needed) return new Refusal(`401: ${message}. Type a key ${where}.`); // on_caller's own words
  if (needed === "API" && sent === "admin") {
    return new Refusal(`This server has no admin key. Clear that field ${where}.`);
  }
  if (keyOf(needed)) return new Refusal(`The ${needed} key was not accepted. Type it again ${where}.`);
  return new Refusal(`This needs the ${needed} key. Type it ${where}.`);
}

async function messageOf(response) {
  const text = await response.text();
  try {
    return String(errorOf(JSON.parse(text)) ?? text);
  } catch {
    return text.slice(0, 300) || response.statusText; // a proxy's, perhaps
  }
}

// A header holds bytes, and fetch takes each byte as one character.
function asBytes(text) {
  return String.fromCharCode(...new TextEncoder().encode(text));
}

export async function call(path, kind, options = {}) {
  const headers = { ...options.headers };
  if (keyOf(kind)) headers.Authorization = `Bearer ${asBytes(keyOf(kind))}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const message = await messageOf(response);
  if (response.status === 401) throw keyRefusal(message, kind);
  throw new Refusal(`${response.status}: ${message}`);
}
