// Photos: the classes, and one class's photos with the suspects first.

import { json, loadWhenSeen, loader } from "./api.js";
import { change, offerUndo, successor } from "./classes.js";
import { $, clone, fillTile, joined, plural, sync, when, write } from "./dom.js";
import { keepOneTabStop, moveWithArrows } from "./grid.js";
import { closeToast, pressed, report, submitted, toast } from "./messages.js";
import { classNamed, on, state } from "./state.js";

const PAGE = 60; // photos that are added to the screen at a time
const MARKS = { empty: "means nothing is there", inspect: "inspected" };
const selected = new Set();
let album = null, shown = PAGE, anchor = null;
let listed = null, photos = null; // the open class's photos: as the device lists them, and with the suspects first
let suspects = [], suspectsRevision = null; // of all classes

const suspectsIn = (name) => suspects.filter(({ label }) => label === name);

// The classes

function classTile({ cover, id }) {
  const row = clone("tile");
  if (cover) loadWhenSeen(row.querySelector("img"), `photos/${cover}.jpg`);
  row.firstElementChild.onclick = ({ detail }) => detail > 1 || open(successor({ id }));
  return row;
}

function showClasses() {
  const search = $("search").value.trim().toLowerCase();
  const found = state.classes.filter(({ name }) => name.toLowerCase().includes(search));
  sync($("classes"), found, ({ id, cover }) => `${id} ${cover}`, classTile, (row, { name, images, marks }) => {
    const count = suspectsIn(name).length, notes = marks.map((mark) => MARKS[mark]);
    fillTile(row, name, joined(plural(images, "photo"), count && plural(count, "suspect"), ...notes), count && "doubt");
  });
  write($("class-count"), `${state.classes.length}`);
  $("no-classes").hidden = !!state.classes.length;
}

// One class

function photoTile(photo) {
  const row = clone("tile");
  loadWhenSeen(row.querySelector("img"), `photos/${photo.id}.jpg`);
  row.firstElementChild.onclick = ({ shiftKey }) => {
    const ends = [photo.id, shiftKey ? anchor : null].map((id) => photos.findIndex((one) => one.id === id)).filter((index) => index >= 0);
    const choose = !selected.has(photo.id);
    for (const { id } of photos.slice(Math.min(...ends), Math.max(...ends) + 1)) selected[choose ? "add" : "delete"](id);
    anchor = photo.id;
    closeToast(); // it would cover the buttons for the chosen photos
    showAlbum();
  };
  return row;
}

function help() {
  if (!photos) return "Loading…";
  const count = photos.filter(({ suspect }) => suspect).length, lost = album.images - photos.length;
  return [
    `${plural(album.images, "photo")}.`,
    lost > 0 && `The device has kept no picture of ${lost === album.images ? "them" : lost}.`,
    count && `${count} may be in the wrong class, and ${count === 1 ? "comes" : "come"} first.`,
    photos.length && (suspectsRevision === state.revision ? "Choose photos to move or remove them." : "Checking for wrong ones…"),
  ].filter(Boolean).join(" ");
}

function withSuspectsFirst() {
  const others = new Map(listed.map((photo) => [photo.id, photo]));
  return [...suspectsIn(album.name).filter(({ id }) => others.delete(id)), ...others.values()];
}

function showAlbum() {
  $("albums").hidden = !($("album").hidden = !album);
  if (!album) return $("gallery").replaceChildren();
  photos = listed && withSuspectsFirst();
  write($("album-title"), album.name);
  write($("album-help"), help());
  sync($("gallery"), photos?.slice(0, shown) ?? [], ({ id }) => id, photoTile, (row, photo) => {
    const doubt = photo.suspect ? (photo.looks_like ? `Looks like ${photo.looks_like}` : "Unlike the others") : "";
    fillTile(row, photo.defective ? "Known defect" : doubt, joined(photo.source, photo.added && when(photo.added)), doubt && "doubt");
    row.firstElementChild.ariaPressed = selected.has(photo.id);
  });
  keepOneTabStop($("gallery"));
  $("more").hidden = !(photos?.length > shown);
  $("selection").hidden = !selected.size;
  write($("selected"), `${selected.size} chosen`);
}

const loadPhotos = loader(
  async ({ id } = album) => [id, await json(`albums/${id}`)],
  ([id, newest]) => {
    if (id !== album?.id) return;
    const ids = new Set((listed = newest).map((photo) => photo.id));
    for (const one of selected) if (!ids.has(one)) selected.delete(one);
    showAlbum();
  },
);

function open(chosen) {
  [album, listed, shown] = [chosen, null, PAGE];
  selected.clear();
  $("renaming").hidden = true;
  showAlbum();
  $(album ? "album-title" : "classes-title").focus();
  if (album) loadPhotos().catch(report);
}

// Finding the suspects takes seconds in a large model, so the photos do not wait for them.
const loadSuspects = loader(async () => [state.revision, await json("suspects")], (answer) => {
  [suspectsRevision, suspects] = answer;
  showClasses();
  if (album) showAlbum();
});

function refresh() {
  if (state.screen !== "photos") return;
  showClasses();
  if (state.online && state.classes.some(({ cover }) => cover)) loadSuspects().catch(() => {});
  if (!album) return;
  if (!(album = successor(album))) return open(null);
  showAlbum();
  loadPhotos().catch(() => {});
}

function showMore() {
  shown += PAGE;
  showAlbum();
}

async function takeOut(target) {
  const { name } = album, ids = [...selected], counted = plural(ids.length, "photo");
  const { revision } = await change("photos/forget", { name, photos: ids, move_to: target });
  for (const id of ids) selected.delete(id);
  $("selection").reset();
  showAlbum();
  $("album-title").focus({ preventScroll: true });
  offerUndo(target ? `Moved ${counted} from ${name} to ${target}.` : `Removed ${counted} from ${name}.`, revision);
}

async function merge(name, target) {
  offerUndo(`Merged ${name} into ${target}.`, (await change("classes/forget", { name, move_to: target })).revision);
}

moveWithArrows($("gallery"));
$("search").oninput = showClasses;
$("back").onclick = () => {
  open(null);
  refresh();
};
$("more").onclick = showMore;
new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && showMore(), { rootMargin: "600px" }).observe($("more"));
$("remove").onclick = pressed(() => takeOut(undefined));
$("selection").onsubmit = submitted(takeOut);
$("unselect").onclick = () => {
  selected.clear();
  showAlbum();
};
$("forget").onclick = pressed(async () => {
  const { name } = album;
  offerUndo(`Forgot ${name}.`, (await change("classes/forget", { name })).revision);
});
$("rename").onclick = () => {
  $("renaming").hidden = false;
  Object.assign($("renaming").firstElementChild, { value: album.name }).focus();
  $("renaming").firstElementChild.select();
};
$("renaming").onkeydown = ({ key }) => void (key === "Escape" && closeRenaming());
$("renaming").onsubmit = submitted(async (newName) => {
  const { name, id } = album, other = classNamed(newName);
  if (other && other.id !== id) {
    toast(`There is already a class ${other.name}.`, "doubt", "Merge them", () => merge(name, other.name));
    return $("toast-close").focus(); // it is next to the offer, and a second Enter does no harm there
  }
  if (newName !== name) offerUndo(`Renamed ${name} to ${newName}.`, (await change("classes/rename", { name, new_name: newName })).revision);
  closeRenaming();
});

function closeRenaming() {
  $("renaming").hidden = true;
  $("rename").focus();
}

on("classes", refresh);
on("screen", refresh);
