// A camera's live picture, with its zones, line and objects drawn on.

import { byIndex, clone, create, percent, sync, tone, write } from "./dom.js";
import { isLive, state } from "./state.js";

const CONDITIONS = {
  live: ["Live", "good"],
  starting: ["Starting", "doubt"],
  lost: ["Camera lost", "bad"],
  stalled: ["No frames", "bad"],
  connecting: ["Connecting", "doubt"],
  offline: ["Device offline", "bad"],
  uploads: ["Uploads only", "good"],
};
export const WHOLE = [0, 0, 1, 1];

export function conditionOf(camera) {
  return CONDITIONS[state.online ? (camera?.camera ?? "uploads") : state.offline ? "offline" : "connecting"];
}

export const toneOf = ({ label, defect }) => (defect ? "bad" : label === null ? "doubt" : "good");

export function newShape() {
  const shape = create("div", { className: "shape" });
  shape.append(create("span", { dir: "auto" }));
  return shape;
}

export function placeShape(shape, box, text = "") {
  const [left, top, width, height] = box.map((fraction) => `${100 * fraction}%`);
  Object.assign(shape.style, { left, top, width, height });
  write(shape.firstElementChild, text);
}

export function showLines(layer, lines) {
  sync(layer, lines, byIndex, () => clone("line"), (svg, ends) => {
    ["x1", "y1", "x2", "y2"].forEach((name, index) => svg.firstElementChild.setAttribute(name, ends[index]));
  });
}

function caption({ label, confidence, defect }) {
  if (label === null && !confidence) return ""; // it has not been looked at yet
  return `${label ?? "Unknown"} ${defect ? "· defect" : label === null ? "" : percent(confidence)}`;
}

export class Viewer {
  element = clone("viewer");
  stage = this.element.firstElementChild;
  #hasPicture = false;

  // Set up draws the zones itself, and turns `withZones` off.
  showCamera(camera, withZones = true) {
    const zones = camera.layout.zones, curtain = this.element.lastElementChild;
    this.#hasPicture &&= isLive(camera) && camera.name === this.name;
    this.name = camera.name;
    curtain.hidden = this.#hasPicture;
    write(curtain, isLive(camera) ? "Waiting for a picture" : conditionOf(camera)[0]);
    const regions = withZones ? zones.filter(({ roi }) => roi) : [];
    sync(this.#layer("regions"), regions, byIndex, newShape, (shape, { roi, name }) => placeShape(shape, roi, name ?? ""));
    showLines(this.#layer("lines"), withZones ? zones.map(({ line }) => line).filter(Boolean) : []);
  }

  showScene({ camera, picture, size: [width, height], zones }) {
    if (camera !== this.name) return;
    this.stage.firstElementChild.src = picture;
    this.stage.style.setProperty("--aspect", width / height);
    this.element.lastElementChild.hidden = this.#hasPicture = true;
    sync(this.#layer("objects"), zones.flatMap(({ objects }) => objects ?? []), byIndex, newShape, (shape, found) => {
      const [left, top, right, bottom] = found.box, text = caption(found);
      placeShape(shape, [left / width, top / height, (right - left) / width, (bottom - top) / height], text);
      shape.classList.toggle("high", top < 0.1 * height);
      shape.classList.toggle("far", left > 0.6 * width);
      tone(shape, text && toneOf(found));
    });
  }

  #layer(name) {
    return this.stage.querySelector(`.${name}`);
  }
}
