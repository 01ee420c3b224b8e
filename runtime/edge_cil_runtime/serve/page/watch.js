// Watch: every camera with its answers, or with no camera, a photo to try.

import { showAnswer, showTotals } from "./answer.js";
import { blob, call, json } from "./api.js";
import { $, clone, imageOf, joined, sync, tone, write } from "./dom.js";
import { acceptPhotos } from "./files.js";
import { busy, pressed, report, toast } from "./messages.js";
import { showAdaptation, showPace } from "./pace.js";
import { isLive, model, on, state } from "./state.js";
import { Viewer, conditionOf } from "./viewer.js";

function cameraCard({ name }) {
  const card = Object.assign(clone("camera-card"), { viewer: new Viewer(), ariaLabel: name }), at = { camera: name };
  card.prepend(card.viewer.element);
  write(card.querySelector("h2"), name);
  card.querySelector(".freeze").onclick = pressed(() => call("adaptation/freeze", { at, body: { frozen: !card.frozen } }));
  card.querySelector(".reset").onclick = pressed(async () => {
    await call("adaptation/reset", { at, method: "POST" });
    toast("Adaptation starts afresh.", "good");
  });
  return card;
}

function zoneAnswer(camera, { name }) {
  const node = clone("answer");
  write(node.querySelector("h3"), name ?? "");
  node.querySelector("button").onclick = pressed(async () => {
    if (!confirm("Set these counts to zero? This cannot be undone.")) return;
    await call("totals/reset", { at: { camera: camera.name, zone: name }, method: "POST" });
  });
  return node;
}

function showCamera(card, camera) {
  const [text, kind] = conditionOf(camera), { zones } = camera;
  const { model: name, engine } = state.overview.models[camera.models[0]];
  card.viewer.showCamera(camera);
  card.frozen = zones[0].adaptation === "frozen";
  write(card.querySelector(".pill"), text);
  tone(card.querySelector(".pill"), kind);
  write(card.querySelector(".engine"), joined(`Model ${name}`, engine));
  showPace(card, isLive(camera) ? camera.pace : null);
  showAdaptation(card, zones[0]);
  sync(card.querySelector(".answers"), zones, (zone) => zone.name, (zone) => zoneAnswer(camera, zone), (node, { totals }) => {
    node.classList.toggle("brief", zones.length > 1 || state.overview.cameras.length > 1);
    node.querySelector(".totals").hidden = !totals;
    if (totals) showTotals(node, totals);
    else if (!isLive(camera)) showAnswer(node, null, 0);
  });
}

on("overview", () => {
  const { cameras } = state.overview;
  $("cameras").classList.toggle("several", cameras.length > 1);
  sync($("cameras"), cameras, ({ name }) => name, cameraCard, showCamera);
});

on("scene", (scene) => {
  const card = [...$("cameras").children].find(({ key }) => key === scene.camera);
  if (state.screen !== "watch" || !card) return;
  card.viewer.showScene(scene);
  for (const node of card.querySelector(".answers").children) {
    const answer = scene.zones.find(({ zone }) => zone === node.key);
    if (answer && node.querySelector(".totals").hidden) showAnswer(node, answer, model().threshold);
  }
});

let tried = null;
async function tryPhoto(file) {
  const body = new FormData();
  body.append("image", file);
  const answer = await json("predict", { body });
  tried = file;
  showAnswer($("tried-answer").firstElementChild ?? $("tried-answer").appendChild(clone("answer")), answer, model().threshold);
  const isDrawnOn = answer.objects || answer.defect != null || !/^image\/(jpeg|png|webp)/.test(file.type);
  imageOf(isDrawnOn ? await blob("predict.jpg", { body }) : file, $("tried")).hidden = false;
}

acceptPhotos($("try"), $("choose-try"), $("try-file"), ([file]) => busy($("choose-try"), () => tryPhoto(file)));
on("classes", () => tried && tryPhoto(tried).catch(report));
