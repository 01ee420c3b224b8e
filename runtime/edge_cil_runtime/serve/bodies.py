"""The base classes of request and response bodies."""

import json
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel


class Strict(BaseModel, extra="forbid"):
    """For a body with optional fields, where ignoring a misspelt field would change what the request does."""


class Json(JSONResponse):
    """JSON in ASCII, as the command line writes it, so that a file name that is not UTF-8 can be sent too."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()
