// One zone's answer, or its totals.

import { byIndex, clone, joined, percent, plural, sync, tone, when, write } from "./dom.js";
import { toneOf } from "./viewer.js";

const LONG_NAME = 16;
const ARROWS = { left: "←", right: "→", up: "↑", down: "↓" };
const UNINSPECTED = {
  budget: "Not inspected: there was no time",
  cut_off: "Not inspected: not wholly in view",
  no_references: "Not inspected: it has no good photos",
};

export function verdictOf({ defect, anomaly_score: score, uninspected }) {
  return defect == null ? (UNINSPECTED[uninspected] ?? "") : `${defect ? "Defect" : "Good"}, score ${score.toFixed(2)}`;
}

export function labelOf({ label, objects }) {
  return objects ? `${plural(objects.length, "thing")} in view` : (label ?? "Unknown");
}

function fill(gauge, fraction) {
  gauge.firstElementChild.style.width = `${100 * fraction}%`;
  if (gauge.role) gauge.ariaValueNow = fraction;
}

// With no answer it is blank, so that an old one never looks live.
export function showAnswer(node, answer, threshold) {
  const [label, verdict, detail, gauge, top] = [".label", ".verdict", ".detail", ".familiarity", ".top"].map((one) => node.querySelector(one));
  write(label, answer ? labelOf(answer) : "–");
  label.classList.toggle("long", label.textContent.length > LONG_NAME);
  write(verdict, answer ? verdictOf(answer) : "");
  tone(node, answer && (UNINSPECTED[answer.uninspected] ? "doubt" : toneOf(answer.objects ? { defect: answer.defect } : answer)));
  detail.hidden = !answer || !!answer.objects;
  fill(gauge, answer?.familiarity ?? 0);
  gauge.lastElementChild.style.left = percent(threshold);
  sync(top, (answer?.top ?? []).slice(0, 5), byIndex, () => clone("candidate"), (row, { label, confidence }) => {
    const [name, bar, figure] = row.children;
    write(name, label);
    fill(bar, confidence);
    write(figure, percent(confidence));
  });
}

export function showTotals(node, { counts, unknown, directions = {}, since, good, defective, uninspected }) {
  const byWay = (count) => joined(...Object.entries(directions).map(([way, part]) => count(part) && `${ARROWS[way]} ${count(part)}`));
  const ways = (count) => (Object.keys(directions).length > 1 ? byWay(count) : "");
  const rows = [
    ...Object.entries(counts).map(([name, count]) => [name, count, null, ways((part) => part.counts[name])]),
    ["Unknown", unknown, "doubt", ways((part) => part.unknown)],
    ["Good", good, "good"],
    ["Defective", defective, "bad"],
    ["Not inspected", uninspected, "doubt"],
  ].filter(([, count]) => count);
  const label = node.querySelector(".label");
  write(label, plural(Object.values(counts).reduce((sum, count) => sum + count, unknown), "item"));
  label.classList.remove("long");
  write(node.querySelector(".verdict"), "");
  tone(node, "good");
  node.querySelector(".detail").hidden = true;
  sync(node.querySelector("dl"), rows, byIndex, () => clone("total"), (row, [name, count, kind, way = ""]) => {
    [name, way, count.toLocaleString("en")].forEach((text, column) => write(row.children[column], text));
    tone(row, kind);
  });
  write(node.querySelector(".since"), `Since ${when(since)}`);
}
