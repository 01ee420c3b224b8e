"""Writers that get killed, or race. This runs as a program: forks are quick, but unsafe under pytest's threads."""

import os
import random
import shutil
import signal
import sys
import time
import traceback
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from edge_cil_runtime.classify.looks import LOOK_SIZE
from edge_cil_runtime.model.changelog import ChangeLog
from edge_cil_runtime.model.kept import to_jpeg
from edge_cil_runtime.model.photos import Photos
from edge_cil_runtime.model.store import Store
from edge_cil_runtime.teach.draft import Draft, load_classifier
from edge_cil_runtime.teach.editor import Editor
from edge_cil_runtime.teach.packs import Pack, write_pack


def fork(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def status_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def make_pack(folder, name, seed):
    manifest, generator = Store(folder).manifest(), np.random.default_rng(seed)
    embeddings = generator.normal(size=(3, manifest.network.embedding_width)).astype(np.float32)
    photos = Photos.of([generator.bytes(8).hex() for _ in embeddings], np.zeros((3, LOOK_SIZE)), embeddings)
    changes = ChangeLog()
    changes.add(name, dict.fromkeys(photos.ids, ""))
    jpegs = dict.fromkeys(photos.ids, to_jpeg(Image.new("RGB", (8, 8)), 8))
    write_pack(folder.parent / f"{seed}.pack", Pack.of(manifest, changes.records(), photos, jpegs))
    return folder.parent / f"{seed}.pack"


def whole_classes(folder):
    """The class names, once every file is verified and the stored head is seen to fit these very classes."""
    store = Store(folder)
    manifest = store.manifest()
    for digest in manifest.blobs():
        store.get(digest)
    for shard in manifest.log.items():
        store.get_shard(*shard)
    draft = Draft(store, manifest)
    assert manifest.format == 1 or draft.refit() == manifest
    assert {one.name: set(one.photos) for one in draft.log.all_classes()} == {
        entry.name: draft.ids(entry.name) for entry in manifest.classes
    }
    for entry in manifest.classes if manifest.keep_photos else ():
        assert entry.name in ("blue", "green", "red") or all(map(store.kept.read, draft.ids(entry.name)))
    return set(load_classifier(store).names)


def kill_at_random(folder):
    chooser = random.Random(0)
    Editor(Store(folder)).configure(keep_photos=True)
    packs = {f"class {number}": make_pack(folder, f"class {number}", number) for number in range(6)}
    names, acknowledged, unfinished = whole_classes(folder), 0, 0

    def write(steps, pipe):
        editor = Editor(Store(folder))
        for verb, *arguments in steps:
            os.write(pipe, b".")  # it starts, and the one before is acknowledged
            getattr(editor, verb)(*arguments)
        os.write(pipe, b".")
        signal.pause()

    for _ in range(100):
        steps, states = [], [names]
        for _ in range(30):
            name = chooser.choice(list(packs))
            steps.append(("forget", name) if name in states[-1] else ("merge", packs[name], True))
            states.append(states[-1] ^ {name})
            if chooser.random() < 0.3:
                undo = chooser.random() < 0.7
                steps.append(("undo" if undo else "purge",))
                states.append(states[-2] if undo else states[-1])
        reader, writer = os.pipe()
        pid = fork(partial(write, steps, writer))
        os.close(writer)
        with open(reader, "rb", buffering=0) as pipe:
            pipe.read(1)
            started = time.perf_counter()
            pipe.read(1)
            time.sleep(chooser.uniform(0, min(0.1, time.perf_counter() - started)))  # within about one change
            os.kill(pid, signal.SIGKILL)
            assert status_of(pid) == -signal.SIGKILL
            done = 1 + len(pipe.read())
        names = whole_classes(folder)
        assert names in states[done : done + 2], (names, done)
        acknowledged += done
        unfinished += any(folder.rglob("*.partial"))
    Editor(Store(folder)).merge(make_pack(folder, "last", 99))
    assert whole_classes(folder) == names | {"last"}
    assert not any(folder.rglob("*.partial"))
    Editor(Store(folder)).purge()
    assert len(Store(folder).kept.ids()) == 3 * len(names - {"blue", "green", "red"}) + 3
    print(f"{acknowledged} changes acknowledged, {unfinished} kills left a partial file")


def kill_at_each_step(folder):
    """Before each file is renamed or deleted: in a change that migrates, a purge and a model's first revision."""
    os.fsync = lambda _: None  # a kill loses nothing that the system has accepted
    pack, before, copy = make_pack(folder, "new", 0), whole_classes(folder), folder.parent / "copy"

    def create():
        source, store = Store(folder), Store(copy)
        with store.locked():
            source.copy_blobs(source.manifest(), store)
            store.commit(source.manifest(), "create")

    def die_at(step, work):
        steps = count()
        events = ("os.rename", "os.remove")
        sys.addaudithook(lambda event, _: event in events and next(steps) == step and os.kill(os.getpid(), 9))
        work()

    jobs = {
        lambda: Editor(Store(copy)).merge(pack): [before, before | {"new"}],
        lambda: Editor(Store(copy)).purge(): [before],
        create: [None, before],
    }
    for work, allowed in jobs.items():
        seen = []
        for step in count():
            shutil.rmtree(copy, ignore_errors=True)
            if work is not create:
                shutil.copytree(folder, copy)
            status = status_of(fork(partial(die_at, step, work)))
            assert status in (0, -signal.SIGKILL)
            seen.append(whole_classes(copy) if Store(copy).exists() else None)
            assert seen[-1] in allowed
            if seen[-1] is None:
                Store(copy).check_vacant()
            else:
                editor = Editor(Store(copy))
                assert ("merge 1 class" in str(editor.history())) == ("new" in seen[-1])
                editor.forget("red")
                assert {entry.name for entry in editor.undo().classes} == seen[-1]
            if status == 0:
                break
        assert step > 5 and (seen[0], seen[-1]) == (allowed[0], allowed[-1])


def race(folder):
    before, revision = whole_classes(folder), Store(folder).manifest().revision
    jobs = [
        [make_pack(folder, name, 100 * writer + n) for n, name in enumerate(["shared", f"writer {writer}"] * 6)]
        for writer in range(4)
    ]

    def write(packs):
        for pack in packs:
            Editor(Store(folder)).merge(pack)

    assert [status_of(pid) for pid in [fork(partial(write, packs)) for packs in jobs]] == [0] * 4
    images = {one["name"]: one["images"] for one in Editor(Store(folder)).classes() if one["name"] not in before}
    assert images == {"shared": 4 * 6 * 3, **{f"writer {writer}": 6 * 3 for writer in range(4)}}
    assert whole_classes(folder) == before | images.keys()
    assert Store(folder).manifest().revision == revision + 4 * 12


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
