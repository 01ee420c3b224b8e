"""The base classes of request and response bodies."""

import json
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field


class Strict(BaseModel, extra="forbid"):
    """For a body with optional fields, where ignoring a misspelt field would change what the request does."""


class Json(JSONResponse):
    """JSON in ASCII, as the command line writes it, so that a file name that is not UTF-8 can be sent too."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


class Marks(Strict):
    """What a request to teach may say about its class. By default the class stays as it was."""

    empty: bool | None = Field(None, description="Whether this class means that nothing is there.")
    inspect: bool | None = Field(None, description="Whether its photos are good parts, to inspect against.")
    defective: bool = Field(False, description="These photos show defects of an inspected class.")

    def marks(self) -> dict[str, Any]:
        return self.model_dump(include=set(Marks.model_fields))
