// Text from a caller or the model is only ever put into the page with textContent.

const REFRESH_MS = 400;
const byId = (id) => document.getElementById(id);

let history = [];
let inFlight = null; // the id and the AbortController of the request that is running

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function say(id, text) {
  Object.assign(byId(id), { textContent: text, hidden: !text });
}

function authorisation(key) {
  return key ? { Authorization: `Bearer ${key}` } : {};
}

function errorOf(record) {
  return record.error?.message ?? record.error;
}

async function call(path, options) {
  const response = await fetch(path, options);
  if (response.ok) return response;
  if (response.status === 401 && !byId("keys").dataset.opened) {
    byId("keys").open = true;
    byId("keys").dataset.opened = "once";
  }
  throw new Error(`${response.status}: ${errorOf(await response.json())}`);
}

function buildRequest() {
  let options;
  try {
    options = JSON.parse(byId("options").value.trim() || "{}");
  } catch (error) {
    throw new Error(`The extra options are not JSON: ${error.message}`);
  }
  if (options?.constructor !== Object) throw new Error("The extra options must be a JSON object.");
  const text = byId("text").value;
  const isChat = byId("kind").value === "chat";
  const prompt = isChat ? { messages: [...history, { role: "user", content: text }] } : { prompt: text };
  const adapter = byId("adapter").value ? { model: byId("adapter").value } : {};
  const body = { ...prompt, ...adapter, ...options, stream: true };
  return { path: isChat ? "v1/chat/completions" : "v1/completions", body };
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

// Show the reply as it comes, and return its content and why it ended.
async function showReply(response, shown) {
  const reply = { content: "", finish: "" };
  for await (const record of recordsOf(response)) {
    if (record.error) throw new Error(errorOf(record));
    if (!record.choices) shown.append(JSON.stringify(record)); // a model.py has changed it
    const choice = record.choices?.find((choice) => choice.index === 0);
    if (!choice) continue;
    const delta = choice.delta ?? choice.message ?? { content: choice.text };
    const calls = (delta.tool_calls ?? []).map((c) => (c.function.name ?? "") + c.function.arguments);
    shown.append(delta.reasoning ?? delta.reasoning_content ?? "", delta.content ?? "", ...calls);
    reply.content += delta.content ?? "";
    reply.finish = choice.finish_reason ?? reply.finish;
  }
  return reply;
}

async function send() {
  const { path, body } = buildRequest();
  const began = performance.now();
  const shown = element("p", "", "assistant");
  byId("turns").append(element("p", byId("text").value, "user"), shown);
  const headers = { ...authorisation(byId("api-key").value), "X-Request-Id": inFlight.id };
  headers["Content-Type"] = "application/json";
  const { signal } = inFlight.controller;
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const first = Math.round(performance.now() - began);
  const { content, finish } = await showReply(response, shown);
  if (body.messages) history = [...body.messages, { role: "assistant", content }];
  const total = Math.round(performance.now() - began);
  say("facts", `${inFlight.id}: first token in ${first} ms, finished as ${finish} in ${total} ms`);
}

function setInFlight(request) {
  inFlight = request;
  byId("send").disabled = byId("clear").disabled = Boolean(request);
  byId("stop").disabled = !request;
}

byId("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  for (const id of ["error", "facts", "curl"]) say(id, "");
  const id = `page-${Math.random().toString(36).slice(2, 10)}`;
  setInFlight({ id, controller: new AbortController() });
  try {
    await send();
  } catch (error) {
    if (error.name === "AbortError") say("facts", `${id}: stopped`);
    else say("error", error.message);
  } finally {
    setInFlight(null);
  }
});

byId("stop").addEventListener("click", () => inFlight?.controller.abort());

byId("clear").addEventListener("click", () => {
  history = [];
  byId("turns").replaceChildren();
  for (const id of ["error", "facts", "curl"]) say(id, "");
});

byId("copy").addEventListener("click", () => {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  try {
    const { path, body } = buildRequest();
    const key = byId("api-key").value ? ' -H "Authorization: Bearer $API_KEY"' : "";
    const url = quoted(new URL(path, location.href).href);
    const command = `curl ${url}${key} -H 'Content-Type: application/json' -d ${quoted(JSON.stringify(body))}`;
    say("curl", command);
    navigator.clipboard?.writeText(command).catch(() => {}); // it is also shown, to copy by hand
  } catch (error) {
    say("error", error.message);
  }
});

function fillTable(name, batch, cellsOf) {
  const rows = batch[name].map((item) => {
    const row = element("tr", "", item.id && item.id === inFlight?.id ? "own" : "");
    row.append(...cellsOf(item).map((cell) => element("td", cell)));
    return row;
  });
  byId(name).replaceChildren(...rows);
  byId(`${name}-count`).textContent = batch.counts[name];
}

async function refreshBatch() {
  try {
    if (!document.hidden) {
      const headers = authorisation(byId("admin-key").value || byId("api-key").value);
      const batch = await (await call("batch", { headers })).json();
      const output = (item) => `${item.output_tokens} / ${item.max_tokens}`;
      fillTable("running", batch, (item) => [item.slot, item.id, item.tenant, item.prompt_tokens, output(item)]);
      fillTable("waiting", batch, (item) => [item.id, item.tenant, item.sequences]);
      fillTable("adapters", batch, (item) => [item.name, item.state, item.running]);
      byId("running-count").append(` in the engine, which runs ${batch.batch_size} at once`);
      say("batch-error", "");
    }
  } catch (error) {
    say("batch-error", error.message);
  }
  setTimeout(refreshBatch, REFRESH_MS);
}

async function refreshAdapters() {
  try {
    const response = await call("v1/models", { headers: authorisation(byId("api-key").value) });
    const select = byId("adapter");
    const listed = new Set([...select.options].map((option) => option.value));
    for (const model of (await response.json()).data) {
      if (model.parent && !listed.has(model.id)) select.add(new Option(model.id, model.id));
    }
    say("error", "");
  } catch (error) {
    say("error", error.message);
  }
}

byId("api-key").addEventListener("change", refreshAdapters);
byId("adapter").addEventListener("focus", refreshAdapters);
refreshAdapters();
refreshBatch();
