// Names come from users, so they only ever reach the page through textContent and attributes.

const PICTURE_MS = 80, RECORD_MS = 200, RETRY_MS = 1000, SILENCE_MS = 5000, TOAST_MS = 8000;
const TAP_MS = 400, TAPPED_FRAMES = 15, MOST_FRAMES = 100;
const PLOTTED = 150, SMALLEST_REGION = 0.04, NUDGE = 0.02;
const WHOLE = { x: 0, y: 0, width: 1, height: 1 };
const CAMERA = {
  live: ["Live", "good"],
  starting: ["Starting", "doubt"],
  lost: ["Camera lost", "bad"],
  stalled: ["No frames", "bad"],
  offline: ["Device offline", "bad"],
  uploads: ["Uploads only", "good"],
};

const $ = (id) => document.getElementById(id);
const clone = (id) => $(id).content.firstElementChild.cloneNode(true);
const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const percent = (share) => `${Math.round(100 * share)}%`;
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

let status = {};

function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function tone(node, name) {
  for (const one of ["good", "doubt", "bad"]) node.classList.toggle(one, one === name);
}

function fill(gauge, share) {
  gauge.firstElementChild.style.width = `${100 * share}%`;
  if (gauge.role) gauge.ariaValueNow = share;
}

function imageOf(blob, image = create("img", { alt: "" })) {
  const url = URL.createObjectURL(blob);
  image.onload = image.onerror = () => URL.revokeObjectURL(url);
  image.src = url;
  return image;
}

// Brings a list's rows in line with `items`. Rows that stay are left where they are, with their focus and typing.
function sync(list, items, keyOf, make, update, inOrder = false) {
  const rows = new Map([...list.children].map((row) => [row.key, row]));
  const keys = new Set(items.map(keyOf));
  for (const [key, row] of rows) if (!keys.has(key)) row.remove();
  items.forEach((item, index) => {
    const row = rows.get(keyOf(item)) ?? Object.assign(make(item), { key: keyOf(item) });
    if (inOrder ? list.children[index] !== row : !row.parentNode) list.insertBefore(row, inOrder ? list.children[index] : null);
    update?.(row, item);
  });
}

// Talking to the device

function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  localStorage.token = token;
  history.replaceState(null, "", location.pathname + location.search);
  $("login").close();
}

async function call(path, method = "GET", body = undefined, signal = undefined) {
  const headers = localStorage.token ? { Authorization: `Bearer ${localStorage.token}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`api/${path}${location.search}`, { method, headers, body, signal });
  if (response.status === 401 && !$("login").open) $("login").showModal();
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? response.statusText);
  return response;
}

const json = async (...request) => (await call(...request)).json();
const blob = async (path) => (await call(path, "GET", undefined, AbortSignal.timeout(SILENCE_MS))).blob();

let toastTimer;
function toast(text, kind, action, act) {
  const [message, button] = $("toast").children;
  message.textContent = text;
  Object.assign(button, { textContent: action ?? "", hidden: !action, onclick: act && reporting(act) });
  tone($("toast"), kind);
  $("toast").hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), TOAST_MS);
}

function reporting(work) {
  return (...values) => work(...values).catch((error) => toast(error.message, "bad"));
}

const GOOD_NEWS = /^(camera_back|broker_back|webhook_back|correction_)/;

// A hidden tab lets go, so that it costs the device nothing and holds none of the browser's few connections.
async function listen() {
  const connection = new AbortController();
  let watchdog;
  const expectNews = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
  };
  try {
    expectNews();
    const response = await call("events", "GET", undefined, connection.signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", chunk; !document.hidden && !(chunk = await reader.read()).done; ) {
      expectNews();
      const events = (rest + chunk.value).split("\n\n");
      rest = events.pop();
      const answers = [];
      for (const event of events) {
        const [, kind, data] = event.match(/^event: (\w+)\ndata: (.*)$/);
        const record = JSON.parse(data);
        if (kind === "status") showStatus(record);
        else if (kind === "notice") toast(record.message, GOOD_NEWS.test(record.event) ? "good" : "doubt");
        else if (kind === "answer" && record.camera === status.name && (record.zone ?? null) === status.zone) {
          answers.push(record);
        }
      }
      if (answers.length && status.camera === "live") showFrames(answers);
    }
  } finally {
    connection.abort();
  }
}

async function keepListening() {
  for (;;) {
    if (!document.hidden && !$("login").open) await listen().catch(() => {});
    status = {};
    showCamera(document.hidden ? "starting" : "offline");
    await sleep(RETRY_MS);
  }
}

async function keepWatching() {
  for (const picture = $("picture"); ; ) {
    const pause = sleep(PICTURE_MS);
    if (status.camera === "live") await blob("picture.jpg").then((jpeg) => showPicture(picture, jpeg)).catch(() => {});
    await pause;
  }
}

// Status

function showCamera(state) {
  const [text, kind] = CAMERA[state];
  write($("camera"), text);
  tone($("camera"), kind);
  $("record").disabled = state !== "live";
  $("curtain").hidden = kind === "good" && !$("picture").hidden;
  write($("curtain"), { uploads: "Drop a photo", live: "Waiting for a picture" }[state] ?? text);
  if (kind !== "good") showAnswer(null);
}

function showStatus(next) {
  const before = status;
  status = next;
  document.body.classList.toggle("uploads", !status.camera);
  showCamera(status.camera ?? "uploads");
  write($("about"), [status.model, status.source, status.engine].filter(Boolean).join("  ·  "));
  write($("change"), `Last change: ${status.change}`);
  $("undo").disabled = !status.can_undo;
  $("threshold").style.left = percent(status.threshold);
  if (status.revision !== before.revision) loadClasses().catch(() => (status.revision = null));
  if (!status.camera) return ($("stage").tabIndex = -1);
  if (status.review !== before.review) loadReview().catch(() => (status.review = null));
  if (!dragFrom && performance.now() > regionHeldUntil) showRegion(status.region);
  write($("adaptation"), status.adaptation);
  tone($("adaptation"), { adapting: "good", correcting: "good", frozen: "doubt", failed: "bad" }[status.adaptation]);
  write($("freeze"), status.adaptation === "frozen" ? "Resume" : "Freeze");
  $("freeze").disabled = $("reset").disabled = status.adaptation === "off";
  fill($("drift"), status.drift);
  write($("drift-value"), percent(status.drift));
}

$("freeze").onclick = reporting(() => call("adaptation/freeze", "POST", { frozen: status.adaptation !== "frozen" }));
$("reset").onclick = reporting(async () => {
  await call("adaptation/reset", "POST");
  toast("Adaptation is back at the stored model.");
});

// Answers

async function showPicture(picture, file) {
  await imageOf(file, picture).decode();
  $("stage").style.setProperty("--aspect", picture.naturalWidth / picture.naturalHeight);
  picture.hidden = false;
}

function showAnswer(answer) {
  write($("label"), answer ? (answer.label ?? "Unknown") : "–");
  tone($("answer"), answer && (answer.label === null ? "doubt" : "good"));
  fill($("familiarity"), answer?.familiarity ?? 0);
  write($("familiarity-value"), answer ? `familiarity ${answer.familiarity.toFixed(2)}` : "");
  const places = (answer?.top ?? []).slice(0, 5).map((candidate, place) => ({ ...candidate, place }));
  sync($("top"), places, ({ place }) => place, () => clone("candidate"), (row, { label, confidence }) => {
    const [name, gauge, figure] = row.children;
    write(name, label);
    fill(gauge, confidence);
    write(figure, percent(confidence));
  });
}

let recent = [];
function showFrames(answers) {
  showAnswer(answers.at(-1));
  if (recent.at(-1)?.frame > answers[0].frame) recent = [];
  recent = [...recent, ...answers].slice(-PLOTTED);
  const computed = recent.filter((one) => one.passes).map((one) => one.latency_ms).sort((a, b) => a - b);
  const top = 1.3 * (status.budget_ms ?? computed.at(-1) ?? 1);
  const y = (ms) => 100 - clamp((100 * ms) / top, 1.5, 100);
  const bars = (late) =>
    recent.map((one, n) => (!!one.missed === late ? `M${PLOTTED - recent.length + n} 100V${y(one.latency_ms)}h.65V100z` : ""));
  $("in-time").setAttribute("d", bars(false).join(""));
  $("late").setAttribute("d", bars(true).join(""));
  $("budget").setAttribute("d", `M0 ${y(top / 1.3)}H${PLOTTED}`);
  write($("budget-label"), status.budget_ms ? `${status.budget_ms} ms\nbudget` : `${(top / 1.3).toFixed(0)} ms`);
  const seconds = recent.at(-1).time - recent[0].time;
  const figures = [
    seconds > 0 && `${((recent.length - 1) / seconds).toFixed(0)} frames/s`,
    computed.length && `median ${computed[computed.length >> 1].toFixed(1)} ms`,
    status.budget_ms && `${status.frames.missed} of ${status.frames.answered} late`,
  ];
  write($("figures"), figures.filter(Boolean).join(" · "));
}

const classify = reporting(async ([file]) => {
  if (status.camera) return;
  const form = new FormData();
  form.append("image", file);
  showAnswer(await json("predict", "POST", form));
  await showPicture($("picture"), file).catch(() => ($("picture").hidden = true));
});

// The region

let region = null, dragFrom = null, regionHeldUntil = 0;

function showRegion(next) {
  region = next;
  $("region").hidden = $("whole").disabled = !region;
  if (!region) return;
  const { x, y, width, height } = region;
  Object.assign($("region").style, { left: `${100 * x}%`, top: `${100 * y}%`, width: `${100 * width}%`, height: `${100 * height}%` });
}

const setRegion = reporting(async (next) => {
  showRegion(next);
  regionHeldUntil = performance.now() + RETRY_MS; // a status that is on its way still has the old one
  await (next ? call("region", "PUT", next) : call("region", "DELETE"));
});

function pointOf(event) {
  const box = $("stage").getBoundingClientRect();
  return { x: clamp((event.clientX - box.left) / box.width, 0, 1), y: clamp((event.clientY - box.top) / box.height, 0, 1) };
}

function dragged(event) {
  const { x, y } = pointOf(event);
  return { x: Math.min(x, dragFrom.x), y: Math.min(y, dragFrom.y), width: Math.abs(x - dragFrom.x), height: Math.abs(y - dragFrom.y) };
}

Object.assign($("stage"), {
  onpointerdown(event) {
    if (event.button) return;
    dragFrom = pointOf(event);
    this.setPointerCapture(event.pointerId);
  },
  onpointermove(event) {
    if (dragFrom) showRegion(dragged(event));
  },
  onpointerup(event) {
    const box = dragFrom && dragged(event);
    if (box && Math.min(box.width, box.height) >= SMALLEST_REGION) setRegion(box);
    dragFrom = null;
  },
  onpointercancel: () => (dragFrom = null),
  onkeydown(event) {
    const step = { ArrowLeft: [-NUDGE, 0], ArrowRight: [NUDGE, 0], ArrowUp: [0, -NUDGE], ArrowDown: [0, NUDGE] }[event.key];
    if (!step) return;
    event.preventDefault();
    const { x, y, width, height } = region ?? WHOLE;
    setRegion(
      event.shiftKey
        ? { x, y, width: clamp(width + step[0], SMALLEST_REGION, 1 - x), height: clamp(height + step[1], SMALLEST_REGION, 1 - y) }
        : { x: clamp(x + step[0], 0, 1 - width), y: clamp(y + step[1], 0, 1 - height), width, height },
    );
  },
});
$("whole").onclick = () => setRegion(null);

// Teaching

function showReport(report) {
  const rivals = report.confusions.filter((one) => one.likely).map((one) => one.name);
  const lines = [
    `${report.name}: ${plural(report.added, "photo")} added, ${report.images} in all`,
    ...report.suspects.map((photo) => `Suspect photo: ${photo.source || photo.id} ${
      photo.looks_like ? `looks like ${photo.looks_like}` : "is unlike the others"}.`),
    report.accuracy_range && `Expect ${report.accuracy_range.join("% to ")}% of new photos to be recognised.`,
    rivals.length ? `Likely to be confused with ${rivals.join(", ")}.`
      : report.confusions.length && `No confusion is likely; the nearest class is ${report.confusions[0].name}.`,
    report.also_in.length && `Some of these photos are also in ${report.also_in.join(", ")}.`,
    report.old_classes_lose && `The other classes lose ${report.old_classes_lose} points to it.`,
    report.advice,
  ];
  $("report").replaceChildren(...lines.filter(Boolean).map((textContent) => create("p", { textContent })));
  tone($("report"), rivals.length || report.suspects.length || report.more_photos_would_help ? "doubt" : "good");
  $("report").hidden = false;
  offerUndo(lines[0], report.added > 0);
}

function chosenName() {
  const name = $("name").value.trim();
  if (name) return name;
  $("name").focus();
  throw new Error("Type the name of the class first.");
}

async function teach(name, photos, burst = false) {
  const form = new FormData();
  form.append("name", name);
  form.append("burst", burst);
  for (const photo of photos) form.append("images", photo);
  toast(`Teaching ${name}…`);
  showReport(await json("classes", "POST", form));
}

const teachPhotos = reporting((photos) => teach(chosenName(), photos));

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

// A tap records for a few seconds by itself, for those who cannot hold a button.
let recording = null;
const record = reporting(async () => {
  if (recording) return;
  const name = chosenName(), frames = [], button = $("record");
  recording = { since: performance.now(), until: MOST_FRAMES };
  button.classList.add("recording");
  $("burst").replaceChildren();
  try {
    do {
      const pause = sleep(RECORD_MS);
      frames.push(await blob("seen.png"));
      $("burst").prepend(imageOf(frames.at(-1)));
      $("burst").hidden = false;
      write(button, `Recording: ${plural(frames.length, "frame")}`);
      await pause;
    } while (frames.length < recording.until);
    button.classList.remove("recording");
    write(button, "Teaching…");
    await teach(name, frames, true);
  } finally {
    recording = null;
    button.classList.remove("recording");
    write(button, "Hold to record");
    $("burst").hidden = true;
  }
});

function release() {
  if (recording?.until === MOST_FRAMES) recording.until = performance.now() - recording.since < TAP_MS ? TAPPED_FRAMES : 0;
}

const presses = (event) => event.key === " " || event.key === "Enter";
Object.assign($("record"), {
  onpointerdown(event) {
    if (event.button || this.disabled) return;
    this.setPointerCapture(event.pointerId);
    record();
  },
  onkeydown(event) {
    if (!presses(event)) return;
    event.preventDefault();
    if (!event.repeat) record();
  },
  onkeyup(event) {
    if (!presses(event)) return;
    event.preventDefault();
    release();
  },
  onclick(event) {
    if (event.detail) return; // only a screen reader clicks with no pointer and no key
    record();
    release();
  },
  onpointerup: release,
  onpointercancel: release,
  onblur: release,
  oncontextmenu: (event) => event.preventDefault(),
});

for (const [card, button, input, take] of [["teach", "add", "add-files", teachPhotos], ["view", "try", "try-file", classify]]) {
  $(button).onclick = () => $(input).click();
  $(input).onchange = () => {
    if ($(input).files.length) take([...$(input).files]);
    $(input).value = "";
  };
  $(card).ondragover = () => $(card).classList.toggle("dropping", card === "teach" || !status.camera);
  $(card).ondragleave = () => $(card).classList.remove("dropping");
  $(card).ondrop = reporting(async (event) => {
    $(card).classList.remove("dropping");
    await take(await dropped(event.dataTransfer));
  });
}
document.ondragover = document.ondrop = (event) => event.preventDefault(); // else the browser leaves for the photo

// Classes

function offerUndo(text, changed = true) {
  toast(text, null, changed ? "Undo" : undefined, undo);
}

async function undo() {
  const { revision } = await json("status");
  await call("classes/undo", "POST");
  toast("The last change is undone.", null, "Redo", async () => {
    await call("classes/undo", "POST", { to: revision });
    offerUndo("The change is back.");
  });
}

function classRow({ name }) {
  const row = clone("class");
  const [label, input, , rename, forget] = row.children;
  const edit = (editing) => ([label.hidden, input.hidden, rename.textContent] = [editing, !editing, editing ? "Save" : "Rename"]);
  label.textContent = label.title = name;
  rename.ariaDescription = forget.ariaDescription = name;
  rename.onclick = reporting(async () => {
    if (input.hidden) {
      edit(true);
      input.value = name;
      input.focus();
      return input.select();
    }
    if (input.value !== name) {
      await call("classes/rename", "POST", { name, new_name: input.value });
      offerUndo(`Renamed ${name} to ${input.value}`);
    }
    edit(false);
  });
  input.onkeydown = (event) => {
    if (event.key === "Enter" && !event.isComposing) rename.click();
    if (event.key !== "Escape") return;
    edit(false);
    rename.focus();
  };
  forget.onclick = reporting(async () => {
    await call("classes/forget", "POST", { name });
    offerUndo(`Forgot ${name}`);
    $("undo").focus({ preventScroll: true });
  });
  return row;
}

async function loadClasses() {
  const classes = await json("classes");
  const showCount = (row, { images }) => write(row.querySelector(".images"), plural(images, "photo"));
  sync($("classes"), classes, ({ name }) => name, classRow, showCount, true);
  sync($("names"), classes, ({ name }) => name, ({ name }) => create("option", { value: name }));
  write($("class-count"), `${classes.length}`);
}

$("undo").onclick = reporting(undo);

// The review queue

function thumbnail(frame) {
  const button = create("button", { type: "button", ariaPressed: "true", ariaLabel: "Teach this frame too" });
  button.onclick = () => (button.ariaPressed = button.ariaPressed === "false");
  blob(`review/${frame}.jpg`).then((jpeg) => button.append(imageOf(jpeg)), () => button.remove());
  return button;
}

function groupRow() {
  const row = clone("group");
  const shown = () => [...row.querySelector(".strip").children];
  const dismiss = (buttons) => call("review/dismiss", "POST", { frames: buttons.map((button) => button.key) });
  row.querySelector(".dismiss").onclick = reporting(() => dismiss(shown()));
  row.querySelector("form").onsubmit = reporting(async (event) => {
    event.preventDefault();
    const [chosen, leftOut] = ["true", "false"].map((state) => shown().filter((button) => button.ariaPressed === state));
    if (!chosen.length) throw new Error("Choose at least one frame.");
    const name = row.querySelector("input").value;
    showReport(await json("review/teach", "POST", { name, frames: chosen.map((button) => button.key) }));
    await dismiss(leftOut);
  });
  return row;
}

async function loadReview() {
  const groups = await json("review");
  const inUse = $("groups").matches(":hover, :focus-within"); // nothing may move under a finger
  sync($("groups"), groups, ({ id }) => id, groupRow, (row, { frames, kind, nearest }) => {
    sync(row.querySelector(".strip"), frames, (frame) => frame, thumbnail);
    write(row.querySelector(".tag"), kind);
    tone(row.querySelector(".tag"), kind === "unknown" ? "doubt" : null);
    write(row.querySelector(".nearest"), nearest === null ? "" : `nearest: ${nearest}`);
  }, !inUse);
  write($("review-count"), groups.length ? `${groups.length}` : "");
  write($("review-help"), groups.length
    ? "Name a group to teach it. Tap frames to skip."
    : "Nothing to review. Unknown and doubtful frames gather here.");
}

$("login").firstElementChild.onsubmit = () => void (localStorage.token = $("token").value.trim());
onhashchange = takeToken;
takeToken();
keepListening();
keepWatching();
