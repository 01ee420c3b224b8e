// A long grid of buttons is one stop for the Tab key, and the arrows move within it.

import { clamp } from "./dom.js";

const buttonsOf = (grid) => [...grid.querySelectorAll("button")];

export function keepOneTabStop(grid) {
  const buttons = buttonsOf(grid), stop = buttons.includes(grid.lastFocused) ? grid.lastFocused : buttons[0];
  for (const button of buttons) button.tabIndex = button === stop ? 0 : -1;
}

export function moveWithArrows(grid) {
  grid.addEventListener("focusin", ({ target }) => {
    grid.lastFocused = target;
    keepOneTabStop(grid);
  });
  grid.addEventListener("keydown", (event) => {
    const buttons = buttonsOf(grid), columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (!step) return;
    event.preventDefault();
    buttons[clamp(buttons.indexOf(event.target) + step, 0, buttons.length - 1)].focus();
  });
}
