"""What the page draws for a camera: a picture, with the answers and boxes of that same frame."""

import json
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

from edge_cil_runtime.classify.preprocess import picture_size
from edge_cil_runtime.drawing import draw_inspection
from edge_cil_runtime.results import Result
from edge_cil_runtime.serve.pictures import encode_preview, preview_of


def scene_of(results: Sequence[Result]) -> bytes:
    """Return it as JSON. The picture is tinted by the heat map."""
    first = results[0]
    assert first.image is not None
    image = preview_of(first)
    draw_inspection(image, [verdict for result in results for verdict in result.verdicts])
    scene = {
        "camera": first.camera,
        "picture": f"data:image/jpeg;base64,{b64encode(encode_preview(image)).decode()}",
        "size": picture_size(first.image),
        "zones": list(map(_answer, results)),
    }
    return json.dumps(scene).encode()


def _answer(result: Result) -> dict[str, Any]:
    return result.to_dict(stream_fields=False) | {"zone": result.zone}
