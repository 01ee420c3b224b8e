// Starts the screens, and switches between them and between cameras and zones.

import "./boxes.js";
import "./history.js";
import "./items.js";
import "./photos.js";
import "./review.js";
import "./setup.js";
import "./steps.js";
import "./watch.js";
import { keepListening, useToken } from "./connection.js";
import { $, create, joined, sync } from "./dom.js";
import { emit, on, place, state } from "./state.js";

const links = [...document.querySelectorAll("nav a")];

function route() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    history.replaceState(null, "", location.pathname + location.search);
    useToken(token);
  }
  const chosen = links.find(({ hash }) => hash === location.hash) ?? links[0];
  state.screen = chosen.hash.slice(1);
  for (const link of links) link.ariaCurrent = link === chosen ? "page" : null;
  for (const part of document.querySelectorAll("[data-screens]")) part.hidden = !part.dataset.screens.includes(state.screen);
  scrollTo(0, 0);
  showPlaces();
  emit("screen");
}

const queryOf = (where) => `${new URLSearchParams(Object.entries(where).filter(([, name]) => name))}`;

// Set up is about a whole camera. Photos and history are about a model, which most zones share.
function showPlaces() {
  const { cameras = [], models = [] } = state.overview ?? {}, wholeCameras = state.screen === "setup";
  const places = cameras.flatMap(({ name, zones }) => (wholeCameras ? [{}] : zones).map((zone) => ({
    value: queryOf({ camera: name, zone: zone.name }),
    textContent: joined((cameras.length > 1 || !zone.name) && name, zone.name),
  })));
  sync($("place"), places, ({ value }) => value, (one) => create("option", one));
  const value = queryOf(wholeCameras ? { camera: place().camera } : place());
  if ($("place").value !== value) $("place").value = value;
  const matters = ["teach", "setup"].includes(state.screen) || (state.screen !== "watch" && models.length > 1);
  $("place-row").hidden = places.length < 2 || !matters;
}

$("place").onchange = ({ target: { value } }) => {
  state.wanted = new URLSearchParams(value);
  history.replaceState(null, "", `?${value}${location.hash}`);
  emit("place");
  emit("overview");
};

on("overview", showPlaces);
onhashchange = route;
route();
keepListening();
