// The review queue. Once someone starts on a group, it stays as they saw it.

import { call, json, loadWhenSeen, loader } from "./api.js";
import { change } from "./classes.js";
import { $, clone, create, sync, tone, write } from "./dom.js";
import { pressed, submitted, toast } from "./messages.js";
import { announce } from "./report.js";
import { model, modelNumber, on, place, state } from "./state.js";

const HOLD_AGAIN_MS = 60000;
const list = $("groups");
let version = null, groups = [];

const thumbnails = (row) => [...row.querySelector(".strip").children];
const framesOf = (row, chosen) => thumbnails(row).filter((one) => chosen === undefined || one.ariaPressed === `${chosen}`).map(({ key }) => key);
const isInUse = (row) => !row.finished && (row.matches(":focus-within") || !!row.querySelector("input").value || framesOf(row, false).length > 0);

function thumbnail(frame) {
  const button = create("button", { type: "button", ariaPressed: "true", ariaLabel: "Teach this frame too" });
  button.onclick = () => (button.ariaPressed = button.ariaPressed === "false");
  loadWhenSeen(button.appendChild(create("img", { alt: "" })), `review/${frame}.jpg`);
  return button;
}

async function finish(row) {
  row.finished = true;
  $("review-title").focus({ preventScroll: true });
  await load().finally(() => row.remove());
  show();
}

function groupRow() {
  const row = clone("group"), at = place();
  let heldAt = -Infinity;
  row.oninput = row.onclick = () => {
    if (performance.now() - heldAt < HOLD_AGAIN_MS) return;
    heldAt = performance.now();
    call("review/hold", { at, body: { frames: framesOf(row) } }).catch(() => {});
  };
  row.addEventListener("focusout", () => setTimeout(show));
  row.querySelector(".dismiss").onclick = pressed(async () => {
    await call("review/dismiss", { at, body: { frames: framesOf(row) } });
    toast("Dismissed. Frames like these will not come back.");
    await finish(row);
  });
  row.querySelector("form").onsubmit = submitted(async (name) => {
    const frames = framesOf(row, true);
    if (!frames.length) throw new Error("Choose at least one frame.");
    try {
      announce(await change("review/teach", { name, frames, left_out: framesOf(row, false) }, at), at);
    } catch (error) {
      if (error.status === 409) await finish(row); // someone else has named it
      throw error;
    }
    await finish(row);
  });
  return row;
}

function showGroup(row, group) {
  if (isInUse(row)) return;
  const { frames, kind, nearest } = (row.group = group);
  sync(row.querySelector(".strip"), frames, (frame) => frame, thumbnail);
  write(row.querySelector(".tag"), kind);
  tone(row.querySelector(".tag"), kind === "unknown" ? "doubt" : null);
  write(row.querySelector(".nearest"), nearest === null ? "" : `nearest: ${nearest}`);
}

function show() {
  const held = [...list.children].filter((row) => isInUse(row) && !groups.some(({ id }) => id === row.key));
  sync(list, [...groups, ...held.map(({ group }) => group)], ({ id }) => id, groupRow, showGroup, false);
  write($("review-count"), `${groups.length || ""}`);
  const help = "Name a group to teach it. Tap a frame to leave it out.";
  const fate = model().review_kept ? "" : " This device cannot keep them over a restart.";
  write($("review-help"), list.children.length ? help + fate : "Nothing to review. What the camera is unsure of gathers here.");
}

const load = loader(() => json("review"), (newest) => {
  groups = newest;
  show();
});

on("overview", () => {
  const { review, review_kept: kept, review_groups: count, revision } = model();
  write($("review-badge"), `${count}`);
  $("review-badge").hidden = !count;
  if (state.screen === "teach" && state.online && version !== (version = `${modelNumber()} ${revision} ${review} ${kept}`)) load().catch(() => (version = null));
});
