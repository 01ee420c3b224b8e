import csv
import json
import pickle
import re
import shutil
import tarfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import numpy as np
import pytest
import torch
from PIL import Image

import edge_cil
from edge_cil.benchmark.cache import embedding_modules
from edge_cil.benchmark.cifar import CIFAR100, download_cifar100
from edge_cil.benchmark.experiment import Experiment
from edge_cil.benchmark.run import Request, benchmark
from edge_cil.benchmark.settings import BenchmarkSettings
from edge_cil.training.worker import Worker
from tests.conftest import FIRST_TASK, SECOND_TASK, cli

MARKUP = "<img src=x>$_$"


@pytest.fixture(scope="module")
def data(tmp_path_factory, photos):
    folder = tmp_path_factory.mktemp("data")
    for task in ("first", "second"):
        shutil.copytree(photos / task, folder / "train", dirs_exist_ok=True)
    for name in FIRST_TASK + SECOND_TASK:
        shutil.copytree(photos / "test" / name, folder / "test" / name)
    return folder


@pytest.fixture
def run(tmp_path, data, backbone, monkeypatch):
    """In fp32 on the CPU, so that batches and streams agree on every image."""
    for module in ("training.adapter", "benchmark.experiment"):
        monkeypatch.setattr(f"edge_cil.{module}.has_bf16", lambda _: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(settings=(), training=(), protocol=(), **asked):
        training = {"backbone": backbone, "epochs": 1, **dict(training)}
        request = Request([str(data)], protocol={"increment": 2, **dict(protocol)}, training=training, **asked)
        return benchmark(request, BenchmarkSettings(**{"out": str(tmp_path), "latency_images": 0, **dict(settings)}))[
            "runs"
        ]

    return run


@pytest.fixture
def work(monkeypatch):
    """The images that are decoded for their ids, embedded and trained on."""
    counts = {"identify": 0, "embed_here": 0, "train": 0}

    def count(job, real):
        def counted(self, items, *arguments):
            items = list(items)
            counts[job] += sum(map(len, items)) if job == "embed_here" else len(items)
            return real(self, items, *arguments)

        monkeypatch.setattr(Worker, job, counted)

    for job in counts:
        count(job, getattr(Worker, job))
    return counts


def figures(runs):
    return [{name: value for name, value in run.items() if name != "model"} for run in runs]


def test_the_command_reports_each_method_and_seed_and_names_stay_text(tmp_path, data, backbone):
    data = shutil.copytree(data, tmp_path / "<b>data")
    for split in ("train", "test"):
        (data / split / "gear").rename(data / split / MARKUP)
    shutil.copy(data / "train" / "bolt" / "000.jpg", data / "test" / MARKUP / "sure-mistake.jpg")
    flags = [
        "--backbone",
        backbone,
        "--epochs",
        1,
        "--init",
        3,
        "--increment",
        2,
        "--latency-images",
        4,
        "--out",
        "=out",
    ]
    lists = ["--preset", "dpta-cifar100", "--method", "dpta, simplecil", "--seed", 1993, "--seed", 1]
    report = json.loads(cli("benchmark", data, *flags, *lists, "--tsne", "--json", cwd=tmp_path).stdout)
    runs = report["runs"]
    assert [(run["method"], run["seed"]) for run in runs] == [(m, s) for m in ("dpta", "simplecil") for s in (1993, 1)]
    for run in runs:
        assert sorted(run["class_order"]) == [MARKUP, "bolt", "bracket", "fuse", "washer"]
        assert [len(row) for row in run["accuracy_matrix"]] == [1, 2] and run["task_sizes"] == [3, 2]
        assert (
            run["final"]
            == run["accuracy_by_task"][-1]
            == round(100 - 100 * sum(n for *_, n in run["confusions"]) / 21, 2)
        )
        assert run["average"] == pytest.approx(np.mean(run["accuracy_by_task"]), abs=0.01)
        assert run["passes"] == (2 if run["method"] == "dpta" else 1)
        assert run["latency_ms"]["p50"] > 0 and run["timed_on"]["images"] == 4
        assert len(run["tsne"]["raw"]) == 40
    assert runs[0]["class_order"] != runs[1]["class_order"]
    assert [runs[0]["training"][name] for name in ("rank", "preprocessing", "epochs")] == [64, "papers", 1]
    assert (runs[0]["published"]["final"], runs[2]["published"]["final"]) == (88.6, 81.26)
    assert set(runs[0]["published"]["differs_in"]) == {
        "backbone",
        "epochs",
        "init",
        "increment",
        "train_images",
        "test_images",
    }
    assert report["summary"][0]["final"]["mean"] == pytest.approx((runs[0]["final"] + runs[1]["final"]) / 2, abs=0.01)
    with (tmp_path / "=out" / "results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["after_task_2"]) for row in rows] == [run["final"] for run in runs]
    assert all(row["model"].startswith("'=out") for row in rows)
    page = (tmp_path / "=out" / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page and MARKUP not in page and "<b>" not in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}


@pytest.mark.parametrize(("method", "corruption"), [("cascade", None), ("dpta", "dark:2"), ("ranpac", None)])
def test_batched_answers_are_those_of_eval_on_the_kept_model(run, data, method, corruption):
    recipe = {"epochs": 2, "lr": 0.1, "batch_size": 8}
    [result] = run(methods=[method], top_ks=[3], corruptions=[corruption or "none"], training=recipe)
    with edge_cil.load(result["model"], top_k=3) as model:
        report = edge_cil.evaluate(model, data, corruption=corruption)
    assert (result["final"], result["passes"]) == (report["accuracy"], report["passes"])
    assert result["top_k_recall"] >= result["final"] or method == "cascade"


def test_each_image_is_embedded_once_for_all_stages_methods_seeds_and_calls(run, work, tmp_path):
    asked = {"methods": ["simplecil", "dpta"], "seeds": [1, 2], "training": {"epochs": 0}}
    first = run(**asked)
    empty_pictures = 4 * 16  # of each new model
    assert work == {"identify": 60, "embed_here": 60 + empty_pictures, "train": 0}
    assert first[0]["forward_transfer"] == 0  # simplecil is the reference
    again = run({"out": str(tmp_path / "elsewhere"), "cache": str(tmp_path / "cache")}, **asked)
    assert work == {"identify": 60, "embed_here": 60 + 2 * empty_pictures, "train": 0}
    assert figures(again) == figures(first)


def test_the_cache_is_keyed_on_all_code_that_decodes_and_embeds_but_not_on_the_heads():
    modules = {name.removeprefix("edge_cil_runtime.") for name in embedding_modules()}
    assert {"bit_depth", "images", "classify.preprocess", "classify.looks", "network", "edge_cil.training"} <= modules
    assert modules.isdisjoint({"classify.fitting", "classify.unknowns", "classify.ranpac", "loaded"})


def test_a_stopped_run_resumes_and_a_new_trial_trains_nothing(run, work, tmp_path, monkeypatch):
    test = Experiment._test

    def stopped(self, stage, trial):
        if stage == 2:
            raise KeyboardInterrupt
        return test(self, stage, trial)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Experiment, "_test", stopped)
        run(methods=["dpta"])
    assert work["train"] == 32
    resumed = run(methods=["dpta"])
    both = run(methods=["dpta"], top_ks=[5, 1])
    assert work["train"] == 40 and both[0] == resumed[0]
    shutil.rmtree(resumed[0]["model"])
    assert run(methods=["dpta"]) == resumed and work["train"] == 40
    assert figures(run({"out": str(tmp_path / "unbroken")}, methods=["dpta"], top_ks=[5, 1])) == figures(both)


def test_damage_to_the_cache_or_the_results_only_costs_time(run, tmp_path):
    first = run(methods=["dpta"])
    for path in [*tmp_path.glob("cache/*/*/*"), *tmp_path.glob("runs/*/results-*")]:
        path.write_bytes(path.read_bytes()[:-5])
    assert run(methods=["dpta"]) == first


def test_an_exported_backend_answers_through_the_real_stream(run):
    [batched] = run(methods=["dpta"])
    [streamed] = run({"backend": "onnxruntime", "precision": "fp32", "latency_images": 3}, methods=["dpta"])
    assert (streamed["backend"], streamed["timed_on"]["backend"]) == ("onnxruntime", "onnxruntime")
    assert (streamed["accuracy_matrix"], streamed["passes"]) == (batched["accuracy_matrix"], batched["passes"])


def test_plastic_adapts_by_default_on_shuffled_and_sorted_streams(run, data):
    plastic = {"views": 2, "batch": 4, "lr": 1.0}
    runs = run({"final_only": True}, methods=["plastic"], orders=["shuffled", "sorted"], plastic=plastic)
    assert [(one["adapt"], one["order"], one["average"]) for one in runs] == [
        ("plastic", "shuffled", None),
        ("plastic", "sorted", None),
    ]
    [frozen] = run({"final_only": True}, methods=["plastic"], adapts=["off"])
    assert frozen["model"] == runs[0]["model"] and frozen["plastic"] is None
    assert [one["passes"] for one in (*runs, frozen)] == [7, 7, 1]
    assert any(one["confusions"] != frozen["confusions"] for one in runs)


def test_bad_requests_are_refused_before_any_training(run, work, tmp_path, data):
    with pytest.raises(edge_cil.EdgeCilError, match="no corruption 'rain'"):
        run(corruptions=["rain"])
    with pytest.raises(edge_cil.EdgeCilError, match="vpt runs on torch only"):
        run({"latency_backend": "onnxruntime"}, {"tuning": "vpt"})
    bad = data / "test" / "washer" / "bad.png"
    bad.write_text("no image")
    try:
        with pytest.raises(edge_cil.EdgeCilError, match=f"cannot read {bad}"):
            run()
    finally:
        bad.unlink()
    assert work["train"] == 0
    assert "not one of" in cli("benchmark", data, "--method", "dpta,ease", status=2).stderr


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_cifar_is_unpacked_from_torchvisions_archive(tmp_path, served, monkeypatch):
    """The archive is a small one in CIFAR's format, from a server of the test's own."""
    pixels, source = np.random.default_rng(0).integers(256, size=(3, 3072), dtype=np.uint8), tmp_path / "source"
    source.mkdir()
    images = {"data": pixels, "fine_labels": [1, 0, 1]}
    for name, content in {"train": images, "test": images, "meta": {"fine_label_names": ["apple", "road"]}}.items():
        (source / name).write_bytes(pickle.dumps(content))
    archive = tmp_path / CIFAR100.filename
    changes = {
        "url": f"{served}/{archive.name}",
        "tgz_md5": None,
        "train_list": [["train", None]],
        "test_list": [["test", None]],
    }
    for name, value in {**changes, "meta": {**CIFAR100.meta, "md5": None}}.items():
        monkeypatch.setattr(CIFAR100, name, value)
    with pytest.raises(edge_cil.EdgeCilError, match="cannot download CIFAR-100"):
        download_cifar100(tmp_path / "cifar")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(source, CIFAR100.base_folder)
    download_cifar100(tmp_path / "cifar")
    assert len(list(tmp_path.glob("cifar/*/road/*.png"))) == 4
    saved = np.asarray(Image.open(tmp_path / "cifar" / "test" / "apple" / "00001.png"))
    assert (saved == pixels[1].reshape(3, 32, 32).transpose(1, 2, 0)).all()
