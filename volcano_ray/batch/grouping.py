"""Keeps an image's questions together, so that one actor reads and encodes it once."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from volcano_ray.sample import ImageSource, Sample

_MOST_ROWS = 128


def image_key(sample: Sample) -> str:
    """Equal for samples that start with the same image, or that have none and ask the same."""
    first = sample.images[0] if sample.images else sample.messages
    return hashlib.sha256(first if isinstance(first, bytes) else ascii(first).encode()).hexdigest()


def pieces(rows: list[int]) -> Iterator[list[int]]:
    """An image with very many questions is split, to be shared out and saved in parts."""
    return (rows[at : at + _MOST_ROWS] for at in range(0, len(rows), _MOST_ROWS))


def blocks(
    samples: Mapping[int, Sample], address: Callable[[ImageSource], ImageSource], least_rows: int
) -> Iterator[dict[int, Sample]]:
    """Whole images, in order of first mention, with only what a worker needs."""
    groups: dict[str, list[int]] = defaultdict(list)
    for row, sample in samples.items():
        groups[image_key(sample)].append(row)
    block: dict[int, Sample] = {}
    for rows in (part for group in groups.values() for part in pieces(group)):
        block |= {row: replace(samples[row], columns={}).with_images(address) for row in rows}
        if len(block) >= least_rows:
            yield block
            block = {}
    if block:
        yield block
