"""Keeps an image's questions together, so that one replica reads and encodes it once."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from volcano_ray.core.sample import Sample

_GOLDEN = (5**0.5 - 1) / 2


class BlockSize(NamedTuple):
    least: int  # a block takes whole images until it has this many questions
    most_of_an_image: int = 128  # one with more is split, to be shared out and saved in parts


def image_key(sample: Sample) -> str:
    """A routing key, by which rows about one image reach one replica.

    Equal for samples that start with the same image, or that have none and ask the same.
    """
    first = sample.images[0] if sample.images else sample.messages
    return hashlib.sha256(first if isinstance(first, bytes) else ascii(first).encode()).hexdigest()


def group(samples: Mapping[int, Sample], size: BlockSize) -> Iterator[list[int]]:
    """Each block's rows. Images come in order of first mention."""
    groups: dict[object, list[int]] = defaultdict(list)
    for row, sample in samples.items():
        groups[sample.images[:1] or sample.messages].append(row)
    block: list[int] = []
    for rows in groups.values():
        for at in range(0, len(rows), size.most_of_an_image):
            block += rows[at : at + size.most_of_an_image]
            if len(block) >= size.least:
                yield block
                block = []
    if block:
        yield block


def evenly_mixed[T](blocks: Sequence[T], size: Callable[[T], int]) -> list[T]:
    """Spreads large and small blocks, as Ray may deal them out by turns or in runs."""
    places = sorted(range(len(blocks)), key=lambda place: place * _GOLDEN % 1)
    placed = dict(zip(places, sorted(blocks, key=size), strict=True))
    return [placed[place] for place in range(len(blocks))]
