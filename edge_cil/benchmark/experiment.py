"""One method and seed: a model that learns task after task, and is tested in between."""

import csv
import json
import logging
import random
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from edge_cil.api import export
from edge_cil.benchmark import metrics
from edge_cil.benchmark.answering import answer_as_stream, answer_in_batches, measure_latency
from edge_cil.benchmark.cache import CachedWorker, key_of, source_digest
from edge_cil.benchmark.protocol import Data, Tasks
from edge_cil.benchmark.settings import BenchmarkSettings, Condition
from edge_cil.console import progress
from edge_cil.evaluation import percent
from edge_cil.training.adapter import has_bf16
from edge_cil.training.backbone import Pretrained
from edge_cil.training.settings import TrainSettings
from edge_cil.training.train import Trainer, scan
from edge_cil_runtime.classify.classifier import Answer, Classifier
from edge_cil_runtime.classify.heads import Head, unit
from edge_cil_runtime.model.files import write_atomically
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.network.device import best_device
from edge_cil_runtime.pipeline.streaming import StreamingModel
from edge_cil_runtime.settings import BackendName, LoadSettings
from edge_cil_runtime.teach.draft import Draft, load_classifier

log = logging.getLogger("edge_cil")


class Experiment:
    def __init__(
        self, data: Data, tasks: Tasks, training: TrainSettings, pretrained: Pretrained, settings: BenchmarkSettings
    ) -> None:
        self.data, self.tasks, self.training, self.pretrained = data, tasks, training, pretrained
        self.settings, self.network = settings, pretrained.network(training)
        self.names = [name for task in tasks for name in task]
        recipe = asdict(
            replace(training, backbone="")
        )  # a backbone has many spellings, and the network already identifies it
        code = source_digest("edge_cil", "edge_cil_runtime")
        key = key_of(code, self.network.digest(), recipe, tasks, data.content(data.train, self.names))
        self.folder = Path(settings.out, "runs", f"{training.method}-seed{training.seed}-{key[:10]}")
        self.store = Store(self.folder / "model")

    def run(self, conditions: Sequence[Condition]) -> list[dict[str, Any]]:
        """Return each condition's results. Finished stages are read from disk, but latency is always measured."""
        cache = Path(self.settings.cache or Path(self.settings.out, "cache"))
        self.worker = CachedWorker(cache, self.data.keys, self.network, self.pretrained.weights, self.pretrained.norms)
        scan({name: self.data.train[name] + self.data.test[name] for name in self.names}, self.worker)
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            files = {condition: self._results_path(condition) for condition in conditions}
            results = {condition: _read_results(files[condition]) for condition in conditions}
            tested = range(len(self.tasks) if self.settings.final_only else 1, len(self.tasks) + 1)
            for stage in tested:
                for condition in [condition for condition in conditions if str(stage) not in results[condition]]:
                    self._bring_to(stage)
                    result = results[condition][str(stage)] = self._test(stage, condition)
                    write_atomically(files[condition], json.dumps(results[condition]).encode())
                    log.info(
                        "%s, task %d of %d: %.2f%%", self.training.method, stage, len(self.tasks), result["accuracy"]
                    )
            self._bring_to(len(self.tasks))
            prototypes = self._describe_prototypes()
            return [
                metrics.summarise([results[condition][str(stage)] for stage in tested])
                | results[condition][str(len(self.tasks))]["last"]
                | self._time(condition)
                | prototypes
                for condition in conditions
            ]

    def _results_path(self, condition: Condition) -> Path:
        engine = self.settings.backend, self.settings.backend != "torch" and self.settings.precision
        return (
            self.folder
            / f"results-{key_of(asdict(condition), engine, self.data.content(self.data.test, self.names))[:10]}.json"
        )

    def _bring_to(self, stage: int) -> None:
        """Make the model hold exactly this many tasks. Forgetting is exact, so it can also go back."""
        held = {entry.name for entry in self.store.manifest().classes} if self.store.exists() else set()
        if later := held - {name for task in self.tasks[:stage] for name in task}:
            with self.store.locked():
                draft = Draft(self.store, self.store.manifest())
                for name in later:
                    draft.remove(name)
                draft.commit(f"return to task {stage}")
        for task in [task for task in self.tasks[:stage] if not held.issuperset(task)]:
            trainer = Trainer(
                self.store.folder, asdict(self.training), self.pretrained, lambda *_: self.worker, keep_photos=False
            )
            trainer.learn({name: self.data.train[name] for name in task}, self.data.sources[task[0]], restore=True)

    def _images(self, stage: int, condition: Condition) -> list[tuple[Path, str]]:
        images = [(path, name) for task in self.tasks[:stage] for name in task for path in self.data.test[name]]
        if condition.order == "shuffled":
            random.Random(self.training.seed).shuffle(images)
        return images

    def _test(self, stage: int, condition: Condition) -> dict[str, Any]:
        images = self._images(stage, condition)
        paths, truth = [path for path, _ in images], [name for _, name in images]
        if condition.adapt == "off" and self.settings.backend == "torch":
            classifier = load_classifier(self.store)
            answers = answer_in_batches(classifier, self.worker, paths, condition)
            engine = {"backend": "torch", "precision": "bf16" if has_bf16(best_device()) else "fp32"}
        else:
            with self._open(self.settings.backend, stage, condition) as model:
                classifier, answers = model.classifier, answer_as_stream(model, paths, condition)
                backend = model.snapshot.encoder
                engine = {"backend": backend.name, "precision": backend.precision}
        answered = [answer.names[int(answer.probabilities.argmax())] for answer in answers]
        result = metrics.score_stage(self.tasks[:stage], truth, answered)
        if not self.settings.final_only:
            result["frozen"] = self._frozen_accuracy(stage, condition)
        if stage == len(self.tasks):
            result["last"] = {
                **engine,
                "passes": round(float(np.mean([answer.passes for answer in answers])), 3),
                "top_k_recall": _top_k_recall(classifier, answers, truth, condition.top_k),
                **metrics.diagnose(self.tasks, truth, answered),
            }
        return result

    def _frozen_accuracy(self, stage: int, condition: Condition) -> float | None:
        """Return the baseline for forward transfer: the accuracy of frozen class means on the newest task."""
        names, newest = [name for task in self.tasks[:stage] for name in task], self.tasks[stage - 1]
        train, test = (
            [path for name in some for path in images[name]]
            for some, images in ((names, self.data.train), (newest, self.data.test))
        )
        with progress("frozen reference", len(train) + len(test)) as advance:
            learned = self.worker.embed(train, None, advance)
            tested = self.worker.embed_test(test, None, condition.corruption, advance)
        classes = np.split(learned, np.cumsum([len(self.data.train[name]) for name in names[:-1]], dtype=int))
        answered = Head(unit(np.stack([own.mean(0) for own in classes]))).cosines(tested).argmax(1)
        return percent(np.array(names)[answered] == [name for name in newest for _ in self.data.test[name]])

    def _time(self, condition: Condition) -> dict[str, Any]:
        if not self.settings.latency_images:
            return {"latency_ms": None, "frames_per_second": None, "timed_on": None}
        images = self._images(len(self.tasks), condition)
        chosen = np.unique(np.linspace(0, len(images) - 1, self.settings.latency_images, dtype=int))
        with self._open(self.settings.latency_backend or self.settings.backend, len(self.tasks), condition) as model:
            return measure_latency(model, [images[index][0] for index in chosen], condition)

    def _open(self, backend: BackendName, stage: int, condition: Condition) -> StreamingModel:
        if backend != "torch":
            self._export(backend, stage)
        return StreamingModel(self.store.folder, LoadSettings(backend, condition.top_k))

    def _export(self, target: str, stage: int) -> None:
        """Export once, as for a device: calibrate on the training images so far, and keep it for later tasks."""
        asked, precision = self.store.cache / f"{target}.precision", self.settings.precision
        if asked.exists() and asked.read_text() == precision:
            return
        seen = [
            (path.absolute(), name) for task in self.tasks[:stage] for name in task for path in self.data.train[name]
        ]
        with tempfile.TemporaryDirectory() as folder:
            table = Path(folder, "seen.csv")
            with table.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("path", "label"), *seen])
            export(self.store.folder, table, target=target, precision=precision)
        write_atomically(asked, precision.encode())

    def _describe_prototypes(self) -> dict[str, Any]:
        draft = Draft(self.store, self.store.manifest())
        photos = [draft.photos(draft.entry(name)) for name in self.names]
        spaces = {
            "raw": [one.raw for one in photos],
            "augmented": [one.adapted for one in photos if one.has_adapted.all()],
        }
        described: dict[str, Any] = {
            "prototype_similarity": {
                space: metrics.prototype_similarity([own.mean(0) for own in classes])
                for space, classes in spaces.items()
            }
        }
        if self.settings.tsne:
            described["tsne"] = {space: metrics.tsne(classes) for space, classes in spaces.items() if classes}
        return described


def _top_k_recall(classifier: Classifier, answers: Sequence[Answer], truth: Sequence[str], top_k: int) -> float | None:
    """Return how often the first pass's top K classes include the right one."""
    logits = classifier.head.logits(np.stack([answer.embedding for answer in answers]))
    shortlists = np.array(classifier.names)[np.argsort(-logits, axis=1, kind="stable")[:, :top_k]]
    return percent((shortlists == np.array(truth)[:, None]).any(1))


def _read_results(path: Path) -> dict[str, Any]:
    """Return the results by stage. If the file is missing or damaged, its tests are run again."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
