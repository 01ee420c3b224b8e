// The first steps, for a model that has no classes.

import { $ } from "./dom.js";
import { on, state, zone } from "./state.js";
import { chooseKind } from "./teach.js";

let guiding = false;

function show() {
  const isEmpty = ({ marks }) => marks.includes("empty");
  $("steps").hidden = !guiding || !["watch", "teach"].includes(state.screen);
  $("step-region").classList.toggle("done", !!zone()?.roi);
  $("step-empty").classList.toggle("done", state.classes.some(isEmpty));
  $("step-thing").classList.toggle("done", !state.classes.every(isEmpty));
}

on("classes", () => {
  guiding = !state.classes.length || (guiding && state.classes.length < 3);
  show();
});
on("screen", show);

function begin(kind, field) {
  $("name").value = "";
  chooseKind(kind);
  setTimeout(() => field.focus(), 100); // once the screen is shown
}

$("step-empty").firstElementChild.onclick = () => begin("empty", $("record"));
$("step-thing").firstElementChild.onclick = () => begin("thing", $("name"));
$("hide-steps").onclick = () => {
  guiding = false;
  show();
};
