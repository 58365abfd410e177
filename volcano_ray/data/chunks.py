"""A run's input in pieces of a bounded size. Each is read, recorded and grouped as a whole."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from volcano_ray.core.sample import ImageSource, Sample, locate
from volcano_ray.data.formats import Mark

DIGEST_LENGTH = 12  # hex digits, for a row


class Position(NamedTuple):
    """Where reading can begin."""

    row: int = 0  # in the whole input
    file: int = 0
    mark: Mark = ()


@dataclass
class Chunk:
    start: Position
    end: Position | None = None  # where the next begins, if there is one
    samples: list[Sample] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    files: list[int] = field(default_factory=list)  # each row's, by number
    places: dict[str, str] = field(default_factory=dict)  # by id, for messages
    embedded: Mapping[str, bytes] = field(default_factory=dict)
    embedded_bytes: int = 0  # an image counts for each of its rows
    total: int = 0  # the input's rows: an estimate until the last chunk

    def paths(self, roots: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Each image that is not embedded: its name, and its full path or URL."""
        for sample, file in zip(self.samples, self.files, strict=True):
            for image in sample.images:
                if isinstance(image, str) and image not in self.embedded:
                    yield image, str(locate(image, roots[file]))

    def locate(self, image: ImageSource, root: str) -> ImageSource:
        """An image as `load_image` takes it: a full path, a URL or the bytes."""
        return self.embedded[str(image)] if image in self.embedded else locate(image, root)


class Source(Protocol):
    """What a run answers: a user's files, or a benchmark's questions."""

    @property
    def roots(self) -> Sequence[str]:
        """For each file, the folder that its image paths are relative to."""

    def chunks(self, start: Position = ...) -> Iterator[Chunk]:
        """Reads from `start` on. The same rows are cut in the same places in any file format."""

    def extent(self) -> str:
        """The input's size. With the first chunk, it names a large input's default run folder."""

    def stamp(self) -> str | None:
        """Identifies the input without reading it. While it stays the same, so do the rows."""

    def digest(self) -> str | None:
        """As `stamp`, and also the same for a copy. It reads every byte."""


def row_text(sample: Sample) -> str:
    """All that the row says. Run folders keep its digest, so this must never change."""
    messages = [(m.role, m.text, m.images) for m in sample.messages]
    return _encode([sample.id, messages, sample.system, sample.columns, sample.overrides])


def row_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


_encode = json.JSONEncoder(sort_keys=True, default=str).encode
