"""Working folders inside a model. If their process is killed, the next change to the model deletes them."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from edge_cil_runtime.errors import EdgeCilError

PREFIX = ".scratch-"


@contextmanager
def scratch_folder(model: Path) -> Iterator[Path]:
    """Give an empty folder. A lock beside it, which the system releases when the process ends, marks it as in use."""
    remove_abandoned_scratch(model)
    folder = model / f"{PREFIX}{secrets.token_hex(8)}"
    with ExitStack() as stack:
        try:
            if not model.exists():
                model.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, model)
            stack.enter_context(_locked_then_removed(folder))
            folder.mkdir()
        except OSError as error:
            raise EdgeCilError(f"cannot write to {model}: {error.strerror}") from error
        yield folder


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def remove_abandoned_scratch(model: Path) -> None:
    for folder in {path.with_suffix("") for path in model.glob(f"{PREFIX}*")}:
        with suppress(OSError), _locked_then_removed(folder, timeout=0):  # filelock's Timeout is an OSError
            pass


@contextmanager
def _locked_then_removed(folder: Path, timeout: float = -1) -> Iterator[None]:
    lock = FileLock(folder.with_suffix(".lock"))
    lock.acquire(timeout)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()
