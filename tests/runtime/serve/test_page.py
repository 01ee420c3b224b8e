"""The page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.rig import CHROMIUM, PATIENCE, Command, chromium, until

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
MARKUP = "<b>Äpfel</b>"
expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    page, errors, requests = browser.new_page(), [], []
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not errors
    assert all(url.removeprefix("blob:").startswith("http://127.0.0.1:") for url in requests)


@pytest.fixture(params=["filmed", "drawn"])
def object_video(request, tmp_path):
    if request.param == "filmed":
        return request.getfixturevalue("shared_data") / "videos" / "cup.mp4"
    from edge_cil.demo.belt import belt_frames, write_video

    write_video(tmp_path / "key.avi", (frame for frame in belt_frames(["key"] * 2) if frame.truth))
    return tmp_path / "key.avi"


def test_an_object_is_unknown_taught_renamed_forgotten_and_restored(page, good_model, object_video):
    with Command("run", good_model, "--source", object_video, "--loop", "--realtime", "--web", "0") as run:
        page.goto(run.link)
        label, record = page.locator("#label"), page.locator("#record")
        expect(label).to_have_text("Unknown")
        expect(page.get_by_alt_text("What the camera shows")).to_be_visible()

        page.get_by_label("Class name").fill("thing")
        record.hover()
        page.mouse.down()
        expect(page.locator("#burst img").nth(9)).to_be_attached()
        page.mouse.up()
        expect(page.locator("#report")).to_contain_text("thing:")
        expect(label).to_have_text("thing")

        rows = page.locator("#classes li")
        rows.filter(has_text="thing").get_by_role("button", name="Rename").click()
        page.keyboard.type(MARKUP)
        page.keyboard.press("Enter")
        expect(label).to_have_text(MARKUP)
        expect(rows.filter(has_text=MARKUP)).to_have_count(1)
        assert page.locator("b", has_text="Äpfel").count() == 0

        rows.filter(has_text=MARKUP).get_by_role("button", name="Forget").click()
        expect(rows.filter(has_text=MARKUP)).to_have_count(0)
        expect(label).to_have_text("Unknown")

        page.locator("#undo").click()
        expect(label).to_have_text(MARKUP)
        assert run.stop() == 0
        expect(page.locator("#camera")).to_have_text("Device offline")
        expect(label).not_to_have_text(MARKUP)


def test_on_a_phone_with_a_token_by_keyboard_and_from_the_queue(page, serve, good_model, photos):
    served = serve(good_model, photos / "extra/key/000.jpg", token="a-token-for-tests")
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(served.server.url)
    page.get_by_label("Token", exact=True).fill("a-token-for-tests")
    page.keyboard.press("Enter")

    long_name = "W" * 150
    page.get_by_label("Name for this group").fill(long_name)
    page.keyboard.press("Enter")
    expect(page.locator("#label")).to_have_text(long_name)
    expect(page.locator("#groups li")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    served.camera.show(photos / "extra/spring/000.jpg")
    expect(page.locator("#label")).not_to_have_text(long_name)
    page.get_by_label("Class name").fill("spring")
    page.keyboard.press("Tab")
    page.keyboard.down("Space")
    expect(page.locator("#burst img").nth(3)).to_be_attached()
    page.keyboard.up("Space")
    expect(page.locator("#report")).to_contain_text("spring: 1 photo added")  # a still picture counts once

    stage = page.locator("#stage")
    stage.scroll_into_view_if_needed()
    box = stage.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + box["height"] / 4)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + box["height"] / 2)
    page.mouse.up()
    region = until(lambda: served.stream.region)
    assert (region.x, region.y, region.width, region.height) == pytest.approx((0.25, 0.25, 0.5, 0.25), abs=0.01)
    stage.press("ArrowRight")
    until(lambda: served.stream.region.x > region.x)
    page.get_by_role("button", name="Whole frame").click()
    until(lambda: served.stream.region is None)

    served.camera.show(None)
    expect(page.locator("#curtain")).to_have_text("Camera lost")
    expect(page.locator("#record")).to_be_disabled()


def test_with_no_camera_photos_are_dropped_to_teach_and_to_classify(tmp_path, page, serve, good_model, photos):
    server = serve(good_model, token="a-token-for-tests").server
    page.goto(f"{server.url}#token={server.token}")
    expect(page.locator("#camera")).to_have_text("Uploads only")
    assert page.url == server.url

    page.get_by_label("Class name").fill("key")
    folder = shutil.copytree(photos / "extra/key", tmp_path / "keys/inner").parent
    (folder / "Thumbs.db").write_text("no photo")
    loose = shutil.move(folder / "inner/000.jpg", tmp_path / "loose.jpg")
    box, browser = page.locator("#teach").bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(folder), str(loose)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": data})
    expect(page.locator("#report")).to_contain_text("key: 6 photos added")
    page.locator("#try-file").set_input_files(photos / "test/key/000.jpg")
    expect(page.locator("#label")).to_have_text("key")
    page.locator("#try-file").set_input_files({"name": "empty.jpg", "mimeType": "image/jpeg", "buffer": b"x"})
    expect(page.locator("#toast")).to_contain_text("cannot read empty.jpg")
