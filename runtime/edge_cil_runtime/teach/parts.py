"""A lesson on good or defective parts. One pass of each photo gives both its embedding and its reference."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.model.origins import Mark
from edge_cil_runtime.model.references import CORRECTION
from edge_cil_runtime.snapshot import Snapshot
from edge_cil_runtime.teach.draft import Draft
from edge_cil_runtime.teach.features import Lesson
from edge_cil_runtime.teach.inspected import BATCH, References, poses_of, report_on
from edge_cil_runtime.teach.intake import DecodedPhoto
from edge_cil_runtime.teach.report import ENOUGH_GOOD
from edge_cil_runtime.threads import batched


@dataclass
class PartLesson:
    """It goes with the `Lesson` that adds the same photos to the class."""

    before: Draft
    made: References
    defective: bool
    ids: set[str] = field(default_factory=set)

    @classmethod
    def of(
        cls, draft: Draft, name: str, snapshot: Snapshot, marks: Mapping[Mark, bool | None], defective: bool
    ) -> "PartLesson | None":
        """Return None unless the class is inspected once it has these marks."""
        logged = draft.log.find(name)
        before = dict.fromkeys(logged.marks if logged else (), True)
        marked = before | {mark: on for mark, on in marks.items() if on is not None}
        if defective not in (True, False):
            raise EdgeCilError(f"defective must be True or False, not {defective!r}")
        if marked.get("inspect") and marked.get("empty"):
            raise EdgeCilError(f"{name!r} cannot both mean that nothing is there and be inspected")
        if defective and not (logged and marked.get("inspect")):
            command = draft.store.command("teach", name, "GOOD_PHOTOS", "--inspect")
            raise EdgeCilError(f"{name!r} is not inspected, so it cannot have known defects; first run: {command}")
        if not marked.get("inspect"):
            return None
        return cls(draft, References(snapshot, poses_of(draft.manifest, logged, draft.read)), bool(defective))

    def learn(self, photos: Iterable[DecodedPhoto], lesson: Lesson) -> Iterator[DecodedPhoto]:
        """Make the photos' references, and pass the photos on to the lesson with the embeddings that this gave."""
        self.made.embeddings = lesson.known
        for batch in batched(photos, BATCH):
            images = {self.before.log.id_in_use(one.id, one.format_1_id): one.image for one in batch}
            if new := [(id_, image) for id_, image in images.items() if id_ not in self.ids]:
                self.made.add(new, self.defective, self.before.manifest.keep_photos)
            self.ids.update(images)
            yield from batch

    def add_to(self, draft: Draft, name: str, held: set[str]) -> None:
        """`held` is what the class had before. A rejected one of those that is taught again becomes a reference."""
        renew = self.ids & held - draft.manifest.patches.keys() if len(self.ids) <= CORRECTION else set()
        draft.grade(name, self.ids, self.defective, renew)
        stored = draft.manifest.patches
        wanted = draft.log.patch_ids({*stored, *self.made.arrays}) - draft.log.scenes().keys()
        # A photo keeps the reference that it has, so that teaching it again changes nothing.
        new = {id_ for id_ in wanted & self.made.arrays.keys() if not (id_ in stored and draft.can_read(stored[id_]))}
        draft.add_patches({id_: self.made.arrays[id_] for id_ in new})
        draft.keep_larger(self.made.jpegs)

    def judge(self, draft: Draft, name: str) -> dict[str, Any]:
        """Return the fields of a `TeachReport` that differ for an inspected class."""
        logged = draft.log.find(name)
        assert logged
        report = report_on(draft.manifest, logged, draft.read, self.made.arrays)
        more = report.references < ENOUGH_GOOD
        return {
            "inspection": report,
            "suspects": report.suspects,
            "advice": report.advice,
            "more_photos_would_help": more,
        }
