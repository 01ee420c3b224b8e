"""The demo command."""

from pathlib import Path

import click

from edge_cil_runtime.errors import require

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@click.command()
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="demo-output", show_default=True)
@click.option("--backbone", default=BACKBONE, show_default=True, help="A timm name, or a folder.")
def demo(out: Path, backbone: str) -> None:
    """Train, export and run on a synthetic belt of parts."""
    from edge_cil.demo import story

    for module, extra in (("timm", "train"), ("cv2", "camera")):
        require(module, extra)
    model = story.build_model(out, backbone)
    story.run_belt(model, out)
    story.dim_the_light(model, out)
