"""Recognises the names of training, test and validation splits, in folder names and in a table's cells."""

import re
from collections.abc import Collection
from typing import Literal

Split = Literal["train", "test"]

WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation", "holdout"), "val"),
}
FILLERS = {"", "data", "dataset", "images", "set", "split"}
CHOICES = {"train": ("train",), "test": ("test", "val")}  # what may serve as each split, the preferred one first


def recognise_splits(names: Collection[str]) -> dict[str, str]:
    """Map each name of a split to "train", "test" or "val". Words that all names share are ignored, as in seg_train."""
    words = {name: set(re.split(r"[\W_]+", name.casefold())) for name in names}
    ignored = FILLERS | (set.intersection(*words.values()) - WORDS.keys() if len(words) > 1 else set())
    rest = {name: " ".join(own - ignored).removesuffix("set") for name, own in words.items()}
    return {name: WORDS[word] for name, word in rest.items() if word in WORDS}


def has_train_and_another(splits: Collection[str]) -> bool:
    return "train" in splits and len(set(splits)) > 1
