"""The samples of a run, and where their images are."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from volcano_ray.errors import InputError, SampleError, VolcanoError
from volcano_ray.images import load_image
from volcano_ray.sample import ImageSource, Sample

_EMBEDDED = "sha256:"


class Questions:
    """Embedded images wait in a temporary folder, so that memory never holds them all."""

    def __init__(self, image_root: str) -> None:
        self.samples: list[Sample] = []
        self._image_root = image_root
        self._places: dict[str, str] = {}

    def add(self, sample: Sample, place: str) -> None:
        if first := self._places.get(str(sample.id)):
            raise InputError(f"{place}: the id {sample.id!r} is already used at {first}")
        self._places[str(sample.id)] = place
        if any(isinstance(each, bytes) or str(each).startswith("data:") for each in sample.images):
            sample = sample.with_images(self._set_aside)
        self.samples.append(sample)

    def check(self, *, images_given: bool) -> None:
        """Catches an empty file, and a forgotten --images, before a model is loaded."""
        if not self.samples:
            raise InputError("the data holds no questions")
        images = (self.locate(image) for sample in self.samples[:20] for image in sample.images)
        paths = [each for each in images if isinstance(each, str) and "://" not in each]
        if paths and not images_given and not any(map(os.path.exists, paths)):
            raise InputError(f"{paths[0]} does not exist: give the folder of photos with --images")

    def paths(self) -> Iterator[ImageSource]:
        """Of the distinct images that are not embedded."""
        names = dict.fromkeys(i for s in self.samples for i in s.images if isinstance(i, str))
        return (self.locate(name) for name in names if not name.startswith(_EMBEDDED))

    def locate(self, source: ImageSource) -> ImageSource:
        """What a worker can load: a full path, a URL or the bytes."""
        if isinstance(source, str) and source.startswith(_EMBEDDED):
            return (self._spool / source.removeprefix(_EMBEDDED)).read_bytes()
        return locate(source, self._image_root)

    def _set_aside(self, source: ImageSource) -> ImageSource:
        if isinstance(source, str) and source.startswith("data:"):
            with suppress(SampleError):  # the worker reports it, on this row
                source = load_image(source).data
        if not isinstance(source, bytes):
            return source
        path = self._spool / hashlib.sha256(source).hexdigest()
        try:
            if not path.exists():
                path.write_bytes(source)
        except OSError as error:
            said = f"cannot keep embedded images in {self._spool}: {error}. Set TMPDIR"
            raise VolcanoError(f"{said} to a folder with more room.") from error
        return _EMBEDDED + path.name

    @cached_property
    def _spool(self) -> Path:
        folder = tempfile.mkdtemp(prefix="volcano-ray-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def locate(source: ImageSource, root: str) -> ImageSource:
    if not isinstance(source, str) or "://" in source or source.startswith("data:"):
        return source
    path = os.path.join(root, os.path.expanduser(source))
    return path if "://" in path else os.path.normpath(path)
