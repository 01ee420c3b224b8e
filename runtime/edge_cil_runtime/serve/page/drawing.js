// Rectangles and lines that are drawn, moved and resized with a mouse, a finger or the keys.
// A rectangle is [x, y, width, height] and a line [x1, y1, x2, y2], in fractions of the picture.

import { byIndex, clamp, create, sync } from "./dom.js";
import { newShape, placeShape, showLines } from "./viewer.js";

const SMALLEST = 0.03, NUDGE = 0.02;
const STEPS = { ArrowLeft: [-NUDGE, 0], ArrowRight: [NUDGE, 0], ArrowUp: [0, -NUDGE], ArrowDown: [0, NUDGE] };

const moved = ([x, y, width, height], [right, down]) => [clamp(x + right, 0, 1 - width), clamp(y + down, 0, 1 - height), width, height];
const resized = ([x, y, width, height], [right, down]) => [x, y, clamp(width + right, SMALLEST, 1 - x), clamp(height + down, SMALLEST, 1 - y)];
const between = ([x, y], [right, down]) => [Math.min(x, x + right), Math.min(y, y + down), Math.abs(right), Math.abs(down)];

export class Drawing {
  #boxes = create("div", { className: "overlay" });
  #lines = create("div", { className: "overlay" });
  #ends = create("div", { className: "overlay" });
  #sketch = Object.assign(newShape(), { hidden: true });
  #drag = null;

  // `owner` has add(box), move(index, box), remove(index) and perhaps moveEnd(index, end, point) and done().
  constructor(stage, owner) {
    Object.assign(this, { stage, owner });
    stage.classList.add("drawable");
    stage.append(this.#boxes, this.#lines, this.#ends, this.#sketch);
    Object.assign(stage, {
      onpointerdown: (event) => this.#press(event),
      onpointermove: (event) => this.#follow(event),
      onpointerup: (event) => this.#release(event),
      onpointercancel: (event) => this.#release(event),
      onkeydown: (event) => this.#key(event),
    });
  }

  get isDragging() {
    return !!this.#drag;
  }

  // Each shape is {box, name, line}. One that is `fixed` is reached by the keys alone, so that a drag draws anew.
  show(shapes) {
    sync(this.#boxes, shapes, byIndex, () => this.#newBox(), (node, { box, name, title, fixed }, index) => {
      placeShape(Object.assign(node, { box, index, ariaLabel: title }), box, name ?? "");
      node.classList.toggle("fixed", !!fixed);
    });
    const ends = shapes.flatMap(({ line, title }, index) =>
      (line ? [0, 1] : []).map((end) => ({ index, end, point: line.slice(2 * end, 2 * end + 2), ariaLabel: `End ${end + 1} of the line in ${title}` })));
    showLines(this.#lines, shapes.map(({ line }) => line).filter(Boolean));
    sync(this.#ends, ends, ({ index, end }) => `${index} ${end}`, () => create("div", { className: "end", tabIndex: 0, role: "group" }), (node, end) => {
      Object.assign(Object.assign(node, end).style, { left: `${100 * end.point[0]}%`, top: `${100 * end.point[1]}%` });
    });
  }

  focus(index) {
    this.#boxes.children[index]?.focus();
  }

  #newBox() {
    const shape = Object.assign(newShape(), { tabIndex: 0, role: "group" });
    shape.append(create("i"));
    return shape;
  }

  // Returns what a step of so much to the right and down does to this part of the drawing.
  #mover(target, resizing) {
    const { box, index, point, end } = target;
    if (point) return ([right, down]) => this.owner.moveEnd(index, end, [point[0] + right, point[1] + down]);
    return box && ((step) => this.owner.move(index, (resizing ? resized : moved)(box, step)));
  }

  #point({ clientX, clientY }) {
    const { left, top, width, height } = this.stage.getBoundingClientRect();
    return [clamp((clientX - left) / width, 0, 1), clamp((clientY - top) / height, 0, 1)];
  }

  #press(event) {
    if (event.button || this.#drag) return;
    const target = event.target.closest("[tabindex]") ?? this.stage;
    this.#drag = { pointer: event.pointerId, from: this.#point(event), move: this.#mover(target, event.target.matches("i")) };
    this.stage.setPointerCapture(event.pointerId);
  }

  #follow(event) {
    if (event.pointerId !== this.#drag?.pointer) return;
    const { from, move } = this.#drag, step = this.#point(event).map((value, axis) => value - from[axis]);
    if (move) return move(step);
    placeShape(this.#sketch, (this.#drag.box = between(from, step)));
    this.#sketch.hidden = false;
  }

  #release(event) {
    if (event.pointerId !== this.#drag?.pointer) return;
    const { box } = this.#drag;
    this.#drag = null;
    this.#sketch.hidden = true;
    if (box && event.type === "pointerup" && Math.min(box[2], box[3]) >= SMALLEST) this.owner.add(box);
    this.owner.done?.();
  }

  #key(event) {
    const { key, target, shiftKey } = event;
    if (STEPS[key]) this.#mover(target, shiftKey)?.(STEPS[key]);
    else if (["Delete", "Backspace"].includes(key) && target.box) this.owner.remove(target.index);
    else return;
    event.preventDefault();
    this.owner.done?.();
  }
}
