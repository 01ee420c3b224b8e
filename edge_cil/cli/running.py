"""The command that runs cameras."""

from typing import TYPE_CHECKING, Any

import click

import edge_cil
from edge_cil.cli.options import (
    camera_option,
    load_options,
    model_argument,
    plastic_options,
    roi_option,
    settings_options,
    source_option,
)
from edge_cil.signals import ended_by_signals
from edge_cil_runtime.settings import OutputSettings, PlasticSettings, StreamSettings

if TYPE_CHECKING:
    from edge_cil_runtime.sources.frames import Roi


@click.command()
@model_argument
@camera_option
@source_option("A file, folder, stream or GStreamer pipeline.")
@click.option("--loop", is_flag=True, help="Start the video or folder again when it ends.")
@roi_option
@load_options
@settings_options(StreamSettings, "streaming")
@settings_options(OutputSettings, "outputs")
@plastic_options
def run(
    model: str,
    camera: int | str | None,
    source: str | None,
    loop: bool,
    roi: "Roi | None",
    loading: dict[str, Any],
    streaming: dict[str, Any],
    outputs: dict[str, Any],
    plastic: dict[str, Any],
) -> None:
    """Classify a camera, a video or a folder, until it ends or Ctrl-C. With --web alone, answer uploads."""
    sources = (camera is not None) + (source is not None)
    if sources == 2 or not (sources or outputs.get("web")):
        raise click.UsageError("give either --camera or --source, or --web alone")
    if not sources and (
        needless := [*(outputs.keys() - {"web", "token", "sync"}), *streaming, *(["roi"] if roi else [])]
    ):
        raise click.UsageError(f"--{needless[0].replace('_', '-')} needs --camera or --source")
    if loop and source is None:
        raise click.UsageError("--loop needs --source")
    with ended_by_signals():
        from edge_cil.running import run_stream, serve_uploads
        from edge_cil_runtime.sources.opening import looped, open_source

        fps, name = StreamSettings(**streaming).fps, (source or "") if camera is None else camera
        frames = None if not sources else looped(str(name), fps) if loop else open_source(name, fps)
        with edge_cil.load(model, **loading) as loaded:
            if frames is None:
                return serve_uploads(loaded, OutputSettings(**outputs))
            run_stream(loaded.stream(frames, roi, PlasticSettings(**plastic), **streaming), OutputSettings(**outputs))
