// History: every change, and going back. Each button first says what it will do.

import { json, loader } from "./api.js";
import { offerRedo, offerUndo, revert } from "./classes.js";
import { $, clone, joined, sync, when, write } from "./dom.js";
import { pressed } from "./messages.js";
import { on, state } from "./state.js";

const NAMED_EFFECTS = 8;
let shown = null;

function listed(effects) {
  const more = effects.length - NAMED_EFFECTS;
  return [...effects.slice(0, NAMED_EFFECTS), ...(more > 0 ? [`and ${more} more`] : [])].join("; ");
}

function showStep(row, step, fallback) {
  const [button, { children: [title, detail] }] = row.children;
  button.disabled = !step;
  write(title, step ? `${button.textContent} “${step.change}”` : fallback);
  write(detail, listed(step?.effects ?? []));
}

function changeRow({ revision, change }) {
  const row = clone("change"), button = row.querySelector("button");
  button.ariaDescription = `To just after: ${change}`;
  button.onclick = pressed(async () => {
    offerUndo(`Went back to just after: ${change}.`, (await revert(shown.revision, revision)).revision);
    await load();
    $("history-title").focus({ preventScroll: true });
  });
  return row;
}

const load = loader(() => json("changes"), (history) => {
  shown = history;
  showStep($("undo-row"), history.undo, "There is nothing to undo.");
  showStep($("redo-row"), history.redo, "");
  $("redo-row").hidden = !history.redo;
  sync($("changes"), history.changes, ({ revision, time }) => `${revision} ${time}`, changeRow, (row, one) => {
    const [{ children: [title, effects, origin] }, button, now] = row.children;
    write(title, one.change);
    write(effects, listed(one.effects));
    write(origin, joined(`Change ${one.revision}`, one.time && when(one.time), one.device && `on ${one.device}`));
    now.hidden = !(button.hidden = one.revision === history.revision);
  });
});

$("undo").onclick = pressed(async () => {
  const { revision, undo } = shown;
  offerRedo(`${undo.change}.`, revision, (await revert(revision)).revision);
  await load();
  if (!shown.undo) $("redo").focus();
});
$("redo").onclick = pressed(async () => {
  const { revision, redo } = shown;
  offerUndo(`Redone: ${redo.change}.`, (await revert(revision, redo.to)).revision);
  await load();
  if (!shown.redo) $("undo").focus();
});
$("undo").disabled = true;

for (const topic of ["classes", "screen"]) on(topic, () => state.screen === "history" && state.online && load().catch(() => {}));
