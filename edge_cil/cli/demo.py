"""The demo command."""

from pathlib import Path
from typing import Any

import click

from edge_cil.cli.options import settings_options
from edge_cil_runtime.errors import require
from edge_cil_runtime.settings import OutputSettings

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@click.command()
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="demo-output",
    show_default=True,
    help="The folder for the photos, the model and the videos.",
)
@click.option("--backbone", default=BACKBONE, show_default=True, help="The ViT to learn on: a timm name, or a folder.")
@settings_options(OutputSettings, "outputs", only=("web", "token"))
def demo(out: Path, backbone: str, outputs: dict[str, Any]) -> None:
    """Train, export, run, count and inspect on a synthetic belt. With --web, watch it and teach it in a browser."""
    from edge_cil.demo import story, web

    require("cv2", "camera")
    require("av", "camera")
    if outputs.get("web"):
        require("edge_cil_runtime.serve.server", "serve")
        return web.serve_belt(out, backbone, OutputSettings(**outputs))
    model = story.build_model(out, backbone)
    story.run_belt(model, out)
    story.count_parts(model, out)
    story.inspect_parts(model, out)
    story.dim_the_light(model, out)
