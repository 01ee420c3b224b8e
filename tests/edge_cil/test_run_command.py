import os
import resource
import shutil
import signal
import socket
import subprocess
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import edge_cil
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.video import annotate
from edge_cil_runtime.sinks.video_writer import VideoWriter
from tests.conftest import cli, json_lines
from tests.rig import CHROMIUM, PATIENCE, Command, chromium, free_port, http
from tests.videos import H264, PATTERN, ffmpeg, read_all, times_of

PLAIN = "--adapt", "off"  # these tests are of what surrounds the answers
LIVE = "--loop", "--realtime", *PLAIN


def frames_of(path):
    return [frame.picture for frame in read_all(path)[0]]


def test_records_and_an_annotated_video_with_names_outside_ascii_in_the_c_locale(tmp_path, real, video):
    model, clip = shutil.copytree(real, tmp_path / "Maß"), shutil.copy(video, tmp_path / "Bänder りんご.avi")
    with edge_cil.load(model) as loaded:
        loaded.rename("gear", "A\u0308pfel")
        loaded.rename("fuse", "りんご a/b")
    records, film, env = tmp_path / "nëu/out.jsonl", tmp_path / "nëu/Äpfel.mp4", os.environ | {"LC_ALL": "C"}
    cli("run", model, "--source", clip, "--jsonl", records, "--save-video", film, *PLAIN, env=env)
    lines = json_lines(records.read_text())
    assert [line["frame"] for line in lines] == list(range(48))
    assert {"source", "label", "confidence", "top", "passes", "latency_ms", "revision", "time", "age_ms"} <= {*lines[0]}
    assert (lines[12]["label"], lines[36]["label"], lines[0]["source"]) == ("Äpfel", "りんご a/b", str(clip))
    annotated, original = frames_of(film), frames_of(video)
    difference = np.abs(annotated[12].astype(int) - original[12])
    assert len(annotated) == 48 and difference[:40].mean() > 20 and difference[60:].mean() < 5
    assert "\tりんご a/b\t" in cli("run", model, "--source", clip, *PLAIN, env=env, encoding="utf-8").stdout


def test_the_overlay_has_glyphs_for_names_outside_ascii():
    if not (shutil.which("fc-list") and subprocess.check_output(["fc-list", ":lang=ja"])):
        pytest.skip("no Japanese font is installed")
    names = "りんご", "みかん", "Ä", "Ö"  # missing glyphs would all be the same box
    drawn = {
        annotate(Image.new("RGB", (480, 360)), Result("", name, 1, [], 1, 1, 1, 1, answer=None)).tobytes()
        for name in names
    }
    assert len(drawn) == len(names)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_records_come_as_it_goes_and_a_signal_leaves_whole_files(tmp_path, exported, video, number):
    records, film = tmp_path / "out.jsonl", tmp_path / "out.mp4"
    with Command("run", exported, "--source", video, *LIVE, "--jsonl", records, "--save-video", film) as run:
        run.until(lambda: records.exists() and records.read_text().count("\n") >= 3)
        assert run.stop(number) == 0
    answers = [line for line in json_lines(records.read_text()) if "label" in line]
    assert f"{len(answers)} frames" in run.log[-1] and len(frames_of(film)) >= 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_whose_source_is_still_opening(exported, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(PATIENCE)
        url = f"rtsp://127.0.0.1:{silent.getsockname()[1]}/"
        with Command("run", exported, "--source", url) as run, silent.accept()[0]:
            assert run.stop(number) == 0
    assert not any("cannot open" in line for line in run.log)


def test_a_signal_ends_a_run_whose_output_is_still_opening(tmp_path, exported, video):
    os.mkfifo(pipe := tmp_path / "pipe")
    with Command("run", exported, "--source", video, "--jsonl", pipe, "--web", "0", *PLAIN) as run:
        assert run.link and run.stop() == 0


def test_output_that_nobody_reads_does_not_stall_a_live_run(exported, photos):
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    os.write(write_end, bytes(2**20))
    os.set_blocking(write_end, True)
    with Command("run", exported, "--source", photos / "test", *LIVE, "--web", "0", stdout=write_end) as run:
        with http(run.link) as client:
            run.until(lambda: client.get("/api/status").json()["frames"]["answered"] > 10)
        assert run.stop() == 0
    os.close(read_end), os.close(write_end)


def test_a_file_that_cannot_grow_is_named_and_holds_whole_lines(tmp_path, model, video):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    records = tmp_path / "out.jsonl"
    arguments = "--source", video, "--backend", "onnxruntime", "--jsonl", records, *PLAIN
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    assert f"cannot write {records}" in cli("run", model, *arguments, status=1, preexec_fn=limit, env=env).stderr
    assert len(json_lines(records.read_text())) > 3


def test_a_full_disk_under_a_live_video_is_an_event_at_once_and_status_1(tmp_path, exported, video):
    (film := tmp_path / "out.mp4").symlink_to("/dev/full")
    with Command("run", exported, "--source", video, *LIVE, "--jsonl", "-", "--save-video", film) as run:
        run.until(lambda: any(record.get("event") == "sink_failed" for record in run.records()[:-3]))
        assert run.stop() == 1
    assert f"cannot write {film}: No space left" in run.log[-1]


def test_a_cut_off_video_is_answered_as_far_as_it_goes_and_named(tmp_path, exported, video):
    cut = tmp_path / "cut.avi"
    cut.write_bytes(video.read_bytes()[: video.stat().st_size // 3])
    result = cli("run", exported, "--source", cut, "--jsonl", "-", *PLAIN, status=1)
    lines = json_lines(result.stdout)
    assert 10 < sum("label" in line for line in lines) < 20 and f"{cut}: it is cut short" in result.stderr
    assert [line["event"] for line in lines if "event" in line] == ["unreadable"]


def test_a_saved_video_keeps_the_times_and_aspect_of_its_source(tmp_path, exported):
    uneven = f"{PATTERN} -t 3 -vf select=lt(n\\,6)+not(mod(n\\,40)),setsar=3/2 -vsync vfr {H264}"
    source, film = ffmpeg(uneven, tmp_path / "uneven.mp4"), tmp_path / "\udcc4pfel.mp4"
    cli("run", exported, "--source", source, "--save-video", film, *PLAIN)
    assert times_of(film) == pytest.approx(times_of(source), abs=1e-3) and frames_of(film)[0].shape == (64, 144, 3)


@pytest.mark.workstation
@pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
def test_a_browser_plays_a_saved_video(tmp_path):
    with closing(VideoWriter(tmp_path / "out.mp4", 25)) as writer:
        for number in range(20):
            writer.write(np.full((48, 64, 3), number, np.uint8), number / 25)
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "out.mp4").as_uri())
        page.wait_for_function("document.querySelector('video').readyState >= 2")
        assert page.eval_on_selector("video", "video => [video.videoWidth, video.duration]") == [64, 0.8]


@pytest.mark.parametrize(
    "arguments, status, words",
    [
        ("--camera 63", 1, "cannot open camera 63"),
        ("--source missing.mp4", 1, "missing.mp4: no such file"),
        ("--source notes.mp4", 1, "cannot read notes.mp4"),
        ("--source belt.avi --jsonl belt.avi", 1, "destroy"),
        ("--source belt.avi --jsonl kept.jsonl --save-video out.txt", 1, ".mp4"),
        ("--source belt.avi --jsonl kept.jsonl --mqtt hub", 1, "mqtt[s]://"),
        ("--web 0 --jsonl kept.jsonl", 2, "--jsonl needs"),
        ("--source belt.avi --source notes.mp4", 2, "--source is given 2 times"),
        ("--source belt.avi --roi 0,0,1,1 --roi 0,0,0.5,1", 2, "--roi is given 2 times"),
        ("--camera --camera 1", 2, "--camera is given 2 times"),
        ("--source belt.avi --jsonl a --jsonl b", 2, "--jsonl is given 2 times"),
        ("", 2, "--camera or --source"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(tmp_path, exported, video, arguments, status, words):
    shutil.copy(video, tmp_path / "belt.avi")
    for name in ("notes.mp4", "kept.jsonl"):
        (tmp_path / name).write_text("text")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    lines = cli("run", exported, *arguments.split(), status=status, cwd=tmp_path).stderr.splitlines()
    assert words in lines[-1] and (status == 2 or len(lines) == 1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_old_records_outlast_a_refused_region_and_give_way_to_new_ones(tmp_path, exported, video):
    records = tmp_path / "records.jsonl"
    records.write_text("old\n")
    no_broker = "--mqtt", f"mqtt://127.0.0.1:{free_port()}"  # its event comes before the first frame
    arguments = "run", exported, "--source", video, "--jsonl", records, *no_broker, *PLAIN
    for pace in ("--realtime", "--no-realtime"):
        assert "900,0,90,90" in cli(*arguments, pace, "--roi", "900,0,90,90", status=1).stderr
        assert records.read_text() == "old\n"
    assert "did not take" in cli(*arguments, status=1).stderr
    event, *answers = json_lines(records.read_text())
    assert event["event"] == "broker_lost" and [record["frame"] for record in answers] == list(range(48))


def test_uncertain_frames_are_saved_once_each_and_up_to_the_cap(tmp_path, real, photos):
    source, kept = tmp_path / "source", tmp_path / "kept"
    source.mkdir()
    for number, part in enumerate(("gear", "key", "key", "fuse", "spring")):
        shutil.copy(photos / f"test/{part}/000.jpg", source / f"{number}.jpg")
    cli("run", real, "--source", source, "--save-uncertain", kept)
    saved = sorted(kept.iterdir())
    assert [path.name.split("-", 2)[2] for path in saved] == ["0000001-unknown.jpg", "0000004-unknown.jpg"]
    assert Image.open(saved[0]).size == (480, 360)
    cap = (sum(path.stat().st_size for path in saved) + 100) / 1e6
    assert "at its cap" in cli("run", real, "--source", source, "--save-uncertain", kept, "--uncertain-mb", cap).stderr
    assert sorted(kept.iterdir()) == saved


def test_the_web_demo_uses_a_finished_model_again(tmp_path, real):
    shutil.copytree(real, tmp_path / "model")
    (tmp_path / ".edge-cil-demo").touch()
    with Command("demo", "--out", tmp_path, "--web", "0") as demo, http(demo.link) as client:
        demo.until(lambda: client.post("/api/trigger").json().get("label") == "gear")
        assert len(client.get("/api/classes").json()) == 5
        assert demo.stop(signal.SIGINT) == 0
    assert "synthetic" in demo.output[0]
