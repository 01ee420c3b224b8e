"""A trained class and a taught one compete on equal terms in int8."""

import shutil

import numpy as np
from PIL import Image

import edge_cil
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.editor import Editor
from tests.conftest import TINY


def engines(folder, name):
    draft = Editor(Store(folder)).read()
    return set(draft.photos(draft.entry(name)).engines.tolist())


def test_a_taught_class_does_not_beat_a_trained_one_of_the_same_photos(tmp_path, shared_data):
    """Each trained class gets a taught rival, from copies of its photos in which one pixel differs."""
    classes = sorted((shared_data / "trashnet/train").iterdir())[:4]
    for folder in classes:
        (tmp_path / "data" / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:10]:
            shutil.copy(path, tmp_path / "data" / folder.name)
    edge_cil.train(tmp_path / "model", tmp_path / "data", backbone=TINY, epochs=0, keep_photos=False)
    edge_cil.export(tmp_path / "model", target="onnxruntime", precision="int8")
    with edge_cil.load(tmp_path / "model", top_k=8) as model:
        wins = []
        for folder in classes:
            copies = [np.array(Image.open(path)) for path in (tmp_path / "data" / folder.name).iterdir()]
            for copy in copies:
                copy[0, 0] ^= 1
            model.teach(f"taught {folder.name}", copies)
        for folder in classes:
            for path in sorted((shared_data / "trashnet/test" / folder.name).iterdir())[:15]:
                ranking = [one.label for one in model.predict(path).top]
                wins.append(ranking.index(f"taught {folder.name}") < ranking.index(folder.name))
    assert 0.25 < np.mean(wins) < 0.75


def test_kept_photos_are_enough_for_int8_and_are_embedded_by_the_engine_that_answers(tmp_path, trained, photos):
    device, workstation = tmp_path / "device", shutil.copytree(trained, tmp_path / "workstation")
    edge_cil.export(trained, out=device, with_photos=True, target="onnxruntime", precision="fp32")
    with edge_cil.load(device) as model:
        assert model.store.manifest().sources == ()
    assert [one.precision for one in edge_cil.export(device, target="onnxruntime")] == ["int8"]
    with edge_cil.load(workstation) as model:
        model.teach("key", photos / "extra/key")
        model.sync(device)
    with edge_cil.load(device) as model:
        first = model.snapshot.encoder.int8_id
    assert first and (engines(workstation, "key"), engines(device, "key")) == ({0}, {first})
    edge_cil.train(device, photos / "test", epochs=0)
    with edge_cil.load(device) as model:
        assert engines(device, "key") - {0} == {model.snapshot.encoder.int8_id} != {first}
