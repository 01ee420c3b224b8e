import numpy as np
import pytest

import edge_cil
from edge_cil import EdgeCilError, PlasticSettings
from edge_cil_runtime.classify.preprocess import load_pixels
from edge_cil_runtime.sinks.base import Sink

pytestmark = pytest.mark.workstation
torch = pytest.importorskip("torch")

from edge_cil_runtime.adapt.gradients import TrainableNetwork  # noqa: E402
from edge_cil_runtime.adapt.student import Student  # noqa: E402

QUICK = {"views": 2, "batch": 4, "temperature": 4.0}


@pytest.fixture(scope="module")
def loaded(exported):
    with edge_cil.load(exported, backend="onnxruntime") as model:
        yield model


@pytest.fixture(scope="module")
def pictures(loaded, photos):
    preprocessing = loaded.classifier.manifest.network.preprocessing
    return np.stack([load_pixels(path, preprocessing) for path in sorted(photos.glob("test/*/000.jpg"))[:4]])


def student_of(model, micro_batch=64, **settings):
    network = TrainableNetwork(model.store, model.classifier)
    network.micro_batch = micro_batch
    return network, Student(network, PlasticSettings(**{**QUICK, **settings}))


@pytest.mark.parametrize("micro_batch", [1, 2, 64])
def test_the_gradient_is_that_of_the_papers_equations(loaded, pictures, micro_batch):
    network, student = student_of(loaded, micro_batch, views=3, momentum=0.5, lr=1.0)
    head = network.head(loaded.classifier)
    first, _ = student.adapt(pictures, loaded.classifier)  # moves the teacher off the stored values
    teacher = 0.5 * network.stored + 0.5 * network.tensor(first)  # equation 5
    student.reset()
    views = student.views(pictures)
    student.accumulate(views, head)

    def probabilities(view, norms):
        return (head.logits(network.backbone(view[None], norms))[0] / QUICK["temperature"]).softmax(0)

    norms, entropies, divergences = network.stored.clone().requires_grad_(), 0, 0
    for image in views:
        marginal = sum(probabilities(view, norms) for view in image) / len(image)  # equation 1
        entropies = entropies - sum(p * p.log() for p in marginal)  # equation 2
        for view in image:
            pairs = zip(probabilities(view, norms), probabilities(view, teacher), strict=True)
            divergences = divergences + sum(s * (s / t).log() for s, t in pairs) / len(image)  # equation 3
    [without_teacher] = torch.autograd.grad(entropies / len(views), norms, retain_graph=True)
    [expected] = torch.autograd.grad((entropies + 0.1 * divergences) / len(views), norms)  # equation 4
    assert (student.norms.grad - expected).norm() < 1e-3 * expected.norm() < (without_teacher - expected).norm()


def test_a_reset_leaves_nothing_of_the_batch_before(loaded, pictures):
    def second_batch(reset):
        _, student = student_of(loaded, views=1, kl_weight=0, reset=reset)
        student.adapt(pictures[:2], loaded.classifier)
        return student.adapt(pictures[2:], loaded.classifier)[0]

    alone, _ = student_of(loaded, views=1, kl_weight=0)[1].adapt(pictures[2:], loaded.classifier)
    assert np.array_equal(second_batch(reset=True), alone)
    assert not np.allclose(second_batch(reset=False), alone)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch"])
def test_after_a_hand_over_the_engine_agrees_with_torch(exported, pictures, backend):
    with edge_cil.load(exported, backend=backend) as model:
        network, student = student_of(model, lr=0.5)
        norms, _ = student.adapt(pictures, model.classifier)
        expected = network.backbone(network.tensor(pictures[:1]), network.tensor(norms))[0].cpu().numpy()
        adapted, stored = (model.snapshot.embed(pictures[:1], norms=one) for one in (norms, model.classifier.norms))
        error = np.linalg.norm(adapted - expected)
        assert error < 0.01 * np.linalg.norm(expected)
        assert error < 0.2 * np.linalg.norm(stored - expected)


def test_in_line_it_repeats_counts_its_passes_and_leaves_the_model_alone(loaded, photos):
    def run(**options):
        return list(loaded.stream(photos / "test" / "gear", **options))

    before = run()
    first, second = (run(adapt="plastic", plastic=PlasticSettings(**QUICK, lr=0.5)) for _ in range(2))
    assert [one.top for one in first] == [one.top for one in second] != [one.top for one in before]
    assert all(one.passes >= 7 and one.adaptation == "adapting" for one in first)
    assert [one.top for one in run()] == [one.top for one in before]


@pytest.mark.parametrize(
    "settings",
    [{"steps": 0}, {"parameters": "all"}, {"parameters": "biases"}, {"sar": True, "views": 1, "temperature": 0.3}],
)
def test_each_variant_changes_the_answers_and_not_the_next_run(loaded, photos, settings):
    folder, plastic = photos / "test" / "key", PlasticSettings(**{**QUICK, **settings})
    frozen = [one.top for one in loaded.stream(folder)]
    first, second = (list(loaded.stream(folder, adapt="plastic", plastic=plastic)) for _ in range(2))
    assert [one.top for one in first] == [one.top for one in second] != frozen
    assert {one.adaptation for one in first} == {"adapting"}


def test_under_a_budget_a_batch_is_answered_by_the_student_before(exported, photos):
    with edge_cil.load(exported, budget_ms=60_000) as model:
        frozen = list(model.stream(photos / "first" / "gear"))
        delayed = list(model.stream(photos / "first" / "gear", adapt="plastic", plastic=PlasticSettings(**QUICK)))
        with pytest.raises(EdgeCilError, match="LayerNorm alone"):
            model.stream(photos / "first", adapt="plastic", plastic=PlasticSettings(parameters="all"))
    assert [a.top == b.top for a, b in zip(frozen, delayed, strict=True)] == [True] * 4 + [False] * 4


def test_values_that_are_not_finite_never_reach_the_engine(loaded, photos):
    notices, sink = [], Sink()
    sink.on_event = notices.append
    stream = loaded.stream(
        photos / "first" / "gear", adapt="plastic", plastic=PlasticSettings(**QUICK, lr=1e38, steps=3)
    )
    stream.sinks.append(sink)
    answers = list(stream)
    assert [one.top for one in answers] == [one.top for one in loaded.stream(photos / "first" / "gear")]
    assert answers[-1].adaptation == "failed"
    assert [notice.kind for notice in notices] == ["adaptation_failed"]
    assert "not finite" in notices[0].message


def test_it_waits_for_classes(model, photos):
    with edge_cil.load(model) as loaded:
        for entry in loaded.classes():
            loaded.forget(entry["name"])
        answers = list(loaded.stream(photos / "test" / "gear", adapt="plastic", plastic=PlasticSettings(**QUICK)))
    assert {(one.label, one.adaptation) for one in answers} == {(None, "adapting")}
