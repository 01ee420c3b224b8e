"""What the demo does, step by step, through the public API."""

import math
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

import edge_cil
from edge_cil.demo.belt import (
    DAMAGED,
    EMPTY,
    FPS,
    FRAMES_PER_PART,
    belt_frames,
    crowded_belt,
    write_photos,
    write_video,
)
from edge_cil.evaluation import cost
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.results import Result
from edge_cil_runtime.sinks.base import Background
from edge_cil_runtime.sinks.video import AnnotatedVideo

OLD = (EMPTY, "gear", "washer", "nut", "bolt")
NEW = ("spring", "bracket", "fuse")
UNTAUGHT = "key"
CROWD = ("gear", "nut", "washer", "gear", "bracket", UNTAUGHT, "nut", "gear", "fuse", "washer")
INSPECTED = ("gear", "gear", "nut", DAMAGED + "gear", "gear", "washer")
PHOTOS = 14
EPOCHS = 2
BUDGET_PASSES = 3
DIM = 0.12
MARKER = ".edge-cil-demo"


def build_model(out: Path, backbone: str) -> Path:
    """Learn the belt's parts in two tasks, and export."""
    if any(out.glob("*")) and not (out / MARKER).exists():
        raise EdgeCilError(f"{out} holds other files; name a new folder with --out")
    require("timm", "train")
    model = out / "model"
    _spare_if_changed(model)
    for made in (model, out / "photos"):
        shutil.rmtree(made, ignore_errors=True)
    out.mkdir(parents=True, exist_ok=True)
    (out / MARKER).touch()
    click.echo("The belt and its parts are synthetic: they are drawn here. The backbone is a real pretrained ViT.")
    for number, names in enumerate((OLD, NEW), 1):
        click.echo(f"Task {number}: learning {', '.join(names)} from {PHOTOS} photos each.")
        write_photos(out / "photos" / f"task{number}", names, PHOTOS)
        options: dict[str, Any] = {"backbone": backbone} if number == 1 else {}
        edge_cil.train(model, out / "photos" / f"task{number}", tasks=1, epochs=EPOCHS, batch_size=8, **options)
    edge_cil.export(model, target="onnxruntime")  # it runs everywhere, and is the quickest to export
    return model


def _spare_if_changed(model: Path) -> None:
    """Move aside a model that holds anything but what the demo put there."""
    store = Store(model)
    held = {(entry.name, entry.images) for entry in store.manifest().classes} if store.exists() else set()
    if held - {(name, PHOTOS) for name in OLD + NEW}:
        kept = next(path for number in count(1) if not (path := model.with_name(f"model-{number}")).exists())
        click.echo(f"{model} has been taught since the last demo, so it is kept as {model.rename(kept)}.")


def fitting_budget(model: Path) -> int:
    with edge_cil.load(model) as loaded:
        single = sorted(loaded.predict(frame.picture).latency_ms for frame in belt_frames([EMPTY]))
    return math.ceil(BUDGET_PASSES * single[len(single) // 2])


def run_belt(model: Path, out: Path) -> None:
    budget = fitting_budget(model)
    parts = [*OLD[1:3], NEW[0], EMPTY, *OLD[3:], *NEW[1:], UNTAUGHT]
    truth = write_video(out / "belt.avi", belt_frames(parts))
    with edge_cil.load(model, budget_ms=budget) as loaded:
        backend = loaded.snapshot.encoder
        click.echo(
            f"Running the belt at {FPS} frames/s on {backend.name} {backend.precision}, within {budget} ms a frame."
        )
        stream = loaded.stream(out / "belt.avi", realtime=True)
        answers = list(stream)
    latency = cost([answer for answer in answers if answer.passes])["latency_ms"]
    click.echo(f"  old classes  {_accuracy(answers, truth, OLD)}")
    click.echo(f"  new classes  {_accuracy(answers, truth, NEW)}")
    click.echo(f"  a part that was never taught, called unknown  {_accuracy(answers, truth, [UNTAUGHT])}")
    click.echo(
        f"  latency  p50 {latency['p50']:.1f} ms, p95 {latency['p95']:.1f} ms; {stream.counts['missed']} frames missed"
    )


def count_parts(model: Path, out: Path) -> None:
    write_video(out / "belt-crowded.avi", crowded_belt(CROWD))
    click.echo(f"Now {len(CROWD)} parts pass, up to six at once, and each is counted as it crosses a line.")
    with edge_cil.load(model) as loaded:
        stream = loaded.stream(out / "belt-crowded.avi", line=(0.5, 0, 0.5, 1))
        stream.sinks.append(Background(AnnotatedVideo(out / "counted.mp4", FPS), live=False, backlog=8))
        for item in stream.items():
            if item.label is None:
                click.echo(f"  flagged  item {item.id}, at {item.ended:.1f} s, is of no kind that was taught")
    on_belt = Counter(CROWD)
    untaught = on_belt.pop(UNTAUGHT)
    click.echo(f"  counted      {stream.totals.of().message}")
    click.echo(f"  on the belt  {', '.join(f'{name} {n}' for name, n in sorted(on_belt.items()))}, untaught {untaught}")
    click.echo(f"  The video with their boxes is {out / 'counted.mp4'}.")


def inspect_parts(model: Path, out: Path) -> None:
    """It changes a copy of the model, so that the other steps do not depend on it."""
    write_video(out / "belt-damaged.avi", crowded_belt(INSPECTED))
    click.echo("Now the gears' photos are taken as good parts, and one gear on the belt is damaged.")
    with TemporaryDirectory() as folder, edge_cil.load(shutil.copytree(model, Path(folder) / "model")) as loaded:
        loaded.teach("gear", out / "photos" / "task1" / "gear", inspect=True)
        stream = loaded.stream(out / "belt-damaged.avi", line=(0.5, 0, 0.5, 1))
        stream.sinks.append(Background(AnnotatedVideo(out / "inspected.mp4", FPS), live=False, backlog=8))
        for item, shown in zip_longest(stream.items(), INSPECTED):
            if item and (verdict := item.inspected.describe()):
                click.echo(f"  item {item.id}  {verdict:<12}  on the belt: {shown}")
    click.echo(f"  The video with their heat maps is {out / 'inspected.mp4'}.")


def dim_the_light(model: Path, out: Path) -> None:
    bright = [*OLD[1:3], NEW[0], UNTAUGHT]
    change = len(bright) * FRAMES_PER_PART
    parts = [*bright, *OLD[1:], *NEW]
    truth = write_video(out / "belt-dimmed.avi", belt_frames(parts, lambda frame: 1 if frame < change else DIM, seed=2))
    truth[:change] = [None] * change
    click.echo(f"Now the light drops to {DIM:.0%}.")
    with edge_cil.load(model) as loaded:
        for adapt, title in (("off", "without adaptation"), ("continual", "with adaptation   ")):
            stream = loaded.stream(out / "belt-dimmed.avi", adapt=adapt)
            if adapt == "continual":
                stream.sinks.append(Background(AnnotatedVideo(out / "annotated.mp4", FPS), live=False, backlog=8))
            click.echo(f"  {title}  {_accuracy(list(stream), truth, OLD + NEW)}")
    click.echo(f"The annotated video is {out / 'annotated.mp4'}, and the model is {model}.")


def _accuracy(answers: Iterable[Result], truth: Sequence[str | None], names: Sequence[str]) -> str:
    pairs = [(answer.label, truth[answer.frame or 0]) for answer in answers if truth[answer.frame or 0] in names]
    right = sum(label == (None if shown == UNTAUGHT else shown) for label, shown in pairs)
    return f"{right / len(pairs):.0%} of {len(pairs)} frames" if pairs else "no frames"
