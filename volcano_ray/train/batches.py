"""Which records each step takes, and which worker gets them."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from volcano_ray.core.sample import Sample
from volcano_ray.train.data_loading import RecordStats


def by_image(records: Mapping[int, Sample], most: int) -> list[list[int]]:
    """Groups of at most `most` records. A record with no image is a group of its own."""
    groups: dict[object, list[int]] = defaultdict(list)
    for index, record in records.items():
        groups[record.images or index].append(index)
    return [group[at : at + most] for group in groups.values() for at in range(0, len(group), most)]


def global_batches(
    records: Mapping[int, Sample], size: int, epochs: int, seed: int
) -> Iterator[list[int]]:
    """Each step's records. Images are shuffled with their records, whatever the workers."""
    groups, draw = by_image(records, size), random.Random(seed)
    for _ in range(epochs):
        draw.shuffle(groups)
        order = [index for group in groups for index in group]
        yield from (order[at : at + size] for at in range(0, len(order), size))


def shares(
    batch: Sequence[int],
    records: Mapping[int, Sample],
    measured: Mapping[int, RecordStats],
    workers: int,
) -> list[list[Sample]]:
    """Splits a batch into a run for each worker, of about equal tokens. An image counts once."""
    costs = [
        measured[index].tokens
        - (
            measured[index].image_tokens
            if at and records[before].images == records[index].images
            else 0
        )
        for at, (before, index) in enumerate(zip([batch[0], *batch], batch, strict=False))
    ]
    parts: list[list[Sample]] = [[] for _ in range(workers)]
    total = sum(costs)
    for index, cost, end in zip(batch, costs, accumulate(costs), strict=True):
        parts[int((end - cost / 2) * workers / total)].append(records[index])
    return parts
