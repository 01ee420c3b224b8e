"""The public way to a site. It imports its job only when it is called."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from edge_cil.settings import PathLike
from edge_cil_runtime.errors import EdgeCilError

if TYPE_CHECKING:
    from edge_cil_runtime.site import Site


def load_site(config: PathLike) -> "Site":
    """Open the models, cameras and outputs of a site file.

    Args:
        config: The file that `edge-cil run --config` takes.

    Returns:
        An iterable of every camera's results. Its `cameras` are the streams, by name. Use it in a `with` block.

    Example:
        >>> with edge_cil.load_site("site.toml") as site:
        ...     for result in site:
        ...         print(result.camera, result.zone, result.label)
    """
    from edge_cil_runtime.site import Site
    from edge_cil_runtime.site_file import read_site

    if not isinstance(config, str | os.PathLike):
        raise EdgeCilError(f"config must be a path, not {config!r}")
    return Site(read_site(Path(config), {}))
