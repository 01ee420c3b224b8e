"""The topics that a camera publishes under."""

import hashlib
import re
import socket
import tempfile
from contextlib import suppress
from itertools import chain
from pathlib import Path

from filelock import BaseFileLock, FileLock

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.mqtt.broker import Broker
from edge_cil_runtime.pipeline.pipeline import Pipeline
from edge_cil_runtime.sinks.folder import slug

MAX_RUNS = 20  # of one model on one source


def claim_topic(broker: Broker, pipeline: Pipeline, subtopic: bool) -> tuple[str, BaseFileLock | None]:
    """Return the camera's topic, and for a default one a lock that keeps this machine's other runs from using it.

    A camera that finds the default taken gets its own, and keeps that from then on, whichever run starts first.
    """
    camera = slug(pipeline.name)
    if broker.topic:
        return f"{broker.topic}/{camera}" if subtopic else broker.topic, None
    folder = pipeline.model.store.folder
    shared = "/".join(
        ["edge-cil", *(re.sub(r"[^\w-]+", "-", one) for one in (socket.gethostname(), folder.resolve().name))]
    )
    own, displaced = f"{shared}/{camera}", pipeline.state_file("own-topic")
    first = [] if subtopic or displaced.exists() else [shared]
    for topic in chain(first, [own], (f"{own}-{number}" for number in range(2, MAX_RUNS))):
        name = f"edge-cil-{digest(f'{broker.host} {broker.port} {topic}')}.lock"
        lock = FileLock(Path(tempfile.gettempdir(), name), thread_local=False)
        with suppress(TimeoutError, PermissionError):  # another run has it, or another user
            lock.acquire(blocking=False)
            if first and topic != shared:
                with suppress(EdgeCilError):  # the model may be read-only
                    write_atomically(displaced, b"")
            return topic, lock
    raise EdgeCilError(f"other runs use the topic {own} and those after it; end the MQTT URL with a topic")


def zone_topic(topic: str, zone: str | None) -> str:
    return topic if zone is None else f"{topic}/zones/{slug(zone)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
