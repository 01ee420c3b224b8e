"""What the page draws for a camera: a picture, with the answers and boxes of that same frame."""

import asyncio
import json
from base64 import b64encode
from collections.abc import Mapping, Sequence

from edge_cil_runtime.classify.preprocess import picture_size
from edge_cil_runtime.drawing import draw_inspection
from edge_cil_runtime.results import Result
from edge_cil_runtime.serve.monitor import Monitor
from edge_cil_runtime.serve.pictures import Preview, encode_preview, preview_of


class Scenes:
    """The newest scene of each camera. It is encoded once, however many pages are open."""

    def __init__(self, monitors: Mapping[str, Monitor]) -> None:
        self._monitors = monitors
        self._previews = {name: Preview(_encode_scene, one.pipeline, len(monitors)) for name, one in monitors.items()}
        self._encoding = asyncio.Lock()

    async def newest(self, camera: str | None) -> dict[str, bytes]:
        """Return the scene of this camera, or of every camera, by name. A camera with no picture has none."""
        async with self._encoding:
            chosen = {name: one.newest() for name, one in self._monitors.items() if camera in (None, name)}
            live = {name: results for name, results in chosen.items() if results}
            if any(self._previews[name].is_stale(results) for name, results in live.items()):
                await asyncio.to_thread(lambda: [self._previews[name].of(results) for name, results in live.items()])
            return {name: self._previews[name].content for name in live}


def _encode_scene(results: Sequence[Result]) -> bytes:
    """Return it as JSON. The picture is tinted by the heat map."""
    first = results[0]
    assert first.image is not None
    image = preview_of(first)
    draw_inspection(image, [verdict for result in results for verdict in result.verdicts])
    zones = [result.to_dict(stream_fields=False) | {"zone": result.zone} for result in results]
    scene = json.dumps({"camera": first.camera, "size": picture_size(first.image), "zones": zones}).encode()
    # Base64 needs no escaping, so the picture skips the JSON encoder.
    return b'{"picture": "data:image/jpeg;base64,%b", %b' % (b64encode(encode_preview(image)), scene[1:])
