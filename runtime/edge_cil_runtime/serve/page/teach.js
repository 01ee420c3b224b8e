// Teach: from the live picture or from photos, as a thing, as nothing, or as good parts.

import { labelOf, verdictOf } from "./answer.js";
import { change, successor } from "./classes.js";
import { $, joined, plural, tone, write } from "./dom.js";
import { acceptPhotos } from "./files.js";
import { busy, pressed, toast } from "./messages.js";
import { onRecordButton, record } from "./recorder.js";
import { announce, showReport, showSkipped } from "./report.js";
import { camera, classNamed, isLive, on, place, state, zone } from "./state.js";
import { Viewer, toneOf } from "./viewer.js";

const MOST_PHOTOS = 200, MOST_BYTES = 200 * 2 ** 20; // in one request
const HELP = {
  thing: "Turn it as you record, so that it is seen from all sides.",
  empty: "Show the place with nothing in it. This is never counted.",
  inspect: "Show only faultless parts, 16 or more. Whatever differs from them is rejected.",
  defective: "Show parts that must be rejected.",
};
const UNMARKING = {
  empty: "This class now means that nothing is there. Teaching it as a thing ends that.",
  inspect: "This class is now inspected. Teaching it as a thing ends that.",
};
const COUNTING = "This zone counts things, so it is best to teach them from the last items, under Watch.";

const viewer = new Viewer();
let pending = []; // lessons, each the photos of one request, that still need a name or that the device did not take
let chosenKind = null; // what the user has picked, until it has been taught

const kind = () => $("kind").querySelector(":checked").value;
const countPhotos = (lessons) => lessons.reduce((sum, { photos }) => sum + photos.length, 0);
const markOf = (name = $("name").value, classes = state.classes) => classNamed(name, classes)?.marks[0];
const isInspected = () => markOf() === "inspect";
const check = (value) => ($("kind").querySelector(`[value=${value}]`).checked = true);

export function chooseKind(value) {
  check((chosenKind = value));
  if (value === "empty" && !$("name").value.trim()) $("name").value = "empty";
  showForm();
}

// A class shows its own kind, and that kind never carries over to the next name.
function followName() {
  check(markOf() ?? chosenKind ?? "thing");
  showForm();
}

function help() {
  if (kind() === "thing" && markOf()) return UNMARKING[markOf()];
  return kind() === "thing" && zone()?.items === "many" ? COUNTING : HELP[kind()];
}

function showForm() {
  $("defective").hidden = !isInspected();
  if (kind() === "defective" && !isInspected()) return chooseKind("thing");
  write($("kind-help"), help());
  $("name-needed").hidden ||= !!$("name").value.trim();
  $("pending").hidden = !pending.length;
  write($("teach-pending"), `Teach ${plural(countPhotos(pending), "photo")}`);
}

// A class loses its mark only if the user has picked another kind for it.
function chosenMarks() {
  const marks = kind() === "thing" ? {} : { [kind()]: true };
  return markOf() && ![markOf(), "defective"].includes(kind()) ? { ...marks, [markOf()]: false } : marks;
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

// A request in which no file is a photo is refused, and that must not stop the others.
async function send({ photos, burst = false, at }, name, marks) {
  const body = new FormData();
  for (const field of Object.entries({ name, burst, skip_unreadable: true })) body.append(...field);
  for (const field of Object.entries(marks)) body.append(...field);
  for (const photo of photos) body.append("images", photo);
  return change("classes", body, at).catch((error) => {
    if (!error.unreadable) throw error;
    return { added: 0, unreadable: error.unreadable };
  });
}

// One undo takes back all the requests, unless someone else's change came between them.
function showOutcome(reports, at, note) {
  const taught = reports.filter(({ name }) => name), changes = taught.filter(({ added }) => added);
  const unreadable = reports.flatMap((report) => report.unreadable);
  showSkipped(unreadable);
  if (!taught.length) throw new Error(`${plural(unreadable.length, "file")} could not be used.`);
  const report = { ...taught.at(-1), unreadable, added: changes.reduce((sum, { added }) => sum + added, 0) };
  const before = changes[0]?.revision - 1, undoable = report.revision - before === changes.length;
  showReport(report, note);
  announce(report, at, { brief: true, undoable, before: changes.length > 1 ? before : undefined });
}

// Whatever goes wrong, the lessons that were not taught wait for another try.
async function teach(lessons, name = $("name").value.trim(), marks = chosenMarks(), note = null) {
  const waiting = [...lessons], reports = [];
  try {
    if (!name) return askForName();
    for (; waiting.length; waiting.shift()) {
      toast(`Teaching ${name}…${reports.length ? ` ${plural(countPhotos(waiting), "photo")} to go.` : ""}`);
      reports.push(await send(waiting[0], name, marks));
    }
  } finally {
    pending.push(...waiting);
    showForm();
  }
  chosenKind = null;
  showOutcome(reports, lessons[0].at, note);
}

onRecordButton(() => busy($("record"), async () => {
  const name = $("name").value.trim(), marks = chosenMarks(), at = place();
  if (!name) return askForName();
  const { frames, cutShort } = await record(marks.inspect ?? isInspected());
  await teach([{ photos: frames, burst: true, at }], name, marks, cutShort && "The picture stopped, so the recording ended early.");
}));

acceptPhotos($("teach"), $("add"), $("add-files"), (files) => {
  const lessons = inRequests(files).map((photos) => ({ photos, at: place() }));
  if (!$("add").ariaBusy) return busy($("add"), () => teach(lessons));
  pending.push(...lessons);
  showForm();
});

$("teach-pending").onclick = pressed(() => teach(pending.splice(0).map((lesson) => (lesson.burst ? lesson : { ...lesson, at: place() }))));
$("drop-pending").onclick = () => {
  pending = [];
  showForm();
  $("add").focus();
};
$("kind").onchange = () => chooseKind(kind());
$("name").oninput = followName;
$("name").onkeydown = (event) => {
  if (event.key === "Enter" && !event.isComposing && pending.length) $("teach-pending").click();
};

on("classes", (before) => {
  const named = classNamed($("name").value, before);
  if (named && !classNamed(named.name)) $("name").value = successor(named)?.name ?? "";
  if (markOf() === named?.marks[0]) return showForm();
  chosenKind = null;
  followName();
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
