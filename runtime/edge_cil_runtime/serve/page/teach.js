// Teach: from the live picture or from photos, as a thing, as nothing, or as good parts.

import { labelOf, verdictOf } from "./answer.js";
import { change, successor } from "./classes.js";
import { $, joined, plural, tone, write } from "./dom.js";
import { acceptPhotos } from "./files.js";
import { busy, pressed, toast } from "./messages.js";
import { onRecordButton, record } from "./recorder.js";
import { announce, showReport } from "./report.js";
import { camera, classNamed, isLive, on, place, state, zone } from "./state.js";
import { Viewer, toneOf } from "./viewer.js";

const MOST_PHOTOS = 200, MOST_BYTES = 200 * 2 ** 20; // in one request
const HELP = {
  thing: "Turn it as you record, so that it is seen from all sides.",
  empty: "Show the place with nothing in it. This is never counted.",
  inspect: "Show only faultless parts, 16 or more. Whatever differs from them is rejected.",
  defective: "Show parts that must be rejected.",
};
const COUNTING = "This zone counts things, so it is best to teach them from the last items, under Watch.";

const viewer = new Viewer();
let pending = []; // lessons that still need a name, or that the device did not take
let taughtName = null;

const kind = () => $("kind").querySelector(":checked").value;
const isInspected = () => !!classNamed($("name").value)?.marks.includes("inspect");

export function chooseKind(value) {
  $("kind").querySelector(`[value=${value}]`).checked = true;
  if (value === "empty" && !$("name").value.trim()) $("name").value = "empty";
  showForm();
}

function showForm() {
  $("defective").hidden = !isInspected();
  if (kind() === "defective" && !isInspected()) return chooseKind("thing");
  write($("kind-help"), kind() === "thing" && zone()?.items === "many" ? COUNTING : HELP[kind()]);
  $("name-needed").hidden ||= !!$("name").value.trim();
  $("pending").hidden = !pending.length;
  write($("teach-pending"), `Teach ${plural(pending.reduce((sum, { photos }) => sum + photos.length, 0), "photo")}`);
}

function askForName() {
  $("name-needed").hidden = false;
  $("name").focus();
  setTimeout(() => $("name").focus()); // a press on a button takes the focus back
}

function inRequests(photos) {
  const requests = [];
  for (const photo of photos) {
    const last = requests.at(-1);
    const fits = last?.length < MOST_PHOTOS && last.reduce((bytes, { size }) => bytes + size, photo.size) <= MOST_BYTES;
    if (fits) last.push(photo);
    else requests.push([photo]);
  }
  return requests;
}

function send({ photos, burst = false, at }, name, shown) {
  const body = new FormData();
  for (const field of Object.entries({ name, burst, skip_unreadable: true })) body.append(...field);
  if (shown !== "thing") body.append(shown, true);
  for (const photo of photos) body.append("images", photo);
  return change("classes", body, at);
}

// Whatever goes wrong, the lessons that were not taught wait for another try.
async function teach(lessons, name = $("name").value.trim(), shown = kind(), note = null) {
  const waiting = [...lessons], reports = [];
  try {
    if (!name) return askForName();
    toast(`Teaching ${name}…`);
    for (; waiting.length; waiting.shift()) reports.push(await send(waiting[0], name, shown));
  } finally {
    pending.push(...waiting);
    showForm();
  }
  const added = reports.reduce((sum, report) => sum + report.added, 0);
  const report = { ...reports.at(-1), added, unreadable: reports.flatMap(({ unreadable }) => unreadable) };
  taughtName = name;
  showReport(report, note);
  announce(report, lessons[0].at, { brief: true, undoable: reports.length === 1 });
}

onRecordButton(() => busy($("record"), async () => {
  const name = $("name").value.trim(), shown = kind(), at = place();
  if (!name) return askForName();
  const { frames, cutShort } = await record(shown === "inspect" || isInspected());
  await teach([{ photos: frames, burst: true, at }], name, shown, cutShort && "The picture stopped, so the recording ended early.");
}));

acceptPhotos($("teach"), $("add"), $("add-files"), (files) => {
  const lessons = inRequests(files).map((photos) => ({ photos, at: place() }));
  if (!$("add").ariaBusy) return busy($("add"), () => teach(lessons));
  pending.push(...lessons);
  showForm();
});

$("teach-pending").onclick = pressed(() => teach(pending.splice(0)));
$("drop-pending").onclick = () => {
  pending = [];
  showForm();
  $("add").focus();
};
$("kind").onchange = () => {
  taughtName = null;
  chooseKind(kind());
};
$("name").oninput = () => {
  if (taughtName !== null) chooseKind("thing"); // the last lesson's kind must not rub off on another class
  taughtName = null;
  showForm();
};
$("name").onkeydown = (event) => {
  if (event.key === "Enter" && !event.isComposing && pending.length) $("teach-pending").click();
};

on("classes", (before) => {
  const named = classNamed($("name").value, before);
  if (named && !classNamed(named.name)) $("name").value = successor(named)?.name ?? "";
  showForm();
});

$("teach-view").prepend(viewer.element);
on("overview", () => {
  if (!camera()) return;
  viewer.showCamera(camera());
  $("record").disabled = !isLive() && !$("record").ariaBusy;
  if (isLive()) return;
  write($("seeing"), "–");
  tone($("seeing"), null);
});
on("place", showForm);
on("screen", showForm);
on("scene", (scene) => {
  const answer = state.screen === "teach" && scene.camera === camera().name && scene.zones.find((one) => one.zone === zone().name);
  if (!answer) return;
  viewer.showScene(scene);
  write($("seeing"), joined(labelOf(answer), verdictOf(answer)));
  tone($("seeing"), toneOf(answer.objects ? { defect: answer.defect } : answer));
});
