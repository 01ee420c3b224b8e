"""The HTTP routes that teach and change classes. Class names travel in bodies, never in paths."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Body, Form, HTTPException, Response, UploadFile
from pydantic import Field, TypeAdapter, ValidationError

from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.images import open_image
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.serve.bodies import Json, Marks, Strict
from edge_cil_runtime.serve.service import Chosen, Service, Target
from edge_cil_runtime.teach.boxed import BoxedPhoto
from edge_cil_runtime.teach.burst import best_frames
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

MAX_PHOTOS = 200  # in one request
CHECK_SIDE = 32  # pixels; decoding a JPEG at this size is quick, and still reads all of it
BOXES = TypeAdapter(list[tuple[float, float, float, float]])

Name = Annotated[str, Body(embed=True)]


class Teach(Marks):
    name: str
    images: list[UploadFile]
    burst: bool = Field(
        False, description="They are a run of frames: keep the sharp, distinct ones, and remember the region."
    )
    boxes: str | None = Field(None, description="For one image, a JSON list of [left, top, right, bottom].")
    skip_unreadable: bool = Field(False, description="Teach the readable images, and name the others in `unreadable`.")
    dry_run: bool = False


class Forget(Strict):
    name: str
    move_to: str | None = None


class Undo(Strict):
    to: int | None = None
    expect: int | None = Field(None, description="Refuse, with status 409, unless this is the current revision.")


async def changed(service: Service, on: Target, work: Callable[[], Manifest]) -> Response:
    """Make a change, and answer with its revision."""
    manifest = await service.change(work, on.model)
    return Json({"revision": manifest.revision, "change": manifest.change})


def add_class_routes(api: APIRouter, service: Service) -> None:
    @api.get("/api/classes")
    def classes(on: Chosen) -> Response:
        """The list of `classes --json`."""
        return Json(on.model.classes())

    @api.post("/api/classes", response_model=TeachReport)
    async def teach(on: Chosen, body: Annotated[Teach, Form(media_type="multipart/form-data")]) -> Response:
        """Teach a class, new or not: the report of `teach --json`."""
        if len(body.images) > MAX_PHOTOS:
            raise HTTPException(413, f"send at most {MAX_PHOTOS} photos at a time")
        uploads, unreadable = (
            await service.run(lambda: _readable(body.images)) if body.skip_unreadable else (body.images, [])
        )
        skipped = {"unreadable": unreadable} if body.skip_unreadable else {}
        if not uploads:
            return Json({"detail": "\n".join(unreadable), **skipped}, 400)
        return Json(asdict(await service.change(lambda: _teach(on, body, uploads), on.model)) | skipped)

    @api.post("/api/classes/rename")
    async def rename(on: Chosen, name: Name, new_name: Name) -> Response:
        return await changed(service, on, lambda: on.model.rename(name, new_name))

    @api.post("/api/classes/forget")
    async def forget(on: Chosen, body: Forget) -> Response:
        """Remove a class, or give its photos to the class `move_to`."""
        return await changed(service, on, lambda: on.model.forget(body.name, move_to=body.move_to))

    @api.post("/api/classes/undo")
    async def undo(on: Chosen, body: Undo | None = None) -> Response:
        """Take back the last change, or return to the revision `to`."""
        return await changed(service, on, lambda: on.model.undo(body.to, body.expect) if body else on.model.undo())


def _teach(on: Target, body: Teach, uploads: list[UploadFile]) -> TeachReport:
    if body.burst:
        preprocessing = on.model.snapshot.preprocessing
        burst = [load_pixels(_read(one), preprocessing, one.filename) for one in uploads]
        uploads = [uploads[index] for index in best_frames(burst)]
    photos: list[NamedImage | BoxedPhoto] = [
        NamedImage(partial(_read, one), one.filename or "upload") for one in uploads
    ]
    if body.boxes is not None:
        photos = [_boxed(uploads, body.name, body.boxes)]
    return on.model.teach(body.name, photos, body.dry_run, view=on.view if body.burst else None, **body.marks())


def _readable(uploads: list[UploadFile]) -> tuple[list[UploadFile], list[str]]:
    """Return the uploads that are images, and what is wrong with each of the others."""
    readable, errors = [], []
    for upload in uploads:
        try:
            open_image(_read(upload), CHECK_SIDE, upload.filename)
            readable.append(upload)
        except EdgeCilError as error:
            errors.append(str(error))
    return readable, errors


def _boxed(uploads: list[UploadFile], name: str, text: str) -> BoxedPhoto:
    try:
        boxes = BOXES.validate_json(text)
    except ValidationError:
        raise HTTPException(422, "boxes: it must be a JSON list of [left, top, right, bottom]") from None
    if len(uploads) != 1 or not boxes:
        raise EdgeCilError("to teach boxes, send one image and at least one box")
    return BoxedPhoto(open_image(_read(uploads[0]), name=uploads[0].filename), [(name, box) for box in boxes])


def _read(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()
