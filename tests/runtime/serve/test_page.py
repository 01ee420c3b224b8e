"""The page, in a real browser. Any error on its console fails a test.

Most tests have two clients: a phone that is tapped, and a desktop that is mostly worked with the keys.
"""

import re
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

import edge_cil
from edge_cil.demo.belt import EMPTY, write_photos
from edge_cil_runtime.serve.class_routes import MAX_PHOTOS
from edge_cil_runtime.serve.server import WebServer
from tests.rig import (
    CHROMIUM,
    FFMPEG,
    MEDIAMTX,
    PATIENCE,
    RtspCamera,
    StandInCamera,
    chromium,
    crowded_pictures,
    running,
    until,
)

pytestmark = [pytest.mark.workstation, pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")]
MARKUP, LONG_NAME, TOKEN = "<b>Äpfel</b>", "Arla-Ecological-Medium-Fat-Milk", "a-token-for-tests"
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "is_mobile": True}
NO_PHOTO = {"name": "empty.jpg", "mimeType": "image/jpeg", "buffer": b"x"}
MAX_TABS = 60
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    # Under this name the server is another machine to the browser, and nothing listens on a network.
    with chromium("--host-resolver-rules=MAP device.test 127.0.0.1", "--no-proxy-server") as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a page. The browser itself logs each refused request, so a test says which refusals it causes."""
    pages, errors, requests = [], [], []

    def open_page(url, screen, refusals=None):
        def on_console(message):
            is_expected = refusals and re.match(f"Failed to load resource.*({refusals})", message.text)
            if message.type == "error" and not is_expected:
                errors.append((message.text, message.location))

        pages.append(page := browser.new_page(**screen, reduced_motion="reduce"))
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", on_console)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not errors
    assert all(re.match(r"data:|(blob:)?http://(127\.0\.0\.1|device\.test):", url) for url in requests)


@pytest.fixture
def visit_twice(serve, visit):
    """Serves a model, and returns that with a desktop's page and a phone's."""

    def start(folder, photo=None, screen="watch", refusals=None, fps=5):
        served = serve(folder, photo, fps=fps)
        return served, *(visit(f"{served.server.url}#{screen}", size, refusals) for size in (DESKTOP, PHONE))

    return start


@pytest.fixture(scope="module")
def blank(tmp_path_factory, real):
    folder = shutil.copytree(real, tmp_path_factory.mktemp("blank") / "model")
    with edge_cil.load(folder) as model:
        for entry in model.classes():
            model.forget(entry["name"])
        model.purge()
    return folder


@pytest.fixture
def empty_model(tmp_path, blank):
    return shutil.copytree(blank, tmp_path / "model")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True).locator("visible=true")


def is_phone(page):
    return page.viewport_size == PHONE["viewport"]


def tab_to(target, key="Tab"):
    """Fails unless the key alone reaches it."""
    element = target.element_handle()
    element.wait_for_element_state("visible")
    for _ in range(MAX_TABS):
        if element.evaluate("(one) => one === document.activeElement"):
            return
        target.page.keyboard.press(key)
    pytest.fail(f"{key} does not reach {target}")


def activate(target, key="Tab"):
    """With a finger on a phone, and else with the keys."""
    expect(target).to_be_enabled()
    if is_phone(target.page):
        return target.tap()
    tab_to(target, key)
    target.page.keyboard.press("Enter")


def drop(target, paths):
    box, session = target.bounding_box(), target.page.context.new_cdp_session(target.page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": data})


def go(page, screen):
    activate(page.get_by_role("navigation").get_by_role("link", name=screen), "Shift+Tab")
    expect(page.locator("nav [aria-current]")).to_contain_text(screen)


def names(served):
    return {entry["name"]: entry["images"] for entry in served.model.classes()}


def add_photos(page, name, files):
    page.get_by_label("Class name").fill(name)
    page.locator("#add-files").set_input_files(files)
    expect(page.locator("#report p").first).to_contain_text(f"{name}: ")


def drag(page, stage, start, end):
    """With a finger on a phone, and else with the mouse. The ends are fractions of the picture."""
    expect(stage.locator("img")).to_be_visible()
    stage.scroll_into_view_if_needed()
    box = stage.bounding_box()
    path = [
        {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in np.linspace(start, end, 4)
    ]
    if is_phone(page):
        session = page.context.new_cdp_session(page)
        for kind, point in zip(["Start", "Move", "Move", "Move", "End"], [*path, None], strict=True):
            if not point:  # a finger that is lifted while it moves is a fling, and the next tap would only stop that
                page.wait_for_timeout(150)
            session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": [point] if point else []})
    else:
        page.mouse.move(**path[0])
        page.mouse.down()
        page.mouse.move(**path[-1], steps=3)
        page.mouse.up()


def assert_readable(page):
    """Nothing sticks out sideways, no text is cut off, and no two controls overlap."""
    assert not page.evaluate("""() => {
        const shown = (query) => [...document.querySelectorAll(query)].filter((one) => one.checkVisibility());
        const cut = shown("html, main :is(p, h2, dt, span, button)")
            .filter((one) => !one.closest(".stage") && one.clientWidth && one.scrollWidth > one.clientWidth + 1);
        const controls = shown("main :is(button, input, select)").filter((one) => !one.closest("#selection"));
        const overlap = (a, b) => Math.min(a.right, b.right) > Math.max(a.left, b.left) + 1
            && Math.min(a.bottom, b.bottom) > Math.max(a.top, b.top) + 1;
        const boxes = controls.map((one) => one.getBoundingClientRect());
        const covered = controls.filter((_, n) => boxes.slice(0, n).some((other) => overlap(boxes[n], other)));
        return [...cut, ...covered].map((one) => one.outerHTML.slice(0, 100));
    }""")


def test_two_newcomers_take_the_first_steps_and_sort_photos(tmp_path, visit_twice, empty_model, photos):
    write_photos(tmp_path, [EMPTY], 1)
    served, desktop, phone = visit_twice(empty_model, tmp_path / EMPTY / "000.jpg")

    phone.get_by_role("link", name="Mark where things will be").tap()
    drag(phone, phone.locator("#setup .stage"), (0.05, 0.02), (0.95, 0.98))
    expect(phone.locator("#saved")).to_have_text("Saved")
    assert tuple(vars(served.stream.region).values()) == pytest.approx((0.05, 0.02, 0.9, 0.96), abs=0.01)
    expect(desktop.locator("#cameras .regions .shape")).to_have_count(1)
    assert_readable(phone)

    for page in (desktop, phone):
        activate(page.get_by_role("link", name="Record the place with nothing"))
        expect(page.locator("#record")).to_be_focused()
        for part in ("#teach .stage img", "#record"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
    desktop.keyboard.down("Space")
    expect(desktop.locator("#burst img").nth(3)).to_be_attached()
    desktop.keyboard.up("Space")
    expect(desktop.locator("#report")).to_contain_text("empty: 1 photo added")  # a still picture counts once
    expect(phone.locator("#seeing")).to_have_text("empty")
    expect(phone.locator("#steps .next")).to_contain_text("Name a thing")

    (tmp_path / "notes.jpg").write_text("no photo")
    (tmp_path / "cut.jpg").write_bytes((photos / "extra/key/000.jpg").read_bytes()[:2000])
    files = [tmp_path / "notes.jpg", *sorted((photos / "extra/key").iterdir()), photos / "extra/spring/000.jpg"]
    phone.get_by_label("Class name").fill("")
    phone.locator("#add-files").set_input_files([*files, tmp_path / "cut.jpg"])
    expect(phone.get_by_text("Type a name for it first.")).to_be_in_viewport()
    phone.keyboard.type(MARKUP)
    button(phone, "Teach 9 photos").dblclick()
    expect(phone.locator("#report")).to_contain_text("7 photos added")
    assert served.model.snapshot.empty_labels == {"empty"}  # the phone had "Nothing" chosen for the earlier name
    served.camera.show(photos / "extra/key/001.jpg")
    expect(desktop.locator("#seeing")).to_have_text(MARKUP)
    assert phone.locator("b", has_text="Äpfel").count() == 0

    go(desktop, "Photos")
    activate(desktop.get_by_role("button", name=MARKUP))
    activate(button(desktop, "Rename"))
    desktop.keyboard.type(f"{LONG_NAME}\n")
    expect(phone.get_by_label("Class name")).to_have_value(LONG_NAME)
    expect(phone.locator("#seeing")).to_have_text(LONG_NAME)
    expect(phone.locator("#report")).to_be_hidden()
    expect(phone.locator("#skipped")).to_contain_text(re.compile(r"notes\.jpg.*cut\.jpg"))
    assert_readable(phone)

    go(phone, "Photos")
    activate(phone.get_by_role("button", name=f"{LONG_NAME} 7 photos · 1 suspect"))
    galleries = [page.locator("#gallery button") for page in (desktop, phone)]
    for tiles in galleries:
        expect(tiles.first).to_contain_text("Unlike the others")
    galleries[1].first.tap()
    assert_readable(phone)
    phone.get_by_label("Class to move them to").fill("spring")
    button(phone, "Move").tap()
    expect(galleries[0]).to_have_count(6)
    expect(desktop.locator("#album-help")).to_contain_text("Choose photos")  # their order is now final
    activate(galleries[0].first)
    desktop.keyboard.press("ArrowRight")
    desktop.keyboard.press("Space")
    assert_readable(desktop)
    activate(button(desktop, "Remove"))
    expect(galleries[1]).to_have_count(4)
    assert names(served) == {"empty": 1, LONG_NAME: 4, "spring": 1}

    go(phone, "History")
    change = phone.locator("#changes li", has_text=f"rename {MARKUP}")
    expect(change).to_contain_text(served.model.store.device)
    assert_readable(phone)
    activate(change.get_by_role("button", name="Go back"))
    expect(galleries[0]).to_have_count(7)
    for page in (desktop, phone):
        go(page, "Watch")
        expect(page.locator("#cameras .label")).to_have_text(LONG_NAME)
        assert_readable(page)


def test_undo_takes_back_only_what_it_names(visit_twice, good_model):
    served, desktop, phone = visit_twice(good_model, screen="photos", refusals="409")
    for page, name in ((desktop, "bolt"), (phone, "gear")):
        page.get_by_role("button", name=name).click()
        button(page, "Forget").dblclick()
        expect(page.locator("#toast")).to_contain_text(f"Forgot {name}")
        desktop.locator("#toast-action").focus()  # so that its message stays
    desktop.keyboard.press("Enter")
    expect(desktop.locator("#toast")).to_contain_text("there is a newer change: forget gear")
    assert names(served).keys() == {"washer", "bracket", "fuse"}

    def take_step(page, step, named):
        expect(page.locator(f"#{step}-row")).to_contain_text(named)
        activate(page.locator(f"#{step}"))

    for page in (desktop, phone):
        go(page, "History")
    take_step(desktop, "undo", "forget gear")
    take_step(phone, "undo", "forget bolt")
    take_step(desktop, "undo", "bracket: removed, with 8 photos; fuse: removed")
    expect(desktop.locator("#redo-row")).to_contain_text("fuse: new")
    phone.reload()
    take_step(phone, "redo", "fuse: new")
    take_step(desktop, "redo", "forget bolt")
    expect(phone.locator("#redo-row")).to_contain_text("forget gear")
    assert names(served).keys() == {"gear", "washer", "bracket", "fuse"}

    go(desktop, "Photos")
    activate(desktop.get_by_role("button", name="fuse"))
    activate(button(desktop, "Rename"))
    desktop.keyboard.type("Gear\n")
    activate(button(desktop, "Merge them"), "Shift+Tab")
    expect(phone.locator("#undo-row")).to_contain_text("fuse: new, with 8 photos")
    expect(phone.locator("#redo-row")).to_be_hidden()
    assert names(served) == {"gear": 16, "washer": 8, "bracket": 8}


def test_a_review_group_stays_as_it_was_when_typing_began(visit_twice, empty_model, photos, monkeypatch):
    monkeypatch.setattr("edge_cil_runtime.serve.review.ALIKE", -1)
    monkeypatch.setattr("edge_cil_runtime.sinks.uncertain.NEAR_DUPLICATE", 0.9999)
    keys = sorted((photos / "extra/key").iterdir())
    served, other, page = visit_twice(empty_model, keys[0], "teach", "409")
    frames = page.locator("#groups .strip button")

    def show(number):
        served.camera.show(keys[number])
        served.client.post("/api/trigger")
        until(lambda: len(served.client.get("/api/review").json()[0]["frames"]) > number)

    for number in range(1, 5):
        show(number)
    expect(frames).to_have_count(5)
    frames.nth(0).tap()
    frames.nth(1).tap()
    page.get_by_label("Name for this group").fill("ke")
    show(5)
    expect(other.locator("#groups .strip button")).to_have_count(6)
    other.get_by_label("Name for this group").fill("lock")
    page.keyboard.type("y")
    assert_readable(page)
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("key: 3 photos added")
    page.locator("#toast-action").focus()  # so that its message stays
    expect(page.locator("#groups li", has_text="left out").locator(".strip button")).to_have_count(2)

    other.keyboard.press("Enter")
    expect(other.locator("#toast")).to_contain_text("already been taught, as 'key'")
    assert names(served) == {"key": 3}
    page.keyboard.press("Enter")
    expect(frames).to_have_count(6)
    assert names(served) == {}


def test_zones_and_a_line_are_drawn_and_items_are_counted_and_taught(visit_twice, empty_model):
    pictures = crowded_pictures()
    served, desktop, phone = visit_twice(empty_model, Image.fromarray(pictures[0]), "setup", fps=20)
    expect(phone.locator("#setup .stage img")).to_be_visible()
    phone.get_by_label("What to do here").select_option("many")
    activate(button(desktop, "Add a line"))
    tab_to(desktop.get_by_label("End 2 of the line"), "Shift+Tab")
    desktop.keyboard.press("ArrowRight")
    expect(phone.locator("#setup line")).to_have_attribute("x2", "0.52")
    assert served.stream.zones[0].line == pytest.approx((0.5, 0, 0.52, 1))

    def play(part):
        for picture in part:
            served.camera.show(picture)
            served.client.post("/api/trigger")

    go(desktop, "History")  # drawing the pictures would only slow the test down
    go(phone, "Watch")
    play(pictures[: len(pictures) // 2])
    expect(phone.locator("#cameras .objects .shape").first).to_be_visible()
    play(pictures[len(pictures) // 2 :])
    go(desktop, "Watch")
    for page, number, name in ((desktop, 0, "gear"), (phone, 1, "key")):
        expect(page.locator("#cameras .label")).to_have_text("4 items")
        expect(page.locator("#items li")).to_have_count(4)
        assert_readable(page)
        activate(page.locator("#items button").nth(number))
        page.get_by_label("Name for this item").fill(name)
        page.keyboard.press("Enter")
        expect(page.locator("#toast")).to_contain_text(f"{name}: 1 photo added")
    phone.once("dialog", lambda question: question.accept())
    button(phone, "Count from zero").tap()
    expect(desktop.locator("#cameras .label")).to_have_text("0 items")

    go(desktop, "Set up")
    activate(button(desktop, "Remove the line"))
    desktop.get_by_label("What to do here").select_option("state")
    activate(button(desktop, "Add a zone"))
    desktop.keyboard.press("Shift+ArrowLeft")
    drag(desktop, desktop.locator("#setup .stage"), (0.7, 0.1), (0.9, 0.9))
    desktop.get_by_label("Zone name").last.fill(MARKUP)
    desktop.keyboard.press("Tab")
    expect(phone.locator("#cameras h3")).to_have_text(["Zone 1", MARKUP])
    expect(desktop.locator("#saved")).to_have_text("Saved")
    again = served.model.stream(served.camera.source, adapt="off")
    assert [(zone.name, zone.zone.dwell) for zone in again.zones] == [("Zone 1", 2), (MARKUP, 2)]
    assert again.zones[0].zone.roi == pytest.approx((0.25, 0.25, 0.38, 0.4))


def test_boxes_are_drawn_and_then_found(visit_twice, empty_model, photos):
    served, desktop, phone = visit_twice(empty_model, photos / "extra/key/000.jpg", "teach")
    for page in (desktop, phone):
        expect(page.locator("#teach .stage img")).to_be_visible()
    button(phone, "Draw boxes").tap()
    drag(phone, phone.locator("#boxes .stage"), (0.25, 0.2), (0.75, 0.8))
    phone.get_by_label("Name for these boxes").fill("key")

    activate(button(desktop, "Draw boxes"))
    for key in ("Delete", "Shift+ArrowRight"):
        activate(button(desktop, "Add a box"))
        desktop.keyboard.press(key)
    expect(desktop.locator("#boxes .shape[tabindex]")).to_have_attribute("style", re.compile("width: 22"))

    button(phone, "Teach the boxes").tap()
    expect(phone.locator("#toast")).to_contain_text("key: 1 box added")
    [cutout] = served.model.editor.read().log.find("key").cutouts.values()
    assert cutout.box == pytest.approx((0.25, 0.2, 0.75, 0.8), abs=0.01)
    expect(desktop.locator("#seeing")).to_contain_text("in view")


def test_good_parts_are_taught_and_a_reject_is_shown(tmp_path, visit_twice, empty_model, photos):
    part, random = Image.open(photos / "first/gear/000.jpg"), np.random.default_rng(0)
    for number in range(4):
        noisy = np.asarray(part) + random.normal(0, 2, (part.height, part.width, 1))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{number}.png")
    served, desktop, phone = visit_twice(empty_model, tmp_path / "0.png")
    go(desktop, "Teach")
    desktop.get_by_label("Good parts").check()
    add_photos(desktop, "gear", sorted(tmp_path.glob("*.png")))
    expect(phone.locator("#cameras .verdict")).to_contain_text("Good")
    ImageDraw.Draw(part).rectangle((200, 150, 240, 190), "red")
    served.camera.show(part)
    expect(desktop.locator("#seeing")).to_contain_text("Defect")
    phone.locator("#rejects button").first.tap()
    phone.get_by_label("Name for this item").fill("gear")
    phone.locator("#teach-item").tap()
    expect(phone.locator("#toast")).to_contain_text("gear: 1 photo added")
    expect(desktop.locator("#seeing")).to_contain_text("gear · Good")
    assert_readable(phone)

    tab_to(desktop.get_by_label("Good parts"))
    for _ in range(2):
        desktop.keyboard.press("ArrowLeft")
    expect(desktop.locator("#kind-help")).to_contain_text("Teaching it as a thing ends that")
    desktop.locator("#add-files").set_input_files(photos / "first/gear/001.jpg")
    expect(phone.locator("#cameras .verdict")).to_be_empty()


def test_each_of_several_cameras_is_watched_frozen_and_taught_from(visit, model, photos):
    cameras = {name: StandInCamera(photos / f"test/{name}/000.jpg", 5) for name in ("gear", "fuse")}
    with edge_cil.load(model) as loaded, ExitStack() as stack:
        streams = [loaded.stream(replace(camera.source, name=name)) for name, camera in cameras.items()]
        server = stack.enter_context(closing(WebServer("0", loaded, *streams)))
        for stream in streams:
            stack.enter_context(running(stream))
        desktop, phone = pages = [stack.enter_context(visit(server.url, screen)) for screen in (DESKTOP, PHONE)]
        for page in pages:
            expect(page.locator("#cameras .label")).to_have_text(list(cameras))
            activate(page.locator("summary").last)
            assert_readable(page)
        activate(button(desktop, "Freeze"))
        expect(button(phone, "Resume")).to_be_visible()
        assert [stream.adaptation.state == "frozen" for stream in streams] == [False, True]
        activate(button(phone, "Resume"))
        expect(button(desktop, "Freeze")).to_be_visible()

        cameras["gear"].show(None)
        expect(desktop.locator("#cameras .pill")).to_have_text(["Camera lost", "Live"])
        go(phone, "Teach")
        phone.get_by_label("Camera and zone").select_option(label="fuse")
        expect(phone.locator("#seeing")).to_have_text("fuse")
        phone.get_by_label("Class name").fill("plug")
        phone.locator("#record").tap()
        expect(phone.locator("#report")).to_contain_text("plug: 1 photo added")
        assert [photo["source"] for photo in loaded.photos("plug")] == ["fuse"]


@pytest.mark.skipif(not (MEDIAMTX and FFMPEG), reason="mediamtx or ffmpeg is not installed")
def test_from_another_address_through_a_lost_camera_and_a_lost_device(tmp_path, visit, empty_model, video):
    with RtspCamera(tmp_path, video, fps=5) as camera, edge_cil.load(empty_model, budget_ms=1) as model:
        stream = model.stream(camera.url, adapt="off")
        with closing(WebServer("0", model, stream, token=TOKEN)) as server, running(stream):
            url = server.url.replace("127.0.0.1", "device.test")
            phone, desktop = visit(url, PHONE, "401|net::"), visit(f"{url}#token={TOKEN}", DESKTOP, "503|net::")
            phone.get_by_label("Token", exact=True).fill("a-wrong-token")
            phone.keyboard.press("Enter")
            expect(phone.get_by_text("That token is not right")).to_be_in_viewport()
            phone.keyboard.type(f"{TOKEN}\n")
            expect(phone.locator(".advice")).to_contain_text(re.compile(r"100% of answers.*A budget of \d+ ms"))
            assert "s3cret" not in phone.content() and desktop.url == url

            go(desktop, "Teach")
            desktop.get_by_label("Class name").fill("part")
            expect(desktop.locator("#record")).to_be_enabled()
            tab_to(desktop.locator("#record"))
            desktop.keyboard.down("Space")
            expect(desktop.locator("#burst img").nth(2)).to_be_attached()
            camera.kill()
            expect(desktop.locator("#report")).to_contain_text(re.compile("part: .* added.*ended early"))
            expect(phone.locator("#cameras .curtain")).to_have_text("Camera lost")
    phone.mouse.wheel(0, 2000)
    expect(phone.locator("#offline")).to_be_in_viewport()
    desktop.locator("#add-files").set_input_files(NO_PHOTO)
    expect(desktop.locator("#toast")).to_contain_text("The device does not answer")


def test_a_full_or_read_only_disk_loses_nothing(small_disk, visit_twice, model, photos):
    folder = shutil.copytree(model, small_disk.folder / "model")
    served, desktop, phone = visit_twice(folder, photos / "extra/key/000.jpg", "setup", "507")
    cases = [
        (phone, small_disk.full, "no space left on device", (0.1, 0.05), (0.3, 0.95)),
        (desktop, small_disk.read_only, "read-only file system", (0.6, 0.05), (0.9, 0.95)),
    ]
    for number, (page, broken, cause, start, end) in enumerate(cases, 1):
        with broken():
            drag(page, page.locator("#setup .stage"), start, end)
            expect(page.locator("#saved")).to_have_text("Not saved")
            expect(desktop.locator("#not-kept")).to_contain_text("only until it restarts")
            assert served.stream.region.x == pytest.approx(start[0], abs=0.01)
            go(page, "Teach")
            page.get_by_label("Class name").fill("key")
            page.locator("#add-files").set_input_files(photos / f"extra/key/00{number}.jpg")
            expect(page.locator("#toast")).to_contain_text(f"The device cannot save this: {cause}.")
        activate(button(page, "Teach 1 photo"))
        expect(page.locator("#report")).to_contain_text(f"key: 1 photo added, {number} in all")


def test_with_no_camera_photos_are_dropped_to_teach_and_to_classify(tmp_path, visit_twice, model, photos):
    served, desktop, phone = visit_twice(model, refusals="400")
    expect(phone.locator("#camera")).to_have_text("Uploads only")
    before = names(served)

    # They take three requests, and the last has no readable photo.
    folder, key = tmp_path / "keys/inner", (photos / "extra/key/000.jpg").read_bytes()
    folder.mkdir(parents=True)
    for number in range(MAX_PHOTOS):
        (folder / f"{number}.jpg").write_bytes(key if number == 0 else b"x")
    (folder / "Thumbs.db").write_text("no photo")
    shutil.copytree(folder, tmp_path / "more", copy_function=shutil.copyfile)
    shutil.copy(photos / "extra/key/001.jpg", tmp_path / "more/0.jpg")
    go(desktop, "Teach")
    desktop.get_by_label("Class name").fill("key")
    drop(desktop.locator("#lesson"), [folder.parent, tmp_path / "more", folder / "1.jpg"])
    expect(desktop.locator("#toast")).to_contain_text(
        re.compile(r"key: 2 photos added.*399 files could not", re.DOTALL)
    )
    desktop.locator("#toast-action").focus()  # so that its message stays

    phone.locator("#try-file").set_input_files(photos / "extra/key/000.jpg")
    expect(phone.locator("#try .label")).to_have_text("key")
    assert_readable(phone)
    desktop.keyboard.press("Enter")
    expect(phone.locator("#try .label")).not_to_have_text("key")
    assert names(served) == before
    phone.locator("#try-file").set_input_files(NO_PHOTO)
    expect(phone.locator("#toast")).to_contain_text("Cannot read empty.jpg")


def test_what_vanishes_before_it_is_loaded_is_no_error(serve, visit, model, photos):
    served = serve(model, photos / "extra/key/000.jpg")
    page = visit(served.server.url, DESKTOP)
    gone = ["photos/0123456789abcdef.jpg", "items/0.jpg", "review/0.jpg", "albums/0"]
    requests = [*([path, {}] for path in gone), ["albums", {"at": {"zone": "renamed"}}]]
    statuses = page.evaluate(
        """async (requests) => {
            const { call } = await import("./api.js");
            return Promise.all(requests.map((request) => call(...request).catch((error) => error.status)));
        }""",
        requests,
    )
    assert statuses == [404] * len(requests)
    assert {served.client.get(f"/api/{path}").status_code for path in gone} == {404}
