"""Images that rows hold themselves. A sample keeps a name for each, and the content lies apart."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from volcano_ray.core.errors import SampleError, VolcanoError
from volcano_ray.core.images import load_image
from volcano_ray.core.sample import ImageSource, Sample
from volcano_ray.data.scratch import Scratch, remove_abandoned


def name_of(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def set_aside(sample: Sample, keep: Callable[[bytes], str]) -> Sample:
    """Replaces each embedded image by a name. `keep` stores the image and gives that name."""

    def named(source: ImageSource) -> ImageSource:
        if isinstance(source, str) and source.startswith("data:"):
            with suppress(SampleError):  # the worker reports it, on this row
                source = load_image(source).data
        return keep(source) if isinstance(source, bytes) else source

    has_some = any(isinstance(i, bytes) or str(i).startswith("data:") for i in sample.images)
    return sample.with_images(named) if has_some else sample


class Spool(Mapping[str, bytes]):
    """Contents by name, in a temporary folder, so that memory never holds them all."""

    def __init__(self) -> None:
        remove_abandoned()
        self._scratch = Scratch()
        self.folder = self._scratch.folder
        self.mentioned_bytes = 0  # an image counts for each of its rows
        self._names: set[str] = set()

    def keep(self, content: bytes) -> str:
        """Stores an image, and gives the name of its file in the folder."""
        if (name := name_of(content)) not in self._names:
            try:
                (self.folder / name).write_bytes(content)
            except OSError as error:
                said = f"cannot keep embedded images in {self.folder}: {error}. Set TMPDIR"
                raise VolcanoError(f"{said} to a folder with more room.") from error
            self._names.add(name)
        self.mentioned_bytes += len(content)
        return name

    def __getitem__(self, name: str) -> bytes:
        if name not in self._names:
            raise KeyError(name)
        return (self.folder / name).read_bytes()

    def __contains__(self, name: Any) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
