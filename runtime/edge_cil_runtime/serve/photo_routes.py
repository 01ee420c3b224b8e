"""The HTTP routes for a model's photos and its history."""

from fastapi import APIRouter, HTTPException, Response

from edge_cil_runtime.model.manifest import ClassEntry
from edge_cil_runtime.serve.bodies import Json, Strict
from edge_cil_runtime.serve.class_routes import changed
from edge_cil_runtime.serve.history import describe_history
from edge_cil_runtime.serve.service import Chosen, Service
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.gallery import list_photos

COVER_TRIES = 20  # photos of a class that are tried, to find a kept one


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
        return await changed(service, on, lambda: on.model.editor.forget_ids(body.name, body.photos, body.move_to))

    @api.get("/api/albums", include_in_schema=False)
    def albums(on: Chosen) -> Response:
        """The page's list of classes. It reads no change log, so it is quick for any number of photos."""
        draft = on.model.editor.read()
        classes = [
            {"id": entry.id, "name": entry.name, "images": entry.images, "marks": entry.marks}
            | {"cover": _cover(draft, entry)}
            for entry in draft.manifest.classes
        ]
        return Json({"revision": draft.manifest.revision, "classes": classes})

    @api.get("/api/albums/{class_id}", include_in_schema=False)
    def album(on: Chosen, class_id: str) -> Response:
        """One class's kept photos. It does not look for suspects, which takes seconds in a large model."""
        draft = on.model.editor.read()
        for entry in draft.manifest.classes:
            if entry.id == class_id:
                return Json([one for one in list_photos(draft, entry.name, {}) if _is_kept(draft, one["id"])])
        raise HTTPException(404, "there is no class with this id")

    @api.get("/api/suspects", include_in_schema=False)
    async def suspects(on: Chosen) -> Response:
        """The suspect photos of all classes, worst first."""
        listed = await service.run(lambda: on.model.photos(kept_only=False))
        return Json([photo for photo in listed if photo["suspect"]])

    @api.get("/api/changes", include_in_schema=False)
    def changes(on: Chosen) -> Response:
        return Json(describe_history(on.model.store))

    @api.get("/api/history")
    async def history(on: Chosen) -> Response:
        """The list of `history --json`."""
        return Json(await service.run(on.model.history))


def _cover(draft: Draft, entry: ClassEntry) -> str | None:
    return next((id_ for id_ in draft.photos(entry).ids[:COVER_TRIES] if _is_kept(draft, id_)), None)


def _is_kept(draft: Draft, photo: str) -> bool:
    return draft.store.kept.path(photo).exists()
