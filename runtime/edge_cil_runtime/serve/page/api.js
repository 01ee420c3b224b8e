// Requests to the device, and their failures in the page's own words.

import { emit, place } from "./state.js";
import { imageOf } from "./dom.js";

export const PATIENCE_MS = 5000;
export const OFFLINE = "The device does not answer. Check its power and the network, then try again.";

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// The device's messages also serve the command line. Advice that names a command or a flag is no help here.
export function plain(message) {
  const sentence = (line) => {
    const [cause, ...advice] = line.split("; ");
    const text = [cause, ...advice.filter((part) => !/edge-cil | --\w/.test(part))].join("; ");
    return text.replace(/^./, (first) => first.toUpperCase()).replace(/[^.?]$/, "$&.");
  };
  return message.split("\n").map(sentence).join("\n");
}

async function refusal(response) {
  const { detail = response.statusText, unreadable } = await response.json().catch(() => ({}));
  const messages = {
    401: "The device needs its token.",
    429: "The device is busy. Try again in a moment.",
    500: "Something went wrong on the device.",
    502: OFFLINE,
    507: `The device cannot save this: ${detail.split(": ").at(-1).toLowerCase()}. Nothing was changed.`,
  };
  return Object.assign(new Refusal(messages[response.status] ?? plain(detail), response.status), { unreadable });
}

// By default a request is about the chosen camera and zone. A read of something that has just gone gets status 204.
export async function call(path, { body, method = body ? "POST" : "GET", at = place(), query = {}, signal } = {}) {
  const token = localStorage.token, headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const isRead = method === "GET";
  const search = new URLSearchParams(Object.entries({ ...at, ...query, missing_ok: isRead || null }).filter(([, value]) => value != null));
  const response = await fetch(`api/${path}?${search}`, { method, headers, body, signal }).catch(() => {
    throw new Refusal(OFFLINE, 0);
  });
  if (response.status === 401) emit("refused", token);
  if (isRead && response.status === 204) throw new Refusal("This is no longer on the device.", 404);
  if (!response.ok) throw await refusal(response);
  return response;
}

export const json = async (...request) => (await call(...request)).json();
export const blob = async (...request) => (await call(...request)).blob();

// Pictures need the token too, so the page fetches them itself, as they come into view.
const visibility = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    visibility.unobserve(target);
    target.fetchPicture().then((file) => imageOf(file, target), () => {});
  }
}, { rootMargin: "300px" });

export function loadWhenSeen(image, path, options) {
  image.fetchPicture = () => blob(path, options);
  visibility.observe(image);
}

// Returns a function that loads and shows something. An answer that a newer one has overtaken is dropped.
export function loader(load, show) {
  let newest = 0, shown = 0;
  return async () => {
    const number = ++newest, answer = await load();
    if (number < shown) return;
    shown = number;
    show(answer);
  };
}
