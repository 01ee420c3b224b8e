"""Running pipelines with the outputs that their settings ask for."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.events import Emit
from edge_cil_runtime.loaded import Model
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.settings import OutputSettings
from edge_cil_runtime.sinks.base import Background, Shared, Sink
from edge_cil_runtime.sinks.folder import SaveItems
from edge_cil_runtime.sinks.lines import JsonLines, Labels
from edge_cil_runtime.sinks.uncertain import SaveUncertain
from edge_cil_runtime.sinks.video import AnnotatedVideo
from edge_cil_runtime.sinks.webhook import Webhook
from edge_cil_runtime.sync.follower import Follower
from edge_cil_runtime.sync.local import LocalPeer
from edge_cil_runtime.sync.remote import RemotePeer

log = logging.getLogger("edge_cil")

PICTURE_BACKLOG, ITEM_BACKLOG, LINE_BACKLOG = 8, 100, 2000  # frames that may wait for a slow output

Cameras = Mapping[Pipeline, OutputSettings]


@contextmanager
def outputs_attached(cameras: Cameras, served: OutputSettings, print_labels: bool = True) -> Iterator[str | None]:
    """Give each pipeline its sinks, and serve the page within the block. It yields the page's link, if there is one."""
    _check_files(cameras)
    hubs = _hubs(cameras)
    with ExitStack() as stack:
        for pipeline in cameras:
            stack.callback(pipeline.close_if_unused)
        link = _serve(stack, next(iter(cameras)).model, list(cameras), served)
        sinks = _Sinks(cameras, stack)
        # Outputs that may be refused come before those that overwrite a file.
        for pipeline, outputs in cameras.items():
            sinks.attach_others(pipeline, outputs)
        labels = print_labels and not any(outputs.jsonl == "-" for outputs in cameras.values())
        for pipeline, outputs in cameras.items():
            sinks.attach_lines(pipeline, outputs, labels)
        for hub, pipeline in hubs:
            stack.enter_context(closing(Follower(LocalPeer(pipeline.model.editor), hub, pipeline.emit)))
        yield link


@contextmanager
def serving_uploads(model: Model, outputs: OutputSettings) -> Iterator[None]:
    """Serve the page with no camera."""
    with ExitStack() as stack:
        hub = RemotePeer(outputs.sync, outputs.token) if outputs.sync else None
        _serve(stack, model, [], outputs)
        if hub:
            follower = Follower(LocalPeer(model.editor), hub, lambda event: log.info("%s", event.message))
            stack.enter_context(closing(follower))
        yield


def _serve(stack: ExitStack, model: Model, pipelines: Sequence[Pipeline], outputs: OutputSettings) -> str | None:
    if not outputs.web:
        return None
    require("python_multipart", "serve")
    server = require("edge_cil_runtime.serve.server", "serve").WebServer(
        outputs.web, model, *pipelines, token=outputs.token
    )
    log.info("the page is at %s", stack.enter_context(closing(server)).link)
    return server.link


def _hubs(cameras: Cameras) -> list[tuple[RemotePeer, Pipeline]]:
    """Return each hub with the first camera whose model follows it."""
    followers: dict[str, tuple[RemotePeer, Pipeline]] = {}
    for pipeline, outputs in cameras.items():
        if outputs.sync:
            hub = RemotePeer(outputs.sync, outputs.token)
            first = followers.setdefault(hub.name, (hub, pipeline))[1]
            if len({model.store.folder.resolve() for model in (first.model, *pipeline.models)}) > 1:
                raise EdgeCilError(f"sync would merge several models at {hub.name}; set it for the cameras of only one")
    return list(followers.values())


def _check_files(cameras: Cameras) -> None:
    """Cameras may share a file of records, and nothing else."""
    sources = {os.path.realpath(pipeline.source.name) for pipeline in cameras}
    written = list({os.path.realpath(path): path for one in cameras.values() if (path := one.jsonl)}.values())
    written += [path for one in cameras.values() for path in (one.save_video, one.totals) if path]
    files = [*sources, *map(os.path.realpath, written)]
    for path in written:
        if files.count(os.path.realpath(path)) > 1:
            remedy = "; put {camera} in the name to give each camera its own" if len(cameras) > 1 else ""
            raise EdgeCilError(f"{path} is also the source or another output; writing to it would destroy that{remedy}")


class _Sinks:
    """Cameras that name the same file, folder or URL get the same sink."""

    def __init__(self, cameras: Cameras, stack: ExitStack) -> None:
        self._cameras, self._stack = cameras, stack
        self._shared: dict[tuple[str, str], Sink] = {}

    def attach_others(self, pipeline: Pipeline, outputs: OutputSettings) -> None:
        source, sinks = pipeline.source, pipeline.sinks
        _keep_totals(pipeline, outputs)
        if outputs.save_video:
            video = AnnotatedVideo(outputs.save_video, source.fps, source.pixel_aspect)
            sinks.append(Background(video, pipeline.live, PICTURE_BACKLOG, pipeline.emit))
        if doubts := outputs.save_uncertain:
            cap = outputs.uncertain_mb
            self._share(pipeline, "save_uncertain", lambda emit: SaveUncertain(doubts, cap, emit), PICTURE_BACKLOG)
        if items := outputs.save_items:
            self._share(pipeline, "save_items", lambda emit: SaveItems(items, outputs.items_mb, emit), ITEM_BACKLOG)
        if url := outputs.webhook:
            pipeline.announce_states()
            self._share(pipeline, "webhook", lambda emit: Webhook(url, emit, _outbox(pipeline, "webhook")))
        if outputs.mqtt:
            mqtt = require("edge_cil_runtime.mqtt.sink", "serve")
            options = outputs.mqtt_ca, self._needs_subtopic(outputs), _outbox(pipeline, "mqtt")
            sinks.append(sink := mqtt.Mqtt(outputs.mqtt, pipeline, *options))
            log.info("publishing under %s", sink.topic)

    def attach_lines(self, pipeline: Pipeline, outputs: OutputSettings, labels: bool) -> None:
        if path := outputs.jsonl:  # a camera's records cannot be made again, so a restart appends to them
            append = any(one.source.kind == "camera" for one in self._users(pipeline, "jsonl"))
            self._share(pipeline, "jsonl", lambda _: JsonLines(path, append), LINE_BACKLOG)
        elif labels:
            sink = Labels(pipeline.source.kind == "folder", pipeline.is_named)
            pipeline.sinks.append(Background(sink, pipeline.live, LINE_BACKLOG, pipeline.emit))

    def _needs_subtopic(self, outputs: OutputSettings) -> bool:
        """Whether other cameras publish to the same URL."""
        return sum(one.mqtt == outputs.mqtt for one in self._cameras.values()) > 1

    def _target(self, pipeline: Pipeline, output: str) -> str:
        given = getattr(self._cameras[pipeline], output) or ""
        return given if output == "webhook" or not given else os.path.realpath(given)

    def _users(self, pipeline: Pipeline, output: str) -> list[Pipeline]:
        return [one for one in self._cameras if self._target(one, output) == self._target(pipeline, output)]

    def _share(self, pipeline: Pipeline, output: str, make: Callable[[Emit], Sink], backlog: int = 0) -> None:
        """With a backlog, the sink runs in the background. Its notices go out as the first camera's."""
        key, users = (output, self._target(pipeline, output)), self._users(pipeline, output)
        if key not in self._shared:
            sink = make(pipeline.emit)
            live = any(one.live for one in users)
            self._shared[key] = Background(sink, live, len(users) * backlog, pipeline.emit) if backlog else sink
            self._stack.callback(self._shared[key].close)
        pipeline.sinks.append(Shared(self._shared[key]))


def _outbox(pipeline: Pipeline, output: str) -> Path | None:
    """Return where a camera's unsent events wait for the next run. A file's events can be made again."""
    return pipeline.state_file(f"{output}.jsonl") if pipeline.source.kind == "camera" else None


def _keep_totals(pipeline: Pipeline, outputs: OutputSettings) -> None:
    """A camera's totals are kept with its model by default. A file is counted from zero, so that its counts repeat."""
    name = next((one for one in ("save_items", "totals") if vars(outputs)[one]), "")
    if name and not (pipeline.totals.zones or pipeline.is_named or pipeline.layout_file.layout.zones):
        raise EdgeCilError(f"--{name.replace('_', '-')} needs --items")
    if outputs.totals:
        pipeline.keep_totals(Path(outputs.totals))
    elif pipeline.source.kind == "camera":
        pipeline.keep_totals(pipeline.state_file("totals.json"))
    if outputs.reset_totals:
        pipeline.reset_totals()
