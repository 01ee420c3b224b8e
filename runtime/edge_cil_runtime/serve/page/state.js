// What the screens share. Its topics are screen, overview, scene, place, classes and refused.

export const state = {
  screen: null,
  overview: null, // it is kept while the device is offline
  online: false,
  offline: false, // a page that is still connecting is neither
  wanted: new URLSearchParams(location.search), // the chosen camera and zone
  revision: null,
  classes: [],
};

const listeners = {};
export const on = (topic, listener) => (listeners[topic] ??= []).push(listener);
export const emit = (topic, ...values) => listeners[topic]?.forEach((listener) => listener(...values));

const named = (choices, name) => choices?.find((one) => one.name === name) ?? choices?.[0];
export const camera = () => named(state.overview?.cameras, state.wanted.get("camera"));
export const zone = () => named(camera()?.layout.zones, state.wanted.get("zone"));
export const modelNumber = () => camera()?.models[zone().model] ?? 0;
export const model = () => state.overview?.models[modelNumber()];
export const place = () => ({ camera: camera()?.name, zone: zone()?.name });
export const isLive = (one = camera()) => state.online && one?.camera === "live";

const folded = (name) => name.normalize().trim().toLowerCase();
export const classNamed = (name, classes = state.classes) => classes.find((one) => folded(one.name) === folded(name));
