// The button that records while it is held. A tap records for a few seconds, for those who cannot hold it.

import { PATIENCE_MS, blob } from "./api.js";
import { $, imageOf, plural, sleep, write } from "./dom.js";
import { place } from "./state.js";

const RECORD_MS = 200, TAP_MS = 400, TAPPED_FRAMES = 15, MOST_FRAMES = 100;
const button = $("record");
let recording = null;

// Returns the frames so far even if the camera or the device goes away.
export async function record(large) {
  const frames = [], at = place();
  recording = { since: performance.now(), until: MOST_FRAMES };
  button.classList.add("recording");
  $("burst").replaceChildren();
  try {
    do {
      const pause = sleep(RECORD_MS);
      const frame = await blob(large ? "seen.jpg" : "seen.png", { at, signal: AbortSignal.timeout(PATIENCE_MS) });
      frames.push(new File([frame], at.camera));
      $("burst").prepend(imageOf(frame));
      $("burst").hidden = false;
      write(button, `Recording: ${plural(frames.length, "frame")}`);
      await pause;
    } while (frames.length < recording.until);
    return { frames };
  } catch (error) {
    if (!frames.length) throw error;
    return { frames, cutShort: true };
  } finally {
    recording = null;
    button.classList.remove("recording");
    write(button, "Hold to record");
    $("burst").hidden = true;
  }
}

function release() {
  if (recording?.until === MOST_FRAMES) recording.until = performance.now() - recording.since < TAP_MS ? TAPPED_FRAMES : 0;
}

export function onRecordButton(start) {
  const presses = (event) => [" ", "Enter"].includes(event.key) && !event.preventDefault();
  Object.assign(button, {
    onpointerdown(event) {
      if (event.button || button.disabled) return;
      button.setPointerCapture(event.pointerId);
      start();
    },
    onkeydown: (event) => void (presses(event) && !event.repeat && start()),
    onkeyup: (event) => void (presses(event) && release()),
    onclick(event) {
      if (event.detail) return; // only a screen reader clicks with no pointer and no key
      start();
      release();
    },
    onpointerup: release,
    onpointercancel: release,
    onblur: release,
    oncontextmenu: (event) => event.preventDefault(),
  });
}
