"""The page, in a real browser. Any error on its console fails a test."""

import re
import shutil
from contextlib import closing

import numpy as np
import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

import edge_cil
from edge_cil.demo.belt import EMPTY, write_photos
from edge_cil_runtime.serve.server import WebServer
from tests.rig import CHROMIUM, FFMPEG, MEDIAMTX, PATIENCE, RtspCamera, chromium, crowded_pictures, running, until

pytestmark = [pytest.mark.workstation, pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")]
MARKUP, LONG_NAME, TOKEN = "<b>Äpfel</b>", "Arla-Ecological-Medium-Fat-Milk", "a-token-for-tests"
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "is_mobile": True}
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


def go(page, screen):
    page.get_by_role("navigation").get_by_role("link", name=screen).click()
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
    if page.viewport_size == PHONE["viewport"]:
        session = page.context.new_cdp_session(page)
        for kind, point in zip(["Start", "Move", "Move", "Move", "End"], [*path, None], strict=True):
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


@pytest.mark.parametrize("screens", [(DESKTOP, PHONE), (PHONE, DESKTOP)], ids=["desktop", "phone"])
def test_a_newcomer_does_each_job_while_a_colleague_watches(tmp_path, serve, visit, empty_model, photos, screens):
    write_photos(tmp_path, [EMPTY], 1)
    served = serve(empty_model, tmp_path / EMPTY / "000.jpg")
    page, other = (visit(served.server.url, screen) for screen in screens)
    report, label = page.locator("#report"), other.locator("#cameras .label")

    page.get_by_role("link", name="Mark where things will be").click()
    drag(page, page.locator("#setup .stage"), (0.05, 0.02), (0.95, 0.98))
    expect(page.locator("#saved")).to_have_text("Saved")
    assert tuple(vars(served.stream.region).values()) == pytest.approx((0.05, 0.02, 0.9, 0.96), abs=0.01)
    expect(other.locator("#cameras .regions .shape")).to_have_count(1)
    assert_readable(page)

    go(page, "Watch")
    page.get_by_role("link", name="Record the place with nothing").click()
    expect(page.locator("#record")).to_be_focused()
    page.keyboard.down("Space")
    expect(page.locator("#burst img").nth(3)).to_be_attached()
    page.keyboard.up("Space")
    expect(report).to_contain_text("empty: 1 photo added")  # a still picture counts once
    expect(label).to_have_text("empty")
    assert served.model.snapshot.empty_labels == {"empty"}

    (tmp_path / "notes.jpg").write_text("no photo")
    (tmp_path / "cut.jpg").write_bytes((photos / "extra/key/000.jpg").read_bytes()[:2000])
    files = [tmp_path / "notes.jpg", *sorted((photos / "extra/key").iterdir()), photos / "extra/spring/000.jpg"]
    page.get_by_label("Class name").fill("")
    page.locator("#add-files").set_input_files([*files, tmp_path / "cut.jpg"])
    expect(page.get_by_text("Type a name for it first.")).to_be_visible()
    page.keyboard.type(MARKUP)
    button(page, "Teach 9 photos").dblclick()
    expect(report).to_contain_text(re.compile(r"7 photos added.*notes\.jpg.*cut\.jpg"))
    assert served.model.snapshot.empty_labels == {"empty"}
    served.camera.show(photos / "extra/key/001.jpg")
    expect(label).to_have_text(MARKUP)
    assert page.locator("b", has_text="Äpfel").count() == 0

    go(other, "Photos")
    other.get_by_role("button", name=MARKUP).click()
    button(other, "Rename").press("Enter")
    other.keyboard.type(LONG_NAME)
    other.keyboard.press("Enter")
    expect(page.get_by_label("Class name")).to_have_value(LONG_NAME)
    expect(page.locator("#seeing")).to_have_text(LONG_NAME)
    expect(report).to_be_hidden()
    assert_readable(page)

    go(page, "Photos")
    assert_readable(page)
    page.get_by_role("button", name=f"{LONG_NAME} 7 photos · 1 suspect").click()
    tiles = page.locator("#gallery button")
    expect(tiles.first).to_contain_text("Unlike the others")
    tiles.first.press("Space")
    assert_readable(page)
    page.get_by_label("Class to move them to").fill("spring")
    page.keyboard.press("Enter")
    expect(other.locator("#gallery button")).to_have_count(6)
    expect(tiles).to_have_count(6)
    tiles.nth(0).click()
    tiles.nth(1).click()
    button(page, "Remove").dblclick()
    expect(tiles).to_have_count(4)
    assert names(served) == {"empty": 1, LONG_NAME: 4, "spring": 1}

    go(page, "History")
    change = page.locator("#changes li", has_text=f"rename {MARKUP}")
    expect(change).to_contain_text(served.model.store.device)
    assert_readable(page)
    change.get_by_role("button", name="Go back").press("Enter")
    expect(other.locator("#gallery button")).to_have_count(7)
    go(page, "Watch")
    expect(page.locator("#cameras .label")).to_have_text(LONG_NAME)
    assert_readable(page)


def test_undo_takes_back_only_what_it_names(serve, visit, good_model):
    served = serve(good_model)
    first, second = (visit(f"{served.server.url}#photos", screen, "409") for screen in (DESKTOP, PHONE))
    for page, name in ((first, "bolt"), (second, "gear")):
        page.get_by_role("button", name=name).click()
        button(page, "Forget").dblclick()
        expect(page.locator("#toast")).to_contain_text(f"Forgot {name}")
        first.locator("#toast-action").focus()  # so that its message stays
    first.keyboard.press("Enter")
    expect(first.locator("#toast")).to_contain_text("there is a newer change: forget gear")
    assert names(served).keys() == {"washer", "bracket", "fuse"}

    go(first, "History")
    for named in ("forget gear", "forget bolt", "bracket: removed, with 8 photos; fuse: removed"):
        expect(first.locator("#undo-row")).to_contain_text(named)
        expect(first.locator("#undo")).not_to_have_attribute("aria-busy", "true")
        first.locator("#undo").press("Enter")
    expect(second.locator("#classes li")).to_have_count(3)
    first.reload()
    for named in ("fuse: new", "forget bolt"):
        expect(first.locator("#redo-row")).to_contain_text(named)
        expect(first.locator("#redo")).not_to_have_attribute("aria-busy", "true")
        first.locator("#redo").click()
    expect(first.locator("#redo-row")).to_contain_text("forget gear")
    assert names(served).keys() == {"gear", "washer", "bracket", "fuse"}
    served.client.post("/api/classes/rename", json={"name": "fuse", "new_name": "plug"})
    expect(first.locator("#redo-row")).to_be_hidden()


def test_what_vanishes_before_it_is_loaded_is_no_error(serve, visit, good_model, photos):
    served = serve(good_model, photos / "extra/key/000.jpg")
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


def test_a_review_group_stays_as_it_was_when_typing_began(serve, visit, empty_model, photos, monkeypatch):
    monkeypatch.setattr("edge_cil_runtime.serve.review.ALIKE", -1)
    monkeypatch.setattr("edge_cil_runtime.sinks.uncertain.NEAR_DUPLICATE", 0.9999)
    keys = sorted((photos / "extra/key").iterdir())
    served = serve(empty_model, keys[0])
    page, other = (visit(f"{served.server.url}#teach", screen, "409") for screen in (PHONE, DESKTOP))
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
    expect(page.locator("#groups li", has_text="left out").locator(".strip button")).to_have_count(2)

    page.locator("#toast-action").focus()
    other.keyboard.press("Enter")
    expect(other.locator("#toast")).to_contain_text("already been taught, as 'key'")
    assert names(served) == {"key": 3}
    page.keyboard.press("Enter")
    expect(frames).to_have_count(6)
    assert names(served) == {}


def test_zones_and_a_line_are_drawn_and_items_are_counted_and_taught(serve, visit, empty_model):
    pictures = crowded_pictures()
    served = serve(empty_model, Image.fromarray(pictures[0]))
    page, other = visit(f"{served.server.url}#setup", DESKTOP), visit(served.server.url, PHONE)
    expect(page.locator("#setup .stage img")).to_be_visible()
    page.get_by_label("What to do here").select_option("many")
    button(page, "Add a line").press("Enter")
    page.get_by_label("End 2 of the line").press("ArrowRight")
    until(lambda: page.wait_for_timeout(50) or served.stream.zones[0].line == pytest.approx((0.5, 0, 0.52, 1)))
    expect(other.locator("#cameras .line")).to_have_count(1)

    def play(part):
        for picture in part:
            served.camera.show(picture)
            served.client.post("/api/trigger")

    play(pictures[: len(pictures) // 2])
    expect(other.locator("#cameras .objects .shape").first).to_be_visible()
    play(pictures[len(pictures) // 2 :])
    expect(other.locator("#cameras .label")).to_have_text("4 items")
    expect(other.locator("#items li")).to_have_count(4)
    assert_readable(other)
    other.locator("#items button").first.press("Enter")
    other.get_by_label("Name for this item").fill("gear")
    other.keyboard.press("Enter")
    expect(other.locator("#toast")).to_contain_text("gear: 1 photo added")
    other.once("dialog", lambda question: question.accept())
    button(other, "Count from zero").click()
    expect(other.locator("#cameras .label")).to_have_text("0 items")

    button(page, "Remove the line").click()
    page.get_by_label("What to do here").select_option("state")
    button(page, "Add a zone").press("Enter")
    page.keyboard.press("Shift+ArrowLeft")
    drag(page, page.locator("#setup .stage"), (0.7, 0.1), (0.9, 0.9))
    page.get_by_label("Zone name").last.fill(MARKUP)
    page.keyboard.press("Tab")
    expect(other.locator("#cameras h3")).to_have_text(["Zone 1", MARKUP])
    expect(page.locator("#saved")).to_have_text("Saved")
    again = served.model.stream(served.camera.source, adapt="off")
    assert [(zone.name, zone.zone.dwell) for zone in again.zones] == [("Zone 1", 2), (MARKUP, 2)]
    assert again.zones[0].zone.roi == pytest.approx((0.25, 0.25, 0.38, 0.4))


def test_boxes_are_drawn_and_then_found(serve, visit, empty_model, photos):
    served = serve(empty_model, photos / "extra/key/000.jpg")
    page = visit(f"{served.server.url}#teach", PHONE)
    expect(page.locator("#teach .stage img")).to_be_visible()
    button(page, "Draw boxes").click()
    drag(page, page.locator("#boxes .stage"), (0.25, 0.2), (0.75, 0.8))
    button(page, "Add a box").press("Enter")
    page.keyboard.press("Delete")
    page.get_by_label("Name for these boxes").fill("key")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("key: 1 box added")
    [cutout] = served.model.editor.read().log.find("key").cutouts.values()
    assert cutout.box == pytest.approx((0.25, 0.2, 0.75, 0.8), abs=0.01)
    expect(page.locator("#seeing")).to_contain_text("in view")


def test_good_parts_are_taught_and_a_reject_is_shown(tmp_path, serve, visit, empty_model, photos):
    part, random = Image.open(photos / "first/gear/000.jpg"), np.random.default_rng(0)
    for number in range(4):
        noisy = np.asarray(part) + random.normal(0, 2, (part.height, part.width, 1))
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{number}.png")
    served = serve(empty_model, tmp_path / "0.png")
    page = visit(f"{served.server.url}#teach", DESKTOP)
    page.get_by_label("Good parts").check()
    add_photos(page, "gear", sorted(tmp_path.glob("*.png")))
    expect(page.locator("#seeing")).to_contain_text("gear · Good")
    go(page, "Watch")
    ImageDraw.Draw(part).rectangle((200, 150, 240, 190), "red")
    served.camera.show(part)
    expect(page.locator("#cameras .verdict")).to_contain_text("Defect")
    page.locator("#rejects button").first.click()
    page.get_by_label("Name for this item").fill("gear")
    page.locator("#teach-item").click()
    expect(page.locator("#toast")).to_contain_text("gear: 1 photo added")
    expect(page.locator("#cameras .verdict")).to_contain_text("Good")


@pytest.mark.skipif(not (MEDIAMTX and FFMPEG), reason="mediamtx or ffmpeg is not installed")
def test_from_another_address_through_a_lost_camera_and_a_lost_device(tmp_path, visit, empty_model, video):
    with RtspCamera(tmp_path, video, fps=5) as camera, edge_cil.load(empty_model, budget_ms=1) as model:
        stream = model.stream(camera.url, adapt="off")
        with closing(WebServer("0", model, stream, token=TOKEN)) as server, running(stream):
            page = visit(server.url.replace("127.0.0.1", "device.test"), PHONE, "401|503|net::")
            page.get_by_label("Token", exact=True).fill("a-wrong-token")
            page.keyboard.press("Enter")
            expect(page.get_by_text("That token is not right")).to_be_in_viewport()
            page.keyboard.type(TOKEN)
            page.keyboard.press("Enter")
            expect(page.locator(".advice")).to_contain_text(re.compile(r"100% of answers.*A budget of \d+ ms"))
            assert "s3cret" not in page.content()

            go(page, "Teach")
            page.get_by_label("Class name").fill("part")
            page.keyboard.press("Tab")
            page.keyboard.down("Space")
            expect(page.locator("#burst img").nth(2)).to_be_attached()
            camera.kill()
            expect(page.locator("#report")).to_contain_text(re.compile("part: .* added.*ended early"))
            expect(page.locator("#teach .curtain")).to_have_text("Camera lost")
    page.mouse.wheel(0, 2000)
    expect(page.locator("#offline")).to_be_in_viewport()
    page.locator("#add-files").set_input_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"x"})
    expect(page.locator("#toast")).to_contain_text("The device does not answer")


def test_a_disk_that_cannot_be_written_loses_nothing(serve, visit, model, photos, break_disk, monkeypatch):
    served = serve(model, photos / "extra/key/000.jpg")
    page, cause = visit(f"{served.server.url}#setup", PHONE, "507"), break_disk()
    drag(page, page.locator("#setup .stage"), (0.4, 0.05), (0.6, 0.95))
    expect(page.locator("#not-kept")).to_contain_text("only until it restarts")
    assert served.stream.region.height == pytest.approx(0.9, abs=0.01)
    go(page, "Teach")
    page.get_by_label("Class name").fill("key")
    page.locator("#add-files").set_input_files(photos / "extra/key/001.jpg")
    expect(page.locator("#toast")).to_contain_text(f"The device cannot save this: {cause}.")
    monkeypatch.undo()
    button(page, "Teach 1 photo").click()
    expect(page.locator("#report")).to_contain_text("key: 1 photo added")


def test_with_no_camera_photos_are_dropped_to_teach_and_to_classify(tmp_path, serve, visit, good_model, photos):
    served = serve(good_model, token=TOKEN)
    page = visit(f"{served.server.url}#token={TOKEN}", DESKTOP, "400")
    expect(page.locator("#camera")).to_have_text("Uploads only")
    assert page.url == served.server.url

    go(page, "Teach")
    page.get_by_label("Class name").fill("key")
    folder = shutil.copytree(photos / "extra/key", tmp_path / "keys/inner").parent
    (folder / "Thumbs.db").write_text("no photo")
    loose = shutil.move(folder / "inner/000.jpg", tmp_path / "loose.jpg")
    box, session = page.locator("#lesson").bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder), str(loose)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": data})
    expect(page.locator("#report")).to_contain_text("key: 6 photos added")

    go(page, "Watch")
    page.locator("#try-file").set_input_files(photos / "test/key/000.jpg")
    expect(page.locator("#try .label")).to_have_text("key")
    served.model.rename("key", "Schlüssel")
    served.model.refresh()
    expect(page.locator("#try .label")).to_have_text("Schlüssel")
    page.locator("#try-file").set_input_files({"name": "empty.jpg", "mimeType": "image/jpeg", "buffer": b"x"})
    expect(page.locator("#toast")).to_contain_text("Cannot read empty.jpg")
