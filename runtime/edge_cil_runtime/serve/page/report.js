// What teaching has achieved, in words.

import { plain } from "./api.js";
import { offerUndo } from "./classes.js";
import { $, create, plural, tone } from "./dom.js";
import { toast } from "./messages.js";
import { classNamed, on, place, state } from "./state.js";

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

function showNote(note, lines) {
  note.replaceChildren(...lines.filter(Boolean).map((textContent) => create("p", { textContent })));
  note.hidden = !note.children.length;
  note.scrollIntoView({ block: "nearest" });
}

// Unlike the report, this stays true whatever anyone changes next.
export function showSkipped(errors) {
  showNote($("skipped"), errors.length ? [`${plural(errors.length, "file")} could not be used:`, ...errors.map(plain)] : []);
}

// The device's advice is about things, and an empty place has no other sides to show.
const isEmpty = ({ name }) => classNamed(name)?.marks.includes("empty");
const adviceOf = (report) => (isEmpty(report) ? "Record it again when the light or the place changes." : plain(report.advice));

function toneOf(report) {
  const doubts = [report.suspects, report.also_in, report.unreadable, report.confusions.filter((one) => one.likely)];
  return (report.more_photos_would_help && !isEmpty(report)) || doubts.some((list) => list?.length) ? "doubt" : "good";
}

// It goes in the message at the bottom, which is in view wherever the teaching began.
export function announce(report, at = place(), { unit, brief, undoable = true, before } = {}) {
  const lost = report.unreadable?.length && `${plural(report.unreadable.length, "file")} could not be used.`;
  const text = [headline(report, unit), lost, !brief && report.added && adviceOf(report)].filter(Boolean).join("\n");
  if (report.added && undoable) offerUndo(text, report.revision, at, toneOf(report), before);
  else toast(text, toneOf(report));
}

export function showReport(report, note) {
  const suspects = report.suspects.slice(0, NAMED_SUSPECTS).map(({ source, looks_like: other }) =>
    `Check ${/\.\w+$/.test(source) ? source : "one photo"}: it ${other ? `looks like ${other}` : "is unlike the others"}.`);
  const lost = Math.round(report.old_classes_lose);
  showNote($("report"), [
    headline(report),
    note,
    ...outlook(report),
    ...new Set(suspects),
    report.also_in.length && `Some of these photos are also in ${report.also_in.join(", ")}.`,
    lost && `The other classes' accuracy falls by ${plural(lost, "point")}.`,
    adviceOf(report),
  ]);
  tone($("report"), toneOf(report));
  shownRevision = report.revision;
}

// A report is about one revision, and may be untrue of the next.
on("classes", () => ($("report").hidden ||= state.revision !== shownRevision));
