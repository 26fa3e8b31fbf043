// The tables of slots, waiting requests, adapters and aliases, kept fresh from GET /batch.

import { Refusal, byId, call, keyOf, say, write } from "./common.js";

const REFRESH_MS = 400;
const PATIENCE_MS = 3000;
const PERCENT = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 4 });

function sharesOf(alias) {
  const total = alias.shares.reduce((sum, { share }) => sum + share, 0);
  const lines = alias.shares.map(({ adapter, share }) => `${PERCENT.format(share / total)} ${adapter || "(base)"}`);
  return lines.join("\n") || "None";
}

const CELLS = {
  running: (item) => [
    item.slot,
    item.id,
    item.tenant,
    item.adapter ?? "(base)",
    item.adapter_version,
    item.prompt_tokens,
    `${item.output_tokens} / ${item.max_tokens}`,
  ],
  waiting: (item) => [item.id, item.tenant, item.sequences || "Not counted yet"],
  adapters: (item) => [item.name, item.version, item.state, item.running, item.problem],
  aliases: (item) => [item.name, sharesOf(item), item.problem],
};

function addRow(body) {
  const row = body.insertRow();
  for (const heading of body.parentElement.tHead.rows[0].cells) row.insertCell().dataset.label = heading.textContent;
  return row;
}

function fillTable(name, batch, ownId) {
  const [body, items] = [byId(name), batch[name]];
  while (body.rows.length > items.length) body.deleteRow(-1);
  for (const [index, item] of items.entries()) {
    const row = body.rows[index] ?? addRow(body);
    row.classList.toggle("own", Boolean(ownId) && item.id === ownId);
    for (const [column, value] of CELLS[name](item).entries()) {
      write(row.cells[column], String(value ?? ""));
    }
  }
  body.parentElement.classList.toggle("sound", !items.some((item) => item.problem));
  const count = batch.counts[name];
  let text = name === "running" ? `${count} of ${batch.batch_size}` : String(count);
  if (count > items.length) text += `; the first ${items.length} are shown`;
  write(byId(`${name}-count`), text);
}

let isPressed = false;
byId("tables").addEventListener("pointerdown", (event) => (isPressed = event.button === 0));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (isPressed = false));

function hasSelection() {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(byId("tables"), true);
}

let shownAt = null;

function show(batch, ownId) {
  say("batch-error", batch.problem ? `Nothing runs now: ${batch.problem}.` : "");
  byId("tables").classList.remove("stale");
  // A request's row goes when it ends, which would take its id from under the cursor.
  const isSelected = hasSelection();
  say("paused", isSelected ? "Paused while text is selected" : "");
  if (isSelected || isPressed) return;
  for (const name of Object.keys(CELLS)) fillTable(name, batch, ownId);
  shownAt = new Date();
}

function showFailure(error) {
  const why = error instanceof Refusal ? error.message : "The server does not answer.";
  say("batch-error", shownAt ? `${why} These tables are from ${shownAt.toLocaleTimeString()}.` : why);
  byId("tables").classList.add("stale");
}

// `ownId` gives the id of the page's own request, and `onBatch` is told of each view.
export async function keepTablesFresh(ownId, onBatch) {
  for (;;) {
    try {
      if (!document.hidden) {
        const signal = AbortSignal.timeout(PATIENCE_MS);
        const batch = await (await call("batch", keyOf("admin") ? "admin" : "API", { signal })).json();
        show(batch, ownId());
        onBatch(batch);
      }
    } catch (error) {
      showFailure(error);
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}
