"""Running a pipeline with the outputs that its settings ask for."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.settings import OutputSettings
from edge_cil_runtime.sinks.base import Background, Sink
from edge_cil_runtime.sinks.lines import JsonLines, Labels
from edge_cil_runtime.sinks.uncertain import SaveUncertain
from edge_cil_runtime.sinks.video import AnnotatedVideo
from edge_cil_runtime.sync.follower import Follower
from edge_cil_runtime.sync.local import LocalPeer
from edge_cil_runtime.sync.remote import RemotePeer

log = logging.getLogger("edge_cil")

PICTURE_BACKLOG, LINE_BACKLOG = 8, 2000  # results that may wait for a slow output


@contextmanager
def outputs_attached(model: Model, pipeline: Pipeline | None, outputs: OutputSettings) -> Iterator[str | None]:
    """Give the pipeline its sinks, and serve the page within the block. It yields the page's link, if there is one."""
    with ExitStack() as stack:
        link, hub = None, RemotePeer(outputs.sync, outputs.token) if outputs.sync else None
        if outputs.web:
            require("python_multipart", "serve")
            server = require("edge_cil_runtime.serve.server", "serve").WebServer(
                outputs.web, model, pipeline, outputs.token
            )
            link = stack.enter_context(closing(server)).link
            log.info("the page is at %s", link)
        if pipeline:
            _attach_sinks(pipeline, outputs)
        if hub:
            emit = pipeline.emit if pipeline else lambda event: log.info("%s", event.message)
            stack.enter_context(closing(Follower(LocalPeer(model.editor), hub, emit)))
        yield link


def _attach_sinks(pipeline: Pipeline, outputs: OutputSettings) -> None:
    """Outputs that may be refused come before the one that overwrites a file."""
    source = pipeline.source

    def in_background(sink: Sink, backlog: int) -> None:
        pipeline.sinks.append(Background(sink, pipeline.live, backlog, pipeline.emit))

    files = [os.path.realpath(path) for path in (source.name, outputs.jsonl, outputs.save_video) if path]
    for path in (outputs.jsonl, outputs.save_video):
        if path and files.count(os.path.realpath(path)) > 1:
            raise EdgeCilError(f"{path} is also the source or another output; writing to it would destroy that")
    if outputs.save_video:
        in_background(AnnotatedVideo(outputs.save_video, source.fps, source.pixel_aspect), PICTURE_BACKLOG)
    if outputs.save_uncertain:
        in_background(SaveUncertain(outputs.save_uncertain, outputs.uncertain_mb, pipeline.emit), PICTURE_BACKLOG)
    if outputs.mqtt:
        mqtt = require("edge_cil_runtime.serve.mqtt", "serve").Mqtt(outputs.mqtt, pipeline, outputs.mqtt_ca)
        pipeline.sinks.append(mqtt)
        log.info("publishing under %s", mqtt.topic)
    if outputs.jsonl:  # a camera's records cannot be made again, so a restart appends to them
        in_background(JsonLines(outputs.jsonl, append=source.kind == "camera"), LINE_BACKLOG)
    else:
        in_background(Labels(photos=source.kind == "folder"), LINE_BACKLOG)
