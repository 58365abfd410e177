"""The samples of a run, and where their images are."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from volcano_ray.errors import InputError, SampleError
from volcano_ray.images import load_image
from volcano_ray.inputs.spool import Spool
from volcano_ray.sample import ImageSource, Sample, locate


class Questions:
    def __init__(self, image_root: str) -> None:
        self.samples: list[Sample] = []
        self.spool: Spool | None = None  # once an image is embedded
        self._image_root = image_root
        self._places: dict[str, str] = {}

    def add(self, sample: Sample, place: str) -> None:
        if isinstance(sample.id, str) and sample.id != sample.id.strip():
            sample = replace(sample, id=sample.id.strip())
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
        return (self.address(name) for name in names if not self._is_embedded(name))

    def distant_root(self) -> str | None:
        """The folder of images, if it is used and this machine's disks do not hold it."""
        root = self._image_root
        is_distant = root and not os.path.isdir(root)
        return root if is_distant and any(str(p).startswith(root) for p in self.paths()) else None

    def address(self, source: ImageSource) -> ImageSource:
        """A full path, a URL, or an embedded image's name in the spool."""
        return source if self._is_embedded(source) else locate(source, self._image_root)

    def locate(self, source: ImageSource) -> ImageSource:
        """What `load_image` takes: a full path, a URL or the bytes."""
        if self.spool and self._is_embedded(source):
            return (self.spool.folder / str(source)).read_bytes()
        return self.address(source)

    def _is_embedded(self, source: ImageSource) -> bool:
        return self.spool is not None and source in self.spool.names

    def _set_aside(self, source: ImageSource) -> ImageSource:
        if isinstance(source, str) and source.startswith("data:"):
            with suppress(SampleError):  # the worker reports it, on this row
                source = load_image(source).data
        if not isinstance(source, bytes):
            return source
        self.spool = self.spool or Spool()
        return self.spool.keep(source)
