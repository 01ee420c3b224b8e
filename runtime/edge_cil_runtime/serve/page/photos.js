// Photos: the classes, and one class's photos with the suspects first.

import { json, loadWhenSeen, loader } from "./api.js";
import { change, offerUndo, successor } from "./classes.js";
import { $, clone, fillTile, joined, plural, sync, when, write } from "./dom.js";
import { closeToast, pressed, report, submitted, toast } from "./messages.js";
import { classNamed, model, on, state } from "./state.js";

const PAGE = 60; // photos that are added to the screen at a time
const MARKS = { empty: "means nothing is there", inspect: "inspected" };
const selected = new Set();
let album = null, photos = null, shown = PAGE, anchor = null;
let suspectCounts = new Map(), searching = null;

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
    const suspects = suspectCounts.get(name), notes = marks.map((mark) => MARKS[mark]);
    fillTile(row, name, joined(plural(images, "photo"), suspects && plural(suspects, "suspect"), ...notes), suspects && "doubt");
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
  const suspects = photos.filter(({ suspect }) => suspect).length, lost = album.images - photos.length;
  return [
    `${plural(album.images, "photo")}.`,
    lost > 0 && `The device has kept no picture of ${lost === album.images ? "them" : lost}.`,
    suspects && `${suspects} may be in the wrong class, and ${suspects === 1 ? "comes" : "come"} first.`,
    photos.length && "Choose photos to move or remove them.",
  ].filter(Boolean).join(" ");
}

function showAlbum() {
  $("albums").hidden = !($("album").hidden = !album);
  if (!album) return $("gallery").replaceChildren();
  write($("album-title"), album.name);
  write($("album-help"), help());
  sync($("gallery"), photos?.slice(0, shown) ?? [], ({ id }) => id, photoTile, (row, photo) => {
    const doubt = photo.suspect ? (photo.looks_like ? `Looks like ${photo.looks_like}` : "Unlike the others") : "";
    fillTile(row, photo.defective ? "Known defect" : doubt, joined(photo.source, photo.added && when(photo.added)), doubt && "doubt");
    row.firstElementChild.ariaPressed = selected.has(photo.id);
  });
  $("more").hidden = !(photos?.length > shown);
  $("selection").hidden = !selected.size;
  write($("selected"), `${selected.size} chosen`);
}

const loadPhotos = loader(
  async ({ id } = album) => {
    await searching;
    return [id, await json(`albums/${id}`)];
  },
  ([id, listed]) => {
    if (id !== album?.id) return;
    const ids = new Set((photos = listed).map((photo) => photo.id));
    for (const one of selected) if (!ids.has(one)) selected.delete(one);
    showAlbum();
  },
);

function open(chosen) {
  [album, photos, shown] = [chosen, null, PAGE];
  selected.clear();
  $("renaming").hidden = true;
  showAlbum();
  $(album ? "album-title" : "classes-title").focus();
  if (album) loadPhotos().catch(report);
}

// The device remembers what it finds, so a class then opens at once.
const loadSuspects = loader(() => json("suspects"), (counts) => {
  suspectCounts = new Map(counts);
  showClasses();
});

function refresh() {
  if (state.screen !== "photos") return;
  showClasses();
  if (!album) return void (searching = state.online && model().keep_photos && loadSuspects().catch(() => {}));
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
  if (other && other.id !== id) return toast(`There is already a class ${other.name}.`, "doubt", "Merge them", () => merge(name, other.name));
  if (newName !== name) offerUndo(`Renamed ${name} to ${newName}.`, (await change("classes/rename", { name, new_name: newName })).revision);
  closeRenaming();
});

function closeRenaming() {
  $("renaming").hidden = true;
  $("rename").focus();
}

on("classes", refresh);
on("screen", refresh);
