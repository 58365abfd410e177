"""Temporary folders that go with their process, or with the next one if that was killed."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor

_PREFIX, _LOCK = "volcano-ray-", ".held-by-volcano-ray"


class Scratch:
    """A new folder, until this object is collected."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        weakref.finalize(self, os.close, hold(self.folder))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)


def hold(folder: Path) -> int:
    """Locks a folder, which counts as abandoned once the returned file handle is closed."""
    handle, draft = tempfile.mkstemp(dir=folder)
    with suppress(OSError):  # some network filesystems have no locks
        lock_descriptor(handle)
        os.replace(draft, folder / _LOCK)  # only now, so that it is never seen unlocked
    return handle


def remove_abandoned(parent: Path | None = None, names: str = f"{_PREFIX}*") -> None:
    """Deletes this user's folders whose holder has died."""
    for lock in (parent or Path(tempfile.gettempdir())).glob(f"{names}/{_LOCK}"):
        with suppress(OSError):
            if lock.parent.lstat().st_uid == os.getuid():
                with lock.open("r+b") as file:
                    if lock_descriptor(file.fileno(), blocking=False):
                        shutil.rmtree(lock.parent)
