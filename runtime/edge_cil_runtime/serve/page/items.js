// The last items and rejects, and teaching from one of them.

import { verdictOf } from "./answer.js";
import { blob, json, loadWhenSeen, loader } from "./api.js";
import { change } from "./classes.js";
import { $, clone, fillTile, imageOf, joined, percent, sync, when, write } from "./dom.js";
import { openDialog, pressed, submitted } from "./messages.js";
import { announce } from "./report.js";
import { on, state } from "./state.js";
import { toneOf } from "./viewer.js";

const SHOWN = 24, AIMING_MS = 1500;
const form = $("item").querySelector("form"), heatMap = { at: {}, query: { heat_map: true } };
let version = null, aimedAt = -Infinity, opened = null;

const placeOf = ({ camera, zone }) => joined(state.overview.cameras.length > 1 && camera, zone);

async function open(record) {
  const { label, confidence, defect, top } = record.item;
  imageOf(await blob(`items/${record.event_id}.jpg`, heatMap), $("item").querySelector("img"));
  opened = record;
  write($("item-title"), label ?? "Unknown");
  const likeness = label === null ? top?.length && `nearest: ${top[0].label}` : percent(confidence);
  write($("item-facts"), joined(verdictOf(record.item), likeness, placeOf(record), when(record.timestamp)));
  write($("teach-item"), defect && label !== null ? "It is good" : "Teach");
  $("teach-defect").hidden = !defect || label === null;
  form.querySelector("input").value = label ?? "";
  openDialog($("item"));
}

function tile(record) {
  const row = clone("tile");
  const { label, defect } = record.item;
  fillTile(row, joined(label ?? "Unknown", defect && "defect"), joined(placeOf(record), when(record.timestamp)), label !== null && !defect ? null : toneOf(record.item));
  loadWhenSeen(row.querySelector("img"), `items/${record.event_id}.jpg`, heatMap);
  row.firstElementChild.onclick = pressed(() => open(record));
  return row;
}

const loaders = ["items", "rejects"].map((kind) => {
  $(kind).onpointermove = $(kind).onpointerdown = $(kind).onkeydown = () => (aimedAt = performance.now());
  return loader(() => json(kind, { at: {}, query: { limit: SHOWN } }), (records) => {
    sync($(kind).querySelector("ul"), records, ({ event_id: id }) => id, tile);
    $(kind).hidden = !records.length;
  });
});

// The lists hold still while someone is about to choose from them.
on("overview", () => {
  const isAiming = performance.now() - aimedAt < AIMING_MS || $("item").open;
  if (state.screen !== "watch" || !state.online || isAiming || version === (version = state.overview.items)) return;
  for (const load of loaders) load().catch(() => (version = null));
});

form.onsubmit = submitted(async (name, button) => {
  const { event_id: id, camera, zone } = opened;
  const hasZone = state.overview.cameras.some((one) => one.name === camera && one.zones.some((other) => other.name === zone));
  const at = { camera, zone: hasZone ? zone : null };
  const report = await change("items/teach", { name, items: [id], defective: button === $("teach-defect") }, at);
  $("item").close();
  announce(report, at);
});
