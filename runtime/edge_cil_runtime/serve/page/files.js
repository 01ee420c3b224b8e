// Photos that are chosen or dropped, also in folders.

import { report } from "./messages.js";

async function photosIn(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile) {
    const file = await new Promise((found, failed) => entry.file(found, failed));
    return file.type.startsWith("image/") || /\.hei[cf]$/i.test(file.name) ? [file] : [];
  }
  const reader = entry.createReader(), photos = [];
  for (let batch; (batch = await new Promise((found, failed) => reader.readEntries(found, failed))).length; )
    for (const child of batch) photos.push(...(await photosIn(child)));
  return photos;
}

async function dropped({ items }) {
  const found = [...items].filter(({ kind }) => kind === "file").map((item) => {
    const entry = item.webkitGetAsEntry();
    return entry?.isDirectory ? photosIn(entry) : item.getAsFile();
  });
  const photos = (await Promise.all(found)).flat();
  if (!photos.length) throw new Error("There are no photos in what was dropped.");
  return photos;
}

export function acceptPhotos(area, button, input, take) {
  button.onclick = () => button.ariaBusy || input.click();
  input.onchange = () => {
    const files = [...input.files];
    input.value = "";
    if (files.length) take(files);
  };
  area.ondragover = () => area.classList.add("dropping");
  area.ondragleave = () => area.classList.remove("dropping");
  area.ondrop = (event) => {
    area.classList.remove("dropping");
    dropped(event.dataTransfer).then(take, report);
  };
}

document.ondragover = document.ondrop = (event) => event.preventDefault(); // else the browser leaves for the photo
