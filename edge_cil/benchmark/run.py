"""`benchmark`: every method, seed and condition that was asked for, and the files that report them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from edge_cil.benchmark.experiment import Experiment
from edge_cil.benchmark.presets import PRESETS, Preset
from edge_cil.benchmark.protocol import plan_tasks, read_data
from edge_cil.benchmark.report import write_reports
from edge_cil.benchmark.settings import PAPERS_SEED, BenchmarkSettings, Condition, ProtocolSettings
from edge_cil.benchmark.table import average_seeds
from edge_cil.corruptions import parse_corruption
from edge_cil.training.backbone import load_pretrained
from edge_cil.training.settings import TrainSettings, resolve_settings
from edge_cil.training.worker import join_ranks
from edge_cil_runtime.errors import EdgeCilError, require
from edge_cil_runtime.settings import LoadSettings, PlasticSettings

log = logging.getLogger("edge_cil")

CLEAN = "none"


@dataclass(frozen=True)
class Request:
    """The options that the user gave. Each combination of the lists is a run; an empty list means the default."""

    data: Sequence[str]
    preset: str | None = None
    methods: Sequence[str] = ()
    seeds: Sequence[int] = ()
    adapts: Sequence[Any] = ()
    orders: Sequence[Any] = ()
    top_ks: Sequence[int] = ()
    corruptions: Sequence[str] = ()
    protocol: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    plastic: Mapping[str, Any] = field(default_factory=dict)


def benchmark(request: Request, settings: BenchmarkSettings) -> dict[str, Any]:
    join_ranks()
    for module in ("matplotlib", *(["sklearn"] if settings.tsne else [])):  # before the work, not after it
        require(module, "research")
    preset = PRESETS[request.preset] if request.preset else None
    protocol = ProtocolSettings(**{**(preset.protocol if preset else {}), **request.protocol})
    methods = request.methods or [preset.method if preset else TrainSettings.method]
    conditions = {method: _conditions(request, method, preset) for method in methods}
    recipes = [
        resolve_settings(
            {**request.training, "method": method, "seed": seed, "tasks": 1},
            preset.training(method) if preset else None,
        )
        for method, seed in product(methods, request.seeds or [PAPERS_SEED])
    ]
    _check_backends(settings, recipes[0])
    data = read_data(request.data, protocol)
    plans = [plan_tasks(data.groups, protocol, recipe.seed) for recipe in recipes]
    pretrained = load_pretrained(*recipes[0].pretrained)
    runs = []
    for recipe, tasks in zip(recipes, plans, strict=True):
        experiment = Experiment(data, tasks, recipe, pretrained, settings)
        log.info("%s with seed %d, in %s", recipe.method, recipe.seed, experiment.folder)
        images = [sum(len(split[name]) for name in experiment.names) for split in (data.train, data.test)]
        training = asdict(recipe) | {"backbone": pretrained.backbone.name}
        for condition, results in zip(
            conditions[recipe.method], experiment.run(conditions[recipe.method]), strict=True
        ):
            run = {
                "method": recipe.method,
                "seed": recipe.seed,
                **asdict(condition),
                "class_order": experiment.names,
                "task_sizes": [len(task) for task in tasks],
                "train_images": images[0],
                "test_images": images[1],
                **results,
                "model": str(experiment.store.folder),
                "training": training,
                "protocol": asdict(protocol),
            }
            runs.append(run | {"published": _published(preset, run) if preset else None})
    report = {"data": list(request.data), "preset": request.preset, "runs": runs, "summary": average_seeds(runs)}
    write_reports(Path(settings.out), report)
    return report


def _check_backends(settings: BenchmarkSettings, recipe: TrainSettings) -> None:
    """Check this at the start, because the first export comes after hours of training."""
    for backend in {settings.backend, settings.latency_backend or "torch"} - {"torch"}:
        if recipe.tuning != "adapter":
            raise EdgeCilError(f"{recipe.tuning} runs on torch only, not on {backend}")
        if backend != "auto":
            require(backend, "tensorrt" if backend == "tensorrt" else "all")


def _conditions(request: Request, method: str, preset: Preset | None) -> list[Condition]:
    plastic = PlasticSettings(**{**(preset.plastic if preset else {}), **request.plastic})
    corruptions = [None if name.lower() == CLEAN else name for name in request.corruptions or [CLEAN]]
    for corruption in filter(None, corruptions):
        parse_corruption(corruption)
    return [
        Condition(adapt, order, top_k, corruption, plastic if adapt == "plastic" else None)
        for adapt, order, top_k, corruption in product(
            request.adapts or [_own_adaptation(method)],
            request.orders or ["shuffled"],
            request.top_ks or [LoadSettings.top_k],
            corruptions,
        )
    ]


def _own_adaptation(method: str) -> Any:
    return "plastic" if method == "plastic" else "off"


def _published(preset: Preset, run: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the paper's figures for this method, and every way in which this run differs from the paper's."""
    method, tuning = run["method"], run["training"]["tuning"]
    figures = preset.published.get(method if tuning == "adapter" else f"{method}+{tuning}")
    if figures is None:
        return None
    recipe = resolve_settings(
        {"method": method, "tuning": tuning, "seed": PAPERS_SEED, "tasks": 1}, preset.training(method)
    )
    pairs = [
        (run["training"], asdict(recipe)),
        (run["protocol"], asdict(ProtocolSettings(**preset.protocol))),
        (run["plastic"] or {}, asdict(PlasticSettings(**preset.plastic))),
        (run, {"adapt": _own_adaptation(method), "top_k": 5, "corruption": None}),
        (run, dict(zip(("train_images", "test_images"), preset.images or (), strict=False))),
    ]
    differs = [name for ours, papers in pairs for name, value in papers.items() if ours.get(name, value) != value]
    return {"average": figures[0], "final": figures[1], "differs_in": differs}
