"""The HTTP routes for the review queue."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Body, HTTPException, Response

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.serve.bodies import Json, Marks
from edge_cil_runtime.serve.service import Chosen, Service
from edge_cil_runtime.teach.intake import NamedImage
from edge_cil_runtime.teach.report import TeachReport

FrameIds = Annotated[list[int], Body(embed=True)]


class TeachFrames(Marks):
    name: str
    frames: list[int]
    left_out: tuple[int, ...] = ()


def add_review_routes(api: APIRouter, service: Service) -> None:
    queues = service.reviews

    @api.get("/api/review")
    def review(on: Chosen) -> Response:
        """The unknown and doubtful frames, in groups that look alike."""
        return Json(queues[on.model].groups())

    @api.get("/api/review/{frame}.jpg", response_class=Response)
    def thumbnail(on: Chosen, frame: int) -> Response:
        if found := queues[on.model].frames([frame]):
            return Response(found[frame].thumbnail, media_type="image/jpeg")
        raise HTTPException(404, "this frame is no longer in the queue")

    @api.post("/api/review/teach", response_model=TeachReport)
    async def teach_frames(on: Chosen, body: TeachFrames) -> Response:
        """Teach these frames. Those that are `left_out` stay, as a group of their own."""
        queue = queues[on.model]

        def work() -> TeachReport:
            if not (waiting := queue.frames(body.frames)):
                raise EdgeCilError("these frames are no longer in the queue")
            photos = [NamedImage(frame.pixels, frame.camera) for frame in waiting.values()]
            view, *others = {frame.view for frame in waiting.values()}
            report = service.teach_once(on.model, body.name, photos, view=None if others else view, **body.marks())
            queue.resolve_taught(waiting)
            queue.leave_out(body.left_out)
            queue.save()
            return report

        return Json(asdict(await service.change(work, on.model)))

    @api.post("/api/review/hold", status_code=204)
    def hold(on: Chosen, frames: FrameIds) -> None:
        """Keep these frames in the queue for ten minutes, even if it fills up."""
        queues[on.model].hold(frames)

    @api.post("/api/review/dismiss", status_code=204)
    def dismiss(on: Chosen, frames: FrameIds) -> None:
        queues[on.model].dismiss(frames)
        queues[on.model].save()
