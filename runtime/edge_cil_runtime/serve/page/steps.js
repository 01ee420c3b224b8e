// The first steps, for a model that has no classes. Watch lists them all, and Teach and Set up show the next one.

import { $ } from "./dom.js";
import { on, state, zone } from "./state.js";
import { chooseKind } from "./teach.js";

let guiding = false;

function show() {
  const isEmpty = ({ marks }) => marks.includes("empty");
  $("steps").hidden = !guiding || !["watch", "teach", "setup"].includes(state.screen);
  $("steps").dataset.screen = state.screen;
  $("step-region").classList.toggle("done", !!zone()?.roi);
  $("step-empty").classList.toggle("done", state.classes.some(isEmpty));
  $("step-thing").classList.toggle("done", !state.classes.every(isEmpty));
  const next = !state.classes.every(isEmpty) ? "step-watch" : state.classes.length || !zone() ? "step-thing" : "step-empty";
  for (const step of $("steps").querySelectorAll("li")) step.classList.toggle("next", step.id === next);
}

on("classes", () => {
  guiding = !state.classes.length || (guiding && state.classes.length < 3);
  show();
});
on("screen", show);

function begin(event, kind, field) {
  event.preventDefault();
  $("name").value = "";
  chooseKind(kind);
  if (state.screen === "teach") return field.focus();
  addEventListener("hashchange", () => field.focus(), { once: true });
  location.hash = "teach";
}

$("step-empty").firstElementChild.onclick = (event) => begin(event, "empty", $("record"));
$("step-thing").firstElementChild.onclick = (event) => begin(event, "thing", $("name"));
$("hide-steps").onclick = () => {
  guiding = false;
  show();
};
