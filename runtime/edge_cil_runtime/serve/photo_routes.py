"""The HTTP routes for a model's photos and its history."""

from fastapi import APIRouter, HTTPException, Response

from edge_cil_runtime.serve.bodies import Json, Strict
from edge_cil_runtime.serve.service import Chosen, Service


class ForgetPhotos(Strict):
    name: str
    photos: list[str]
    move_to: str | None = None


def add_photo_routes(api: APIRouter, service: Service) -> None:
    @api.get("/api/photos")
    async def photos(on: Chosen, name: str | None = None, all: bool = False) -> Response:
        """The list of `photos --json`, for the class `name` or for every class. `all` adds those that are not kept."""
        return Json(await service.run(lambda: on.model.photos(name, kept_only=not all)))

    @api.get("/api/photos/{photo}.jpg", response_class=Response)
    def picture(on: Chosen, photo: str) -> Response:
        """One kept photo, by its id."""
        if jpeg := on.model.photo(photo):
            return Response(jpeg, media_type="image/jpeg")
        raise HTTPException(404, "the model keeps no photo with this id")

    @api.post("/api/photos/forget")
    async def forget_photos(on: Chosen, body: ForgetPhotos) -> Response:
        """Remove the photos with these ids from a class, or move them to the class `move_to`."""
        manifest = await service.change(
            lambda: on.model.editor.forget_ids(body.name, body.photos, body.move_to), on.model
        )
        return Json({"revision": manifest.revision, "change": manifest.change})

    @api.get("/api/history")
    async def history(on: Chosen) -> Response:
        """The list of `history --json`."""
        return Json(await service.run(on.model.history))
