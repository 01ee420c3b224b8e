// Names come from users, so they only ever reach the page through textContent and attributes.

export const $ = (id) => document.getElementById(id);
export const clone = (id) => $(id).content.firstElementChild.cloneNode(true);
export const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
export const percent = (fraction) => `${Math.round(100 * fraction)}%`;
export const plural = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
export const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

export function when(timestamp) {
  const moment = new Date(timestamp), today = moment.toDateString() === new Date().toDateString();
  return moment.toLocaleString([], today ? { timeStyle: "medium" } : { dateStyle: "medium", timeStyle: "short" });
}

export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function tone(node, name) {
  for (const one of ["good", "doubt", "bad"]) node.classList.toggle(one, one === name);
}

export function imageOf(blob, image = create("img", { alt: "" })) {
  const url = URL.createObjectURL(blob);
  image.onload = image.onerror = () => URL.revokeObjectURL(url);
  image.src = url;
  return image;
}

// Brings a list's rows in line with `items`. Rows that stay keep their focus and typing.
// Unless `inOrder`, they also keep their places, and new rows go at the end.
export function sync(list, items, keyOf, make, update, inOrder = true) {
  const rows = new Map([...list.children].map((row) => [row.key, row]));
  const keys = items.map(keyOf), wanted = new Set(keys);
  for (const [key, row] of rows) if (!wanted.has(key)) row.remove();
  items.forEach((item, index) => {
    const row = rows.get(keys[index]) ?? Object.assign(make(item), { key: keys[index] });
    if (!inOrder && !row.parentNode) list.append(row);
    if (inOrder && list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    update?.(row, item, index);
  });
}

export const byIndex = (_, index) => index;

export function fillTile(row, title, detail, kind) {
  const [, first, second] = row.firstElementChild.children;
  write(first, title);
  write(second, detail);
  tone(row, kind);
}
