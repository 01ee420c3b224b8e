// A camera's speed against its budget, and its adaptation to the light.

import { clamp, joined, percent, write } from "./dom.js";

const PLOTTED = 60;
const ADAPTATION = { frozen: "is frozen", failed: "has failed", correcting: "is correcting the light", off: "is off" };

function advice({ late, budget_ms: budget, suggested_budget_ms: suggested }) {
  return `${percent(late)} of answers take longer than the ${budget} ms allowed. A budget of ${suggested} ms would be met. `
    + "To keep this one, ask whoever set up the device for a faster model.";
}

function plot(card, { latencies_ms: latencies, budget_ms: budget }) {
  const mark = budget ?? Math.max(1, ...latencies), top = 1.2 * Math.max(mark, ...latencies);
  const y = (ms) => 100 - clamp((100 * ms) / top, 1.5, 100);
  const bars = (late) => latencies.map((ms, n) => (ms > mark === late ? `M${PLOTTED - latencies.length + n} 100V${y(ms)}h.7V100z` : ""));
  const paths = { "in-time": bars(false).join(""), late: bars(true).join(""), budget: `M0 ${y(mark)}H${PLOTTED}` };
  for (const [name, path] of Object.entries(paths)) card.querySelector(`.${name}`).setAttribute("d", path);
  write(card.querySelector(".chart span"), budget ? `${budget} ms\nbudget` : `${Math.round(mark)} ms`);
}

export function showPace(card, pace) {
  const note = card.querySelector(".advice");
  note.hidden = !pace?.suggested_budget_ms;
  card.querySelector(".chart").hidden = !pace;
  write(card.querySelector(".pace"), !pace ? "Speed and light" : joined(
    `${pace.fps.toFixed(pace.fps < 10 ? 1 : 0)} frames/s`,
    pace.median_ms !== null && `${Math.round(pace.median_ms)} ms`,
    pace.budget_ms && `${percent(pace.late)} late`,
    pace.dropped >= 0.005 && `${percent(pace.dropped)} dropped`,
  ));
  if (!note.hidden) write(note, advice(pace));
  if (pace) plot(card, pace);
}

export function showAdaptation(card, { adaptation, drift }) {
  const [text, freeze, reset] = card.querySelector(".adapting").children;
  write(text, joined(`Adaptation ${ADAPTATION[adaptation] ?? "is on"}`, adaptation !== "off" && `drift ${percent(drift)}`));
  write(freeze, adaptation === "frozen" ? "Resume" : "Freeze");
  freeze.hidden = reset.hidden = adaptation === "off";
}
