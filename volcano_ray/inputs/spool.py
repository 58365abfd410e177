"""A temporary folder for embedded images, so that memory never holds them all."""

import fcntl
import hashlib
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from volcano_ray.errors import VolcanoError

_FOLDER_PREFIX, _NAME_PREFIX = "volcano-ray-images-", "sha256:"


class Spool:
    def __init__(self) -> None:
        _remove_abandoned()
        self.folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX))
        self.names: set[str] = set()
        self.mentioned_bytes = 0  # an image counts for each of its rows
        handle = os.open(self.folder, os.O_RDONLY)
        with suppress(OSError):  # some network filesystems have no locks
            fcntl.flock(handle, fcntl.LOCK_EX)
        weakref.finalize(self, os.close, handle)
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def keep(self, content: bytes) -> str:
        """Gives the name of its file in the folder."""
        name = _NAME_PREFIX + hashlib.sha256(content).hexdigest()
        if name not in self.names:
            try:
                (self.folder / name).write_bytes(content)
            except OSError as error:
                said = f"cannot keep embedded images in {self.folder}: {error}. Set TMPDIR"
                raise VolcanoError(f"{said} to a folder with more room.") from error
            self.names.add(name)
        self.mentioned_bytes += len(content)
        return name


def is_spooled(source: object) -> bool:
    """Of a source that `Questions.address` gave, where any other name is a full path or a URL."""
    return isinstance(source, str) and source.startswith(_NAME_PREFIX) and "://" not in source


def _remove_abandoned() -> None:
    """A killed run leaves its folder unlocked. An empty one may be about to be locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with suppress(OSError):
            handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                if os.listdir(handle):
                    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(handle)
