"""The zones of a running pipeline, which may be replaced between two frames."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count

from edge_cil_runtime.adapt import create_adaptation
from edge_cil_runtime.adapt.base import Context
from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.events import Event
from edge_cil_runtime.model.manifest import Manifest
from edge_cil_runtime.pipeline.counting import CountingStage
from edge_cil_runtime.pipeline.exclusion import Exclusion
from edge_cil_runtime.pipeline.layout import LayoutFile, Zones
from edge_cil_runtime.pipeline.regions import kept_region
from edge_cil_runtime.pipeline.sampling import Selected
from edge_cil_runtime.pipeline.totals import Totals
from edge_cil_runtime.pipeline.zone import ZoneStage
from edge_cil_runtime.settings import PlasticSettings, StreamSettings
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.sources.frames import Frame, Source
from edge_cil_runtime.zones import Zone


class ZoneSet:
    def __init__(
        self,
        source: Source,
        settings: StreamSettings,
        plastic: PlasticSettings,
        totals: Totals,
        emit: Callable[..., None],
        stop: threading.Event,
        layout_file: LayoutFile,
    ) -> None:
        self._source, self._settings, self._plastic, self._layout_file = source, settings, plastic, layout_file
        self._totals, self._emit, self._stop = totals, emit, stop
        self._item_ids, self._announces_states = count(1), False
        self._changes: deque[tuple[Zones, tuple[int, int], Future[None]]] = deque()
        self._followed: dict[str | None, Manifest] = {}  # the revision whose class names each zone's totals have
        self.live = settings.realtime or source.kind == "camera"
        self.stages = [self._start_zone(*zone) for zone in layout_file.zones().items()]
        totals.count_in([zone.name for zone in self.stages if zone.zone.items])
        for zone in self.stages:
            self._follow(zone, zone.model.snapshot)
        if (first := self.stages[0]).name is None and first.zone.roi is None:
            first.region = kept_region(first.model.store, source)
        self.is_placed = not any(zone.zone.roi or zone.zone.line for zone in self.stages)

    @property
    def counts_items(self) -> bool:
        return bool(self._totals.zones)

    @property
    def has_changes(self) -> bool:
        return bool(self._changes)

    def place(self, size: tuple[int, int]) -> None:
        """Convert the zones' coordinates for the first frame, which has this width and height."""
        for zone in self.stages:
            zone.place(size)
        self._set_exclusions()
        self.is_placed = True

    def select(self, frame: Frame, taken: float, keep_picture: bool) -> list[Selected]:
        selected = [zone.select(frame, taken, keep_picture) for zone in self.stages]
        for zone, (pinned, _) in zip(self.stages, selected, strict=True):
            self._follow(zone, pinned.snapshot)
        return selected

    def announce_states(self) -> None:
        self._announces_states = True
        for zone in self.stages:
            zone.announces_states = True

    def change(self, zones: Zones, size: tuple[int, int]) -> Future[None]:
        done: Future[None] = Future()
        self._changes.append((zones, size, done))
        return done

    def apply_changes(self) -> None:
        """No frame may be under way."""
        while self._changes:
            zones, size, done = self._changes.popleft()
            if done.set_running_or_notify_cancel():
                try:
                    self._replace(zones, size)
                    done.set_result(None)
                except EdgeCilError as error:
                    done.set_exception(error)

    def interrupt(self) -> None:
        for zone in self.stages:
            for event in zone.interrupt():
                self._emit(event)

    def close(self) -> None:
        for zone in self.stages:
            zone.adaptation.close()

    def _follow(self, zone: ZoneStage, snapshot: Snapshot) -> None:
        if zone.zone.items and self._followed.get(zone.name) is not snapshot.manifest:
            self._followed[zone.name] = snapshot.manifest
            self._totals.follow(zone.name, snapshot.manifest.classes)

    def _set_exclusions(self) -> None:
        views = [zone.view for zone in self.stages]
        for zone in self.stages:
            zone.exclusion = Exclusion(zone.model, zone.view, views)

    def _start_zone(self, name: str | None, zone: Zone, before: ZoneStage | None = None) -> ZoneStage:
        """It takes over the adaptation of the stage that had its name, or is that stage if nothing has changed."""
        model, source, settings = zone.model, self._source, self._settings
        if model.snapshot.is_mainly_detector and source.kind != "folder" and zone.dwell is None:
            zone = replace(zone, items=zone.items or "many")
        if before and before.zone == zone and bool(before.region) == bool(zone.roi):
            return before
        if before and before.model is model:
            adaptation = before.adaptation
        else:
            context = Context(model.store, self.live, model.budget, partial(self._emit, zone=name), self._stop)
            mode = settings.adapt or ("off" if source.kind == "folder" else "continual")
            adaptation = create_adaptation(mode, context, model.snapshot, self._plastic)
            adaptation.freeze(self._layout_file.layout.frozen and mode != "off")
        adaptation.sees_crops = bool(zone.items)
        if zone.items:
            return CountingStage(name, zone, source, settings, adaptation, self._totals, self._item_ids)
        return ZoneStage(name, zone, source, settings, adaptation)

    def _replace(self, zones: Zones, size: tuple[int, int]) -> None:
        before = {zone.name: zone for zone in self.stages}
        stages = list(self.stages)
        try:
            for name, zone in zones.items():
                stages.append(self._start_zone(name, zone, before.get(name)))
                stages[-1].place(size)
            new = stages[len(before) :]
            for event in [event for old in self.stages if old not in new for event in old.interrupt()]:
                self._emit(event)
            for stage in new:
                stage.announces_states |= self._announces_states
            self._totals.count_in([zone.name for zone in new if zone.zone.items])
            self.stages = new
            self._set_exclusions()
        finally:
            for unused in {zone.adaptation for zone in stages} - {zone.adaptation for zone in self.stages}:
                unused.close()
        self._emit(Event("zones_changed", "the zones were changed"))
