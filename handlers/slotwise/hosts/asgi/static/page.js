// The form and the conversation. A chat's next request holds exactly the turns that are on screen.

import { Refusal, byId, call, element, errorOf, keyOf, say } from "./common.js";
import { keepTablesFresh } from "./tables.js";

const PATHS = { chat: "v1/chat/completions", prompt: "v1/completions" };
const FIELDS = ["kind", "adapter", "text", "options"];
const SLACK_PIXELS = 24;

const turnsOfKind = { chat: [], prompt: [] };
const turns = () => turnsOfKind[byId("kind").value];
let inFlight = null; // the turn that is being answered

function readForm() {
  return Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
}

function parseOptions(text) {
  let options;
  try {
    options = JSON.parse(text);
  } catch (error) {
    throw new Refusal(`The extra options are not JSON: ${error.message}`);
  }
  if (options === null || typeof options !== "object" || Array.isArray(options)) {
    throw new Refusal("The extra options must be a JSON object.");
  }
  for (const name of ["messages", "prompt"]) {
    if (name in options) throw new Refusal(`The extra options cannot have "${name}", which comes from Text.`);
  }
  return options;
}

function buildRequest(form) {
  const fields = { model: form.adapter || undefined, stream: true };
  if (form.kind === "chat") {
    fields.messages = turns().flatMap((turn) => [
      { role: "user", content: turn.form.text },
      { role: "assistant", content: turn.content },
    ]);
    fields.messages.push({ role: "user", content: form.text });
  } else {
    fields.prompt = form.text;
  }
  const typed = form.options.trim() || "{}";
  for (const name of Object.keys(parseOptions(typed))) delete fields[name];
  // The options go as they were typed, since JavaScript's numbers would round a large seed.
  const members = [JSON.stringify(fields), typed].map((object) => object.slice(1, -1).trim());
  return { path: PATHS[form.kind], body: `{${members.filter(Boolean).join(",")}}` };
}

function newTurn(form) {
  const id = `page-${Math.random().toString(36).slice(2, 10)}`;
  const turn = { id, form, request: buildRequest(form), controller: new AbortController(), content: "" };
  turn.aside = element("p", "", "aside"); // reasoning and tool calls, which are not sent again
  turn.reply = element("p", "", "assistant");
  turn.facts = element("p", id, "facts quiet");
  turn.node = element("div");
  turn.node.append(element("p", form.text, "user"), turn.aside, turn.reply, turn.facts);
  return turn;
}

function clearNotes() {
  for (const id of ["error", "note", "curl"]) say(id, "");
}

function showTurns() {
  byId("turns").replaceChildren(...turns().map((turn) => turn.node));
  turns().at(-1)?.facts.scrollIntoView({ block: "nearest" });
}

// Keep the end of a turn in view while it changes, unless the reader has scrolled away from it.
function following(turn, change) {
  const { bottom } = turn.facts.getBoundingClientRect();
  const edge = Math.min(byId("turns").getBoundingClientRect().bottom, innerHeight);
  change();
  if (bottom > 0 && bottom <= edge + SLACK_PIXELS) turn.facts.scrollIntoView({ block: "nearest" });
}

function addFact(turn, text) {
  following(turn, () => turn.facts.append(` · ${text}`));
}

async function* recordsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); ; part = await reader.read()) {
    const lines = (rest + (part.done ? "\n" : part.value)).split("\n");
    rest = lines.pop();
    for (const line of lines.map((line) => line.replace(/^data: /, ""))) {
      if (line && line !== "[DONE]") yield JSON.parse(line);
    }
    if (part.done) return;
  }
}

function addRecord(turn, record) {
  if (record.error) throw new Refusal(errorOf(record));
  if (!record.choices) return turn.aside.append(JSON.stringify(record)); // a model.py has changed it
  for (const choice of record.choices) {
    if (choice.index) {
      turn.hasOthers = true;
      continue;
    }
    const delta = choice.delta ?? choice.message ?? { content: choice.text };
    const calls = (delta.tool_calls ?? []).map((c) => (c.function.name ?? "") + (c.function.arguments ?? ""));
    const aside = (delta.reasoning ?? delta.reasoning_content ?? "") + calls.join("");
    if (aside) turn.aside.append(aside);
    if (delta.content) turn.reply.append(delta.content);
    turn.content += delta.content ?? "";
    turn.finish = choice.finish_reason ?? turn.finish;
  }
}

function whoAnswered(response) {
  const header = response.headers.get("X-Amzn-SageMaker-Custom-Attributes") ?? "";
  const attributes = new URLSearchParams(header.replaceAll("+", "%2B").replaceAll(";", "&"));
  if (!attributes.has("adapter")) return "the base model";
  return `${attributes.get("adapter")}, version ${attributes.get("adapter_version")}`;
}

async function send(turn) {
  const began = performance.now();
  const elapsed = () => `${Math.round(performance.now() - began)} ms`;
  const { path, body } = turn.request;
  const headers = { "Content-Type": "application/json", "X-Request-Id": turn.id };
  const response = await call(path, "API", { method: "POST", headers, body, signal: turn.controller.signal });
  addFact(turn, `answered by ${whoAnswered(response)}`);
  addFact(turn, `first byte in ${elapsed()}`);
  for await (const record of recordsOf(response)) following(turn, () => addRecord(turn, record));
  if (turn.hasOthers) addFact(turn, "only the first answer is shown");
  addFact(turn, turn.finish ? `finished as ${turn.finish} in ${elapsed()}` : `ended in ${elapsed()}`);
}

function showError(error) {
  const isLost = error instanceof TypeError; // which is how fetch reports any fault of the network
  say("error", isLost ? `The connection to the server failed: ${error.message}` : error.message);
  byId("error").scrollIntoView({ block: "nearest" });
}

// A turn that has part of a reply stays in the conversation. One that has none leaves it.
function endEarly(turn, error) {
  const isStopped = turn.controller.signal.aborted;
  if (turn.content || turn.aside.textContent) {
    addFact(turn, isStopped ? "stopped" : "failed");
  } else {
    turns().pop();
    turn.node.remove();
    if (isStopped) say("note", `${turn.id} was stopped before its first token.`);
  }
  if (!isStopped) showError(error);
}

function setInFlight(turn) {
  inFlight = turn;
  for (const id of ["send", "clear", "kind"]) byId(id).disabled = Boolean(turn);
  byId("stop").disabled = !turn;
}

byId("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  clearNotes();
  try {
    setInFlight(newTurn(readForm()));
  } catch (error) {
    return showError(error);
  }
  turns().push(inFlight);
  showTurns();
  await send(inFlight).catch((error) => endEarly(inFlight, error));
  setInFlight(null);
});

byId("stop").addEventListener("click", () => inFlight?.controller.abort());

byId("clear").addEventListener("click", () => {
  turns().length = 0;
  clearNotes();
  showTurns();
});

byId("kind").addEventListener("change", () => {
  clearNotes();
  showTurns();
});

function asCurl({ path, body }, id) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = [`curl -N ${quoted(new URL(path, location.href).href)}`, "-H 'Content-Type: application/json'"];
  if (keyOf("API")) words.push('-H "Authorization: Bearer $API_KEY"');
  if (id) words.push(`-H 'X-Request-Id: ${id}'`); // an alias chooses its target by the id
  return [...words, `-d ${quoted(body)}`].join(" \\\n  ");
}

byId("copy").addEventListener("click", () => {
  clearNotes();
  const [form, last] = [readForm(), turns().at(-1)];
  const isSent = last && (!form.text || FIELDS.every((id) => form[id] === last.form[id]));
  try {
    const command = isSent ? asCurl(last.request, last.id) : asCurl(buildRequest(form));
    say("note", isSent ? "The request that gave the last reply:" : "The request that Send would make now:");
    say("curl", command);
    byId("curl").scrollIntoView({ block: "nearest" });
    navigator.clipboard?.writeText(command).catch(() => {}); // it is also shown, to copy by hand
  } catch (error) {
    showError(error);
  }
});

let aliases = new Set();

function showChoices(names) {
  const select = byId("adapter");
  const chosen = select.value;
  const labels = new Map([["", "The base model"]]);
  for (const name of names.sort()) labels.set(name, aliases.has(name) ? `${name} (alias)` : name);
  // The choice stays even if it has gone, so that no request moves to the base model unasked.
  if (!labels.has(chosen)) labels.set(chosen, `${chosen} (gone)`);
  const shown = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(shown) === JSON.stringify([...labels])) return;
  select.replaceChildren(...[...labels].map(([name, label]) => new Option(label, name)));
  select.value = chosen;
}

let lookUps = 0;

async function refreshChoices() {
  const number = ++lookUps;
  try {
    const { data } = await (await call("v1/models", "API")).json();
    if (number !== lookUps) return;
    showChoices(data.filter((model) => model.parent).map((model) => model.id));
    say("choices-error", "");
  } catch (error) {
    // That the server does not answer is said above the tables.
    if (number === lookUps) say("choices-error", error instanceof Refusal ? error.message : "");
  }
}

let knownNames = "";

function noteNames(batch) {
  aliases = new Set(batch.aliases.map((alias) => alias.name));
  const adapters = batch.adapters.filter((row) => !["failed", "deleted"].includes(row.state));
  const usable = batch.aliases.filter((alias) => alias.shares.length);
  const names = JSON.stringify([adapters, usable].map((rows) => rows.map((row) => row.name).sort()));
  if (names !== knownNames) refreshChoices();
  knownNames = names;
}

byId("api-key").addEventListener("change", refreshChoices);
byId("adapter").addEventListener("focus", refreshChoices);
refreshChoices();
keepTablesFresh(() => inFlight?.id, noteNames);
