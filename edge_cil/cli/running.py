"""The command that runs cameras."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import edge_cil
from edge_cil.cli.options import (
    camera_option,
    line_option,
    load_options,
    plastic_options,
    protect_stdout,
    roi_option,
    settings_options,
    source_option,
    zone_option,
)
from edge_cil.signals import ended_by_signals
from edge_cil_runtime.errors import require
from edge_cil_runtime.pipeline.allocator import share_heaps
from edge_cil_runtime.settings import OutputSettings, PlasticSettings, StreamSettings


@click.command()
@click.argument("model", type=click.Path(), required=False)
@camera_option
@source_option("A file, folder, stream or GStreamer pipeline.")
@click.option("--config", metavar="site.toml", help="Run the cameras of this file, in place of MODEL and a source.")
@click.option("--loop", is_flag=True, help="Start the video or folder again when it ends.")
@roi_option
@zone_option
@line_option
@load_options
@settings_options(StreamSettings, "streaming")
@settings_options(OutputSettings, "outputs")
@plastic_options
def run(
    model: str | None,
    camera: int | str | None,
    source: str | None,
    config: str | None,
    loop: bool,
    loading: dict[str, Any],
    streaming: dict[str, Any],
    outputs: dict[str, Any],
    plastic: dict[str, Any],
    **places: Any,
) -> None:
    """Classify a camera, a video or a folder, until it ends or Ctrl-C. With --web alone, answer uploads."""
    share_heaps()
    sources, places = (camera is not None) + (source is not None), {key: one for key, one in places.items() if one}
    if config:
        if model or sources or places or plastic:
            raise click.UsageError("--config takes no MODEL, source, region, zone, line or --plastic option")
        return _run_site(config, loading | streaming | ({"loop": True} if loop else {}), outputs)
    if model is None:
        raise click.UsageError("give MODEL, or --config")
    if sources == 2 or not (sources or outputs.get("web")):
        raise click.UsageError("give either --camera or --source, or --web alone")
    if not sources and (needless := [*(outputs.keys() - {"web", "token", "sync"}), *streaming, *places]):
        raise click.UsageError(f"--{needless[0].replace('_', '-').replace('zones', 'zone')} needs --camera or --source")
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
            stream = loaded.stream(frames, plastic=PlasticSettings(**plastic), **places, **streaming)
            run_stream(stream, OutputSettings(**outputs))


def _run_site(config: str, options: dict[str, Any], outputs: dict[str, Any]) -> None:
    """Options that were typed replace the file's. Those from the environment only fill in what it leaves out."""
    source_of = click.get_current_context().get_parameter_source
    defaults = {name: value for name, value in outputs.items() if source_of(name) == ParameterSource.ENVIRONMENT}
    typed = options | {name: value for name, value in outputs.items() if name not in defaults}
    with ended_by_signals():
        from edge_cil.running import run_site
        from edge_cil_runtime.site_file import read_site

        plan = read_site(Path(config), typed, defaults)
        for camera in plan.cameras.values():
            protect_stdout(camera.source)
        run_site(plan)


@click.command("clear-mqtt")
@click.argument("url", envvar="EDGE_CIL_MQTT")
@settings_options(OutputSettings, "outputs", only=("mqtt_ca",))
def clear_mqtt(url: str, outputs: dict[str, Any]) -> None:
    """Remove the cameras that are offline from the MQTT broker at URL, and so from Home Assistant.

    If URL has a topic, only the cameras under it are removed.
    """
    topics = require("edge_cil_runtime.mqtt.clearing", "serve").clear_offline(url, outputs.get("mqtt_ca"))
    click.echo("\n".join(f"removed {topic}" for topic in topics) or "no camera is offline")
