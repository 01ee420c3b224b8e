// Keeps the page in step with the device. A hidden tab disconnects, so that it costs the device nothing.

import { OFFLINE, PATIENCE_MS, call, plain } from "./api.js";
import { $, sleep, tone, write } from "./dom.js";
import { notify } from "./messages.js";
import { camera, emit, on, state } from "./state.js";
import { conditionOf } from "./viewer.js";

const RETRY_MS = 1000, RECONNECT = Symbol("reconnect");
const NOTICES = {
  camera_lost: ["The camera gives no picture.", "bad"],
  camera_back: ["The camera is back.", "good"],
  correction_started: ["The light has changed, and the picture is being corrected.", "good"],
  other_region: ["These classes were taught in another part of the picture. Move the zone back, or teach them here.", "doubt"],
  uncertain_full: ["The folder for doubtful frames is full.", "doubt"],
  items_full: ["The folder for items' pictures is full.", "doubt"],
};
const GOOD_NEWS = /_back$|^synced/, SILENT = ["zones_changed", "correction_ended", "not_adapting"];

function showNotice({ event, message, camera: name }) {
  if (SILENT.includes(event)) return;
  const [text, kind] = NOTICES[event] ?? [plain(message), GOOD_NEWS.test(event) ? "good" : "doubt"];
  notify(state.overview?.cameras.length > 1 ? `${name}: ${text}` : text, kind);
}

function showOverview(overview) {
  const offline = !overview && !$("login").open && !document.hidden;
  Object.assign(state, { overview: overview ?? state.overview, online: !!overview, offline });
  const cameras = state.overview?.cameras ?? [];
  const worst = cameras.find((one) => one.camera !== "live") ?? cameras[0];
  const [text, kind] = conditionOf(worst);
  write($("camera"), text);
  tone($("camera"), kind);
  $("offline").hidden = !offline;
  document.body.classList.toggle("offline", offline);
  if (overview) document.body.classList.toggle("uploads", !cameras.length);
  if (state.overview) emit("overview");
}

const HANDLERS = { status: showOverview, notice: showNotice, scene: (scene) => emit("scene", scene) };
let connection = null, tokenGiven = null;

// Only the pictures that this screen shows are asked for.
function wantedPictures() {
  const pictures = ["watch", "teach", "setup"].includes(state.screen);
  return { pictures, camera: pictures && state.screen !== "watch" ? camera()?.name : null };
}

async function listen({ signal }) {
  let watchdog;
  const expectNews = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => connection.abort(), PATIENCE_MS);
  };
  try {
    expectNews();
    const response = await call("overview", { at: {}, query: wantedPictures(), signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const read = () => reader.read().catch(() => ({ done: true }));
    $("login").close();
    for (let rest = "", chunk; !document.hidden && !(chunk = await read()).done && !signal.aborted; ) {
      expectNews();
      const events = (rest + chunk.value).split("\n\n");
      rest = events.pop();
      for (const event of events) {
        const [, kind, data] = event.match(/^event: (\w+)\ndata: (.*)$/);
        HANDLERS[kind](JSON.parse(data));
      }
    }
  } finally {
    clearTimeout(watchdog);
    connection.abort();
  }
}

// Whatever the old stream still had on its way is dropped. A page that was offline stays so until the device answers.
export const reconnect = () => connection?.abort(RECONNECT);

export async function keepListening() {
  for (;;) {
    await listen((connection = new AbortController())).catch((error) => {
      if (error.status === undefined) console.error(error);
      else if (error.status !== 401 && connection.signal.reason !== RECONNECT) write($("login-problem"), OFFLINE);
    });
    if (connection.signal.reason === RECONNECT) continue;
    showOverview(null);
    if (document.hidden) await new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));
    else await ($("login").open ? new Promise((wake) => (tokenGiven = wake)) : sleep(RETRY_MS));
  }
}

for (const topic of ["screen", "place"]) on(topic, reconnect);

export function useToken(token) {
  localStorage.token = token;
  write($("login-problem"), "");
  tokenGiven?.();
}

on("refused", (token) => {
  write($("login-problem"), token ? "That token is not right. Check it, and try again." : "");
  if (!$("login").open) $("login").showModal();
  $("token").select();
});
$("login").oncancel = (event) => event.preventDefault();
$("login").firstElementChild.onsubmit = (event) => {
  event.preventDefault();
  useToken($("token").value.trim());
};
