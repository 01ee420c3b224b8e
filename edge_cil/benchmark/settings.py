"""The settings of `benchmark`."""

from dataclasses import dataclass
from typing import Literal

from edge_cil_runtime.settings import AdaptMode, BackendName, PlasticSettings, Settings, setting

PAPERS_SEED = 1993


@dataclass(frozen=True)
class ProtocolSettings(Settings):
    init: int = setting(0, "The number of classes in the first task. 0 means as many as in the others.", least=0)
    increment: int | None = setting(
        None, "The number of classes in each later task.  [default: 10, or one task for each DATA]", least=1
    )
    shuffle: bool = setting(True, "Permute the classes of a single DATA by the seed, as LAMDA-PILOT does.")
    class_order: str | None = setting(None, "A file of class names, one a line; an empty line ends a task.")
    first_task: int = setting(1, "Move this task to the front.", least=1)
    holdout: float = setting(0.0, "Test on this fraction of the training images, and not on test/.", least=0, most=0.9)
    fraction: float = setting(1.0, "Train on this fraction of each class's images.", least=0.0001, most=1)
    test_fraction: float = setting(1.0, "Test on this fraction of each class's images.", least=0.0001, most=1)


@dataclass(frozen=True)
class BenchmarkSettings(Settings):
    out: str = setting("benchmark-output", "The folder for the results and each run's model.")
    cache: str | None = setting(None, "The folder for embeddings and adapters.  [default: OUT/cache]")
    backend: BackendName = setting("torch", "The engine that answers the test images. The model is exported for it.")
    latency_backend: BackendName | None = setting(
        None, "The engine that answers the timed images.  [default: --backend]"
    )
    precision: Literal["auto", "fp32", "fp16", "int8"] = setting("auto", "The precision of the exported models.")
    latency_images: int = setting(64, "The number of test images to time. 0 turns timing off.", least=0)
    final_only: bool = setting(False, "Test only after the last task.")
    tsne: bool = setting(False, "Plot the first tasks' embeddings with t-SNE.")


@dataclass(frozen=True)
class Condition:
    """One way to test a model. All conditions of a method and seed share its training."""

    adapt: AdaptMode
    order: Literal["shuffled", "sorted"]
    top_k: int
    corruption: str | None
    plastic: PlasticSettings | None
