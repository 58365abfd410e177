"""Questions that are few enough to hold in memory, such as a benchmark's."""

import os
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial

from volcano_ray.core.errors import InputError
from volcano_ray.core.sample import ImageSource, Sample, locate
from volcano_ray.data.chunks import Chunk, Position, row_digest, row_text
from volcano_ray.data.embedded import Spool, set_aside
from volcano_ray.data.user_input import UserInput


class Questions:
    """A `Source` of one chunk, so that all of an image's questions are grouped."""

    def __init__(self, image_root: str) -> None:
        self.samples: list[Sample] = []
        self.roots = [image_root]
        self._spool: Spool | None = None  # once an image is embedded
        self._places: dict[str, str] = {}

    @classmethod
    def of(cls, source: UserInput, ids: Container[str] | None = None) -> Questions:
        """All of the source's questions, or those with these ids."""
        questions = cls("")
        for chunk in source.chunks():
            for sample, file in zip(chunk.samples, chunk.files, strict=True):
                if ids is not None and str(sample.id) not in ids:
                    continue
                located = sample.with_images(partial(chunk.locate, root=source.roots[file]))
                questions.add(located, chunk.places[str(sample.id)])
        return questions

    def emptied(self) -> Questions:
        """An empty set of questions that shares these ones' images."""
        other = Questions(*self.roots)
        other._spool = self._spool
        return other

    def add(self, sample: Sample, place: str) -> None:
        if isinstance(sample.id, str) and sample.id != sample.id.strip():
            sample = replace(sample, id=sample.id.strip())
        if first := self._places.get(str(sample.id)):
            raise InputError(f"{place}: the id {sample.id!r} is already used at {first}")
        self._places[str(sample.id)] = place
        self.samples.append(set_aside(sample, self._keep))

    def check(self, *, images_given: bool) -> None:
        """Catches an empty file, and a forgotten --images, before a model is loaded."""
        if not self.samples:
            raise InputError("the data holds no questions")
        images = (self.locate(image) for sample in self.samples[:20] for image in sample.images)
        paths = [each for each in images if isinstance(each, str) and "://" not in each]
        if paths and not images_given and not any(map(os.path.exists, paths)):
            raise InputError(f"{paths[0]} does not exist: give the folder of photos with --images")

    def locate(self, source: ImageSource) -> ImageSource:
        """What `load_image` takes: a full path, a URL or the bytes."""
        if self._spool and source in self._spool:
            return self._spool[str(source)]
        return locate(source, self.roots[0])

    def chunks(self, start: Position = Position()) -> Iterator[Chunk]:  # noqa: B008
        yield Chunk(
            start,
            samples=self.samples,
            digests=[row_digest(row_text(sample)) for sample in self.samples],
            files=[0] * len(self.samples),
            embedded=self._spool or {},
            embedded_bytes=self._spool.mentioned_bytes if self._spool else 0,
            total=len(self.samples),
        )

    def extent(self) -> str:
        return str(len(self.samples))

    def stamp(self) -> None:
        return None

    def digest(self) -> None:
        return None

    def _keep(self, content: bytes) -> str:
        if self._spool is None:
            self._spool = Spool()
        return self._spool.keep(content)
