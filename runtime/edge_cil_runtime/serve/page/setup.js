// Set up: a camera's zones and lines. Each change is saved at once.

import { json } from "./api.js";
import { reconnect } from "./connection.js";
import { $, byIndex, clamp, clone, sync, write } from "./dom.js";
import { Drawing } from "./drawing.js";
import { report, toast } from "./messages.js";
import { camera, on, state } from "./state.js";
import { Viewer, WHOLE } from "./viewer.js";

const DEBOUNCE_MS = 300, DWELL = 2;
const NOT_KEPT = {
  unwritable: "The device cannot save these zones, so they last only until it restarts.",
  given: "The device is started with a fixed region, so changes here last only until it restarts.",
};

const viewer = new Viewer();
let saved = null; // the layout as the device has it, with its camera's name
let zones = [], timer = null, saving = false;

const isEdited = () => JSON.stringify(zones) !== JSON.stringify(saved.zones);
const hasNames = () => zones[0].name !== null;
const jobOf = ({ items, dwell }) => items ?? (dwell === null ? "name" : "state");
const titleOf = ({ name }) => name ?? "The watched region";

// Editing

function edit(index, changes) {
  zones = zones.with(index, { ...zones[index], ...changes });
  show();
}

function freeName() {
  const taken = new Set(zones.map(({ name }) => name?.toLowerCase()));
  for (let number = 1; ; number++) if (!taken.has(`zone ${number}`)) return `Zone ${number}`;
}

// A line keeps its place in its zone.
function move(index, roi) {
  const { line, roi: before } = zones[index], [old, next] = [before ?? WHOLE, roi ?? WHOLE];
  const carried = (value, at) => clamp(next[at % 2] + ((value - old[at % 2]) / old[2 + (at % 2)]) * next[2 + (at % 2)], 0, 1);
  edit(index, { roi, line: line && line.map(carried) });
}

function moveEnd(index, end, point) {
  const [x, y, width, height] = zones[index].roi ?? WHOLE;
  const inside = [clamp(point[0], x, Math.min(1, x + width)), clamp(point[1], y, Math.min(1, y + height))];
  edit(index, { line: zones[index].line.toSpliced(2 * end, 2, ...inside) });
}

function addZone(roi) {
  const isFirst = !hasNames() && !zones[0].roi;
  if (!hasNames()) edit(0, { name: freeName() });
  if (isFirst) move(0, roi);
  else zones = [...zones, { ...zones[0], name: freeName(), roi, line: null }];
  show();
}

function remove(index) {
  const before = zones, { name } = saved;
  if (zones.length > 1) zones = zones.toSpliced(index, 1);
  else {
    move(0, null);
    edit(0, { name: null });
  }
  const after = JSON.stringify(zones);
  show();
  toast(`Removed ${before[index].name ?? "the region"}.`, null, "Undo", () => {
    if (saved.name !== name || JSON.stringify(zones) !== after) throw new Error("Nothing was changed, because the zones have changed since.");
    zones = before;
    show();
    save();
    toast("It is back.", "good");
  });
}

function toggleLine(index) {
  const { line, roi } = zones[index], [x, y, width, height] = roi ?? WHOLE;
  edit(index, { line: line ? null : [x + width / 2, y, x + width / 2, Math.min(1, y + height)] });
}

function chooseJob(index, job) {
  const counts = ["one", "many"].includes(job);
  edit(index, { items: counts ? job : null, dwell: job === "state" ? DWELL : null, line: job === "many" ? zones[index].line : null });
}

// Saving

function save() {
  clearTimeout(timer);
  if (isEdited()) write($("saved"), "Saving…");
  timer = setTimeout(send, DEBOUNCE_MS);
}

async function send() {
  if (saving || drawing.isDragging || !isEdited()) return;
  const sent = zones, { name, version } = saved;
  saving = true;
  try {
    saved = { name, ...(await json("layout", { method: "PUT", at: { camera: name }, body: { zones, expect: version } })) };
    reconnect(); // a status that is already on its way has the old zones
    if (zones === sent) zones = saved.zones;
    if (zones === saved.zones && saved.zones.some((one, index) => jobOf(one) !== jobOf(sent[index]))) {
      toast("This model finds things by their boxes, so the zone counts them.", "doubt");
    }
    write($("saved"), isEdited() ? "Saving…" : saved.not_kept ? "Not saved" : "Saved");
  } catch (error) {
    zones = saved.zones;
    write($("saved"), "Not saved");
    report(error);
  }
  saving = false;
  show();
  send();
}

// Showing

const drawing = new Drawing(viewer.stage, { add: (roi) => (hasNames() ? addZone(roi) : move(0, roi)), move, moveEnd, remove, done: save });
const field = (row, name) => row.querySelector(`[name=${name}]`);

function zoneRow() {
  const row = clone("zone");
  const bind = (name, event, act) => field(row, name).addEventListener(event, ({ target, detail }) => {
    if (detail > 1 || !target.reportValidity()) return;
    act(row.key, target.value);
    save();
  });
  bind("name", "change", (index, name) => edit(index, { name: name.trim() || zones[index].name }));
  bind("job", "change", chooseJob);
  bind("dwell", "change", (index, seconds) => edit(index, { dwell: Number(seconds) }));
  bind("line", "click", toggleLine);
  bind("remove", "click", (index) => {
    remove(index);
    $("add-zone").focus();
  });
  return row;
}

function showZone(row, zone) {
  const values = { name: zone.name ?? "", job: jobOf(zone), dwell: zone.dwell ?? DWELL };
  for (const [name, value] of Object.entries(values)) if (!field(row, name).matches("input:focus")) field(row, name).value = value;
  row.querySelector("h3").hidden = !(field(row, "name").hidden = zone.name === null);
  row.querySelector(".dwell").hidden = values.job !== "state";
  row.querySelector(".crossing").hidden = values.job !== "many";
  write(field(row, "line"), zone.line ? "Remove the line" : "Add a line");
  field(row, "remove").hidden = zone.name === null && !zone.roi;
}

function show() {
  drawing.show(zones.map((zone) => ({ ...zone, box: zone.roi ?? WHOLE, title: titleOf(zone), fixed: (zone.roi ?? WHOLE).every((value, at) => value === WHOLE[at]) })));
  sync($("zones"), zones, byIndex, zoneRow, showZone);
  write($("draw-help"), `Drag on the picture to ${hasNames() ? "add a zone" : "mark the region to watch"}. Drag it to move it, or its dot to resize it.`);
  $("not-kept").hidden = !saved.not_kept;
  write($("not-kept"), NOT_KEPT[saved.not_kept] ?? "");
}

$("add-zone").onclick = ({ detail }) => {
  if (detail > 1) return;
  const offset = 0.05 * (zones.length % 8);
  addZone([0.2 + offset, 0.2 + offset, 0.4, 0.4]);
  drawing.focus(zones.length - 1);
  save();
};

$("setup-view").prepend(viewer.element);
on("scene", (scene) => state.screen === "setup" && viewer.showScene(scene));
on("overview", () => {
  if (!camera()) return;
  const { name, layout } = camera();
  viewer.showCamera(camera(), false);
  if (saving || drawing.isDragging || (saved && isEdited())) return;
  saved = { name, ...layout };
  zones = layout.zones;
  show();
});
