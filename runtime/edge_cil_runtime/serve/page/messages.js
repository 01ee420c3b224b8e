// The message at the bottom of the screen, and buttons that work once at a time and report their failures.

import { $, tone, write } from "./dom.js";

const TOAST_MS = 10000;
let timer, hasAction = false;

export function toast(text, kind, action, work) {
  const [message, button] = $("toast").children;
  write(message, text);
  write(button, action ?? "");
  Object.assign(button, { hidden: !action, onclick: work && pressed(work) });
  tone($("toast"), kind);
  hasAction = !!action || kind === "bad";
  closeToast(); // showing it anew puts it above an open dialog
  $("toast").togglePopover(true);
  clearTimeout(timer);
  timer = setTimeout(expire, TOAST_MS);
}

export const closeToast = () => void $("toast").togglePopover(false);

function expire() {
  if ($("toast").matches(":focus-within")) timer = setTimeout(expire, TOAST_MS);
  else closeToast();
}

// News from the device never replaces the outcome of what the user has just done.
export function notify(text, kind) {
  if (!(hasAction && $("toast").matches(":popover-open"))) toast(text, kind);
}

export function report(error) {
  const problem = document.querySelector("dialog[open] .problem");
  if (problem) write(problem, error.message);
  else toast(error.message, "bad");
  if (error instanceof TypeError || error instanceof ReferenceError) console.error(error);
}

// It does not disable the button, which would take the keyboard's focus away.
export async function busy(button, work) {
  if (button.ariaBusy) return;
  button.ariaBusy = button.ariaDisabled = "true";
  document.querySelector("dialog[open] .problem")?.replaceChildren();
  try {
    await work();
  } catch (error) {
    report(error);
  } finally {
    button.ariaBusy = button.ariaDisabled = null;
  }
}

// The second click of a double click is ignored, because something else may be under the pointer by then.
export const pressed = (work) => (event) => void (event.detail > 1 || busy(event.currentTarget, work));

export const submitted = (work) => (event) => {
  event.preventDefault();
  const form = event.target;
  if (!form.querySelector("[aria-busy]")) busy(event.submitter, () => work(form.querySelector("input").value.trim(), event.submitter));
};

$("toast-close").onclick = closeToast;
for (const button of document.querySelectorAll("dialog .close")) button.onclick = () => button.closest("dialog").close();

export function openDialog(dialog) {
  dialog.querySelector(".problem").replaceChildren();
  dialog.showModal();
}
