import os
import struct
import threading
from itertools import islice

import numpy as np
import pytest

from edge_cil import EdgeCilError
from edge_cil_runtime.sources.opening import looped, open_source
from tests.videos import H264, PATTERN, ffmpeg, ffprobe, first_picture_in_a_player, read_all, times_of

MJPEG = "-c:v mjpeg -pix_fmt yuvj420p"


def zero_frames(path, numbers, header=0):
    packets, data = ffprobe(path, "packet=pos,size")["packets"], bytearray(path.read_bytes())
    for number in numbers:
        start, size = int(packets[number]["pos"]), int(packets[number]["size"])
        data[start - header : start + size] = bytes(size + header)
    path.write_bytes(data)


@pytest.mark.parametrize("suffix", ["avi", "mov"])
@pytest.mark.parametrize(
    ("zeroed", "named"),
    [([125], ["frame 125 is"]), ([0, 7, 8, 9, 149], ["frame 0 is", "frames 7 to 9 are", "frame 149 is"])],
)
def test_damaged_frames_are_skipped_and_named(tmp_path, suffix, zeroed, named):
    path = ffmpeg(f"{PATTERN} -t 5 {MJPEG}", tmp_path / f"clip.{suffix}")
    zero_frames(path, zeroed)
    frames, events = read_all(path)
    assert [frame.index for frame in frames] == [number for number in range(150) if number not in zeroed]
    assert frames[-1].time - frames[0].time == pytest.approx((frames[-1].index - frames[0].index) / 30, abs=1e-3)
    assert [event.message for event in events] == [f"cannot read all of {path}: {one} damaged" for one in named]


@pytest.mark.parametrize(("name", "codec", "header"), [("clip.avi", MJPEG, 8), ("clip.mp4", f"{H264} -g 15", 0)])
def test_reading_goes_on_after_other_kinds_of_damage(tmp_path, name, codec, header):
    path = ffmpeg(f"{PATTERN} -t 5 {codec}", tmp_path / name)
    zero_frames(path, [125], header)
    frames, events = read_all(path)
    assert 140 <= len(frames) <= 149 and frames[-1].time > 4.9
    assert {event.kind for event in events} == {"unreadable"}


def test_frames_that_are_lost_with_the_first_key_frame_are_named(tmp_path):
    path = ffmpeg(f"{PATTERN} -t 2 {H264} -g 20 -sc_threshold 0", tmp_path / "clip.mp4")
    zero_frames(path, [0])
    frames, [event] = read_all(path)
    assert [frame.index for frame in frames] == list(range(20, 60)) and "frames 0 to 19 are damaged" in event.message


@pytest.mark.parametrize(
    ("name", "options"), [("clip.avi", MJPEG), ("clip.mp4", f"{H264} -movflags faststart"), ("clip.mkv", H264)]
)
def test_a_file_that_is_cut_short_is_read_as_far_as_it_goes(tmp_path, name, options):
    path = ffmpeg(f"{PATTERN} -t 5 {options}", tmp_path / name)
    os.truncate(path, path.stat().st_size // 2)
    frames, events = read_all(path)
    assert 50 < len(frames) < 90 and "cut short" in events[-1].message


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trimmed.mp4", "-ss 2 -i {} -c copy"),
        ("both-ends.mp4", "-ss 1.3 -i {} -t 1.5 -c copy"),
        ("trimmed.mkv", "-ss 2 -i {} -c copy"),
        ("long-sound.mkv", "-i {} -f lavfi -i sine=d=9:r=8000 -c:v copy -c:a pcm_s16le"),
        ("long-sound.mp4", "-i {} -f lavfi -i sine=d=9:r=8000 -c:v copy"),
        ("between-key-frames.ts", "-i {} -ss 1 -c copy -copyinkf"),
        ("fragments.mp4", "-i {} -c copy -movflags frag_keyframe+empty_moov"),
        ("variable.mp4", f"-i {{}} -vf select=lt(n\\,9)+not(mod(n\\,40)) -vsync vfr {H264}"),
        ("variable.avi", f"-i {{}} -vf select=lt(n\\,9)+not(mod(n\\,40)) -vsync vfr {MJPEG}"),
        ("clip.webm", "-i {} -t 1 -c:v libvpx -deadline realtime"),
        ("clip.flv", "-i {} -c copy"),
        ("caf\udce9: 100%d.mkv", "-i {} -c copy -metadata title=caf\udce9"),
    ],
)
def test_an_intact_file_gives_a_players_frames_and_times(tmp_path, name, options):
    plain = ffmpeg(f"{PATTERN} -t 5 {H264} -g 90", tmp_path / "plain.mp4")
    path = ffmpeg(options.format(plain), tmp_path / name)
    frames, events = read_all(path)
    assert not events and [frame.time for frame in frames] == pytest.approx(times_of(path), abs=1e-3)
    assert [frame.index for frame in frames] == list(range(len(frames)))


@pytest.mark.parametrize(("name", "copies"), [("b-frames.avi", 1), ("raw.h264", 1), ("joined.ts", 2)])
def test_time_runs_evenly_where_timestamps_are_missing_or_start_again(tmp_path, name, copies):
    path = ffmpeg(f"{PATTERN} -t 2 {H264}", tmp_path / name)
    path.write_bytes(path.read_bytes() * copies)
    frames, events = read_all(path)
    assert not events and [frame.time for frame in frames] == pytest.approx(np.arange(60 * copies) / 30, abs=1e-3)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_each_rotation_and_mirror_is_shown_as_a_player_does(tmp_path, swap, signs):
    path = ffmpeg(f"-f lavfi -i testsrc2=s=90x62 -vf setsar=2 -frames:v 2 {H264}", tmp_path / "phone.mp4")
    data, (x, y) = bytearray(path.read_bytes()), (sign << 16 for sign in signs)
    corner = (0, x, 0, y, 0) if swap else (x, 0, 0, 0, y)
    struct.pack_into(">9i", data, data.index(b"tkhd") + 44, *corner, 0, 0, 0, 1 << 30)
    path.write_bytes(data)
    frames, _ = read_all(path)
    assert np.abs(frames[0].picture - first_picture_in_a_player(path)).mean() < 3
    assert frames[1].picture.flags.c_contiguous and open_source(path, 30).pixel_aspect == (0.5 if swap else 2)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("levels", ["tv", "pc"])
@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc"])
def test_colours_follow_the_matrix_and_range(tmp_path, matrix, levels, pixels):
    convert = f"format=rgb24,scale=out_color_matrix={matrix.removesuffix('nc')}:out_range={levels},format={pixels}"
    tags = f"-colorspace {matrix} -color_range {levels}"
    path = ffmpeg(f"-f lavfi -i color=0x28C83C:s=64x48,{convert} -frames:v 1 {tags} -c:v ffv1", tmp_path / "green.mkv")
    [frame], _ = read_all(path)
    assert np.abs(frame.picture - np.array([0x28, 0xC8, 0x3C])).max() <= 4


def test_hdr_video_keeps_its_colours(tmp_path):
    to_hlg = "zscale=tin=bt709:pin=bt709:min=gbr:rin=full:t=arib-std-b67:p=bt2020:m=bt2020nc:r=tv:npl=203"
    drawing = f"-f lavfi -i color=0xC8783C:s=64x48,format=gbrp,{to_hlg},format=yuv420p10le -frames:v 3 -c:v libx264"
    tags = "-color_trc arib-std-b67 -color_primaries bt2020 -colorspace bt2020nc"
    frames, _ = read_all(ffmpeg(f"{drawing} {tags}", tmp_path / "phone.mov"))
    assert len(frames) == 3 and np.abs(frames[2].picture - np.array([0xC8, 0x78, 0x3C])).max() <= 12  # 50 if ignored


def test_what_is_not_a_video_is_named(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("some words\n" * 500)
    ffmpeg("-f lavfi -i sine=d=1", tmp_path / "sound.wav")
    os.truncate(ffmpeg(f"{PATTERN} -t 1 {H264}", tmp_path / "no-index.mp4"), 2000)
    zero_frames(ffmpeg(f"{PATTERN} -frames:v 2 {MJPEG}", tmp_path / "zeros.avi"), [0, 1])
    for path in tmp_path.iterdir():
        with pytest.raises(EdgeCilError, match=f"cannot read {path}: it (is damaged|contains no video)"):
            open_source(path, 30)


def test_a_looped_video_counts_on(tmp_path):
    path = ffmpeg(f"{PATTERN} -t 1 {H264}", tmp_path / "clip.mp4")
    frames = list(islice(looped(str(path), 10).read(threading.Event()), 70))
    assert [(one.index, one.time) for one in frames] == [(n, pytest.approx(n / 30, abs=1e-3)) for n in range(70)]
    assert np.array_equal(frames[0].picture, frames[60].picture)
