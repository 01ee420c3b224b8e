// Teaching from boxes that are drawn on a still picture.

import { blob, call } from "./api.js";
import { change } from "./classes.js";
import { $, imageOf } from "./dom.js";
import { Drawing } from "./drawing.js";
import { acceptPhotos } from "./files.js";
import { openDialog, pressed, report, submitted } from "./messages.js";
import { announce } from "./report.js";
import { camera, isLive, place } from "./state.js";

const dialog = $("boxes"), stage = dialog.querySelector(".stage"), form = dialog.querySelector("form");
let photo = null, boxes = [];

const drawing = new Drawing(stage, {
  add: (box) => show([...boxes, box]),
  move: (index, box) => show(boxes.with(index, box)),
  remove: (index) => show(boxes.toSpliced(index, 1)),
});

function show(next) {
  boxes = next;
  drawing.show(boxes.map((box, index) => ({ box, title: `Box ${index + 1}` })));
  $("add-box").disabled = !photo;
}

async function use(file) {
  const image = imageOf(file, stage.firstElementChild);
  photo = null;
  await image.decode().catch(() => {
    throw new Error(`This browser cannot show ${file.name}. Choose a JPEG or PNG photo.`);
  }).finally(() => show([]));
  stage.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
  photo = file;
  show([]);
}

const takePicture = async () => use(new File([await blob("seen.jpg")], camera().name));

// A zone that names whole pictures goes on to count what is found, as it would after a restart.
function findObjects() {
  const { zones, version } = camera().layout;
  return call("layout", { method: "PUT", body: { zones, expect: version } }).catch(() => {});
}

$("open-boxes").onclick = pressed(async () => {
  form.querySelector("input").value = $("name").value;
  show(boxes);
  if (isLive() && !boxes.length) await takePicture();
  openDialog(dialog);
});
$("retake").onclick = pressed(takePicture);
acceptPhotos(dialog, $("choose-boxed"), $("boxed-file"), ([file]) => use(file).catch(report));
$("add-box").onclick = () => {
  show([...boxes, [0.4, 0.4, 0.2, 0.2]]);
  drawing.focus(boxes.length - 1);
};
$("remove-box").onclick = () => show(boxes.slice(0, -1));

form.onsubmit = submitted(async (name) => {
  if (!photo || !boxes.length) throw new Error(photo ? "Draw at least one box first." : "Choose a photo first.");
  const corners = boxes.map(([x, y, width, height]) => [x, y, Math.min(1, x + width), Math.min(1, y + height)]);
  const body = new FormData();
  for (const field of Object.entries({ name, images: photo, boxes: JSON.stringify(corners) })) body.append(...field);
  const taught = await change("classes", body);
  if (isLive()) await findObjects();
  show([]);
  dialog.close();
  announce(taught, place(), { unit: "box" });
});
