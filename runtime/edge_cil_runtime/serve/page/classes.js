// The chosen model's classes, and changes to them. Every change offers to undo itself, and only itself.

import { json, loader } from "./api.js";
import { $, create, sync } from "./dom.js";
import { toast } from "./messages.js";
import { emit, model, modelNumber, on, place, state } from "./state.js";

let shownModel = null, asked = null;

const load = loader(
  async () => ({ number: modelNumber(), ...(await json("albums")) }),
  ({ number, revision, classes }) => {
    if (number === shownModel && revision === state.revision) return;
    const before = number === shownModel ? state.classes : [];
    shownModel = number;
    Object.assign(state, { revision, classes });
    sync($("names"), classes, ({ name }) => name, ({ name }) => create("option", { value: name }));
    emit("classes", before);
  },
);

export const reload = () => load().catch(() => (asked = null));

on("overview", () => {
  if (state.online && asked !== (asked = `${modelNumber()} ${model().revision}`)) reload();
});

// What became of a class that was in the list before: itself, perhaps under a new name, or nothing.
export const successor = (old) => state.classes.find(({ id }) => id === old.id);

// It reloads after a failure too, because someone else's change is the usual cause.
export async function change(path, body, at = place()) {
  try {
    return await json(path, { body, at });
  } finally {
    await reload();
  }
}

// The device refuses unless `expect` is still its revision, so nobody else's change is ever taken back.
export async function revert(expect, to, at = place()) {
  try {
    return await change("classes/undo", { expect, to }, at);
  } catch (error) {
    if (error.status !== 409) throw error;
    const { changes } = await json("changes", { at });
    throw new Error(`Nothing was changed, because there is a newer change: ${changes[0].change}. History lists them all.`);
  }
}

// `before` is the revision to return to, if the change took more than one.
export function offerUndo(text, revision, at = place(), kind = "good", before = undefined) {
  toast(text, kind, "Undo", async () => offerRedo(text, revision, (await revert(revision, before, at)).revision, at));
}

export function offerRedo(text, revision, undoneAt, at = place()) {
  toast(`Undone: ${text.split("\n")[0]}`, null, "Redo", async () => {
    offerUndo(text, (await revert(undoneAt, revision, at)).revision, at);
  });
}
