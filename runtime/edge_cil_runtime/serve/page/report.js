// What teaching has achieved, in words.

import { plain } from "./api.js";
import { offerUndo } from "./classes.js";
import { $, create, plural, tone } from "./dom.js";
import { toast } from "./messages.js";
import { on, place, state } from "./state.js";

const NAMED_SUSPECTS = 3;
let shownRevision = null;

function headline({ name, added, images }, unit = "photo") {
  const counted = plural(added, unit, unit === "box" ? "boxes" : undefined);
  return added ? `${name}: ${counted} added, ${images} in all.` : `${name} already has these photos.`;
}

function outlook({ inspection, accuracy_range: range, confusions }) {
  if (inspection) {
    const { good_rejected: rejected, defects_caught: caught } = inspection;
    return [
      rejected !== null && `Expect about ${Math.round(rejected)}% of good parts to be rejected.`,
      caught !== null && `It catches ${Math.round(caught)}% of the known defects.`,
    ];
  }
  const rivals = confusions.filter((one) => one.likely).map((one) => one.name);
  return [
    range && `Expect ${range.join("% to ")}% of new photos to be recognised.`,
    rivals.length && `Likely to be confused with ${rivals.join(", ")}.`,
  ];
}

function skipped({ unreadable = [] }) {
  return unreadable.length ? [`${plural(unreadable.length, "file")} could not be used:`, ...unreadable.map(plain)] : [];
}

function toneOf(report) {
  const doubts = [report.suspects, report.also_in, report.unreadable, report.confusions.filter((one) => one.likely)];
  return report.more_photos_would_help || doubts.some((list) => list?.length) ? "doubt" : "good";
}

// It goes in the message at the bottom, which is in view wherever the teaching began.
export function announce(report, at = place(), { unit, brief, undoable = true } = {}) {
  const lost = report.unreadable?.length && `${plural(report.unreadable.length, "file")} could not be used.`;
  const text = [headline(report, unit), lost, !brief && report.added && plain(report.advice)].filter(Boolean).join("\n");
  if (report.added && undoable) offerUndo(text, report.revision, at, toneOf(report));
  else toast(text, toneOf(report));
}

export function showReport(report, note) {
  const suspects = report.suspects.slice(0, NAMED_SUSPECTS).map(({ source, looks_like: other }) =>
    `Check ${/\.\w+$/.test(source) ? source : "one photo"}: it ${other ? `looks like ${other}` : "is unlike the others"}.`);
  const lines = [
    headline(report),
    note,
    ...skipped(report),
    ...outlook(report),
    ...new Set(suspects),
    report.also_in.length && `Some of these photos are also in ${report.also_in.join(", ")}.`,
    report.old_classes_lose && `The other classes lose ${report.old_classes_lose} points to it.`,
    plain(report.advice),
  ];
  $("report").replaceChildren(...lines.filter(Boolean).map((textContent) => create("p", { textContent })));
  tone($("report"), toneOf(report));
  $("report").hidden = false;
  $("report").scrollIntoView({ block: "nearest" });
  shownRevision = report.revision;
}

// A report is about one revision, and may be untrue of the next.
on("classes", () => ($("report").hidden ||= state.revision !== shownRevision));
