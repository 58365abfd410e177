"""The records to train on, and an account of those that cannot be."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import batched, islice
from typing import Any

from volcano_ray.core import storage
from volcano_ray.core.errors import InputError, SampleError
from volcano_ray.core.images import load_image
from volcano_ray.core.sample import ImageSource, Sample
from volcano_ray.data.conversations import LOSS_GROUP, image_root, read_conversations
from volcano_ray.methods.volcano.prompts import StagePrompts
from volcano_ray.runs.folder import RunFolder
from volcano_ray.train import batches
from volcano_ray.train.data_loading import DataLoader, RecordStats
from volcano_ray.train.recipe import WEIGHT

BUILT_FILES = ("feedback.json", "gold.json")
_GROUPS_IN_A_BLOCK = 16
_READERS = 32


class Corpus:
    def __init__(
        self,
        locations: Sequence[str],
        images: str | None,
        limit: int | None,
        image_column: str | None = None,
    ) -> None:
        """`limit` is for each file. A folder stands for the files of `build feedback`."""
        self.all = [
            record.located(root)
            for file, root in _files(locations, images)
            for record in islice(read_conversations(file, image_column), limit)
        ]
        self.measured = {
            index: RecordStats(dropped="malformed", error=record.error)
            for index, record in enumerate(self.all)
            if record.error
        }

    @property
    def usable(self) -> dict[int, Sample]:
        return {i: record for i, record in enumerate(self.all) if not self.measured[i].dropped}

    def digest(self) -> str:
        """Identifies the records. It leaves out the images' folder, which may move."""
        digest = hashlib.sha256()
        for record in self.all:
            names = [os.path.basename(i) if isinstance(i, str) else i for i in record.images]
            digest.update(ascii([names, record.system, [m.text for m in record.messages]]).encode())
            digest.update(ascii(record.columns.get(LOSS_GROUP, ""))[1:-1].encode())
        return f"{len(self.all)} records, {digest.hexdigest()[:12]}"

    def measure(self, loader: DataLoader, advance: Callable[[int], None]) -> None:
        waiting = {i: record for i, record in enumerate(self.all) if i not in self.measured}
        blocks = [
            {index: waiting[index] for group in groups for index in group}
            for groups in batched(batches.by_image(waiting, 256), _GROUPS_IN_A_BLOCK, strict=False)
        ]
        for measured in loader.measure(blocks):
            self.measured |= measured
            advance(len(self.measured))

    def check_not_empty(self, flag: str) -> None:
        if not self.usable:
            first = next(iter(self.problems()), {"place": "it", "reason": "has none"})
            cause = first.get("error") or first["reason"]
            raise InputError(f"no record of {flag} can be used. {first['place']}: {cause}")

    def weighted(self) -> dict[int, Sample]:
        """The usable records. A loss group's share goes by the square root of their length.

        By the length, a decision would count for nothing. By the record, its noise would drown
        the few tokens at which a revision departs from its text.
        """
        usable = self.usable
        groups = {index: record.columns.get(LOSS_GROUP) for index, record in usable.items()}
        records, tokens = Counter(groups.values()), Counter[str | None]()
        for index, group in groups.items():
            tokens[group] += self.measured[index].answer_tokens
        mean_length = tokens.total() / max(len(usable), 1)
        weights = {each: math.sqrt(mean_length * records[each] / tokens[each]) for each in records}
        return {i: replace(usable[i], columns={WEIGHT: weights[g]}) for i, g in groups.items()}

    def shares(self, size: int, epochs: int, seed: int, workers: int) -> list[list[list[Sample]]]:
        """For each worker, its records in each step."""
        usable = self.weighted()
        steps = [
            batches.shares(batch, usable, self.measured, workers)
            for batch in batches.global_batches(usable, size, epochs, seed)
        ]
        return [[step[worker] for step in steps] for worker in range(workers)]

    def teaches_volcano(self) -> bool:
        prompts, questions = StagePrompts(), [r.messages[0].text for r in self.usable.values()]
        openings = (prompt.partition("\n")[0] for prompt in (prompts.critique, prompts.revise))
        return all(any(text.startswith(opening) for text in questions) for opening in openings)

    def problems(self) -> list[dict[str, Any]]:
        return [
            {"id": self.all[i].id, "place": self.all[i].columns["place"]}
            | {"reason": each.dropped or "shortened", "error": each.error}
            for i, each in sorted(self.measured.items())
            if each.dropped or each.is_shortened
        ]

    def tally(self) -> dict[str, Any]:
        measured = self.measured.values()
        return {
            "samples": len(self.all),
            "failed": sum(bool(each.error) for each in measured),
            "dropped": dict(Counter(each.dropped for each in measured if each.dropped)),
            "shortened": sum(each.is_shortened for each in measured),
        }


def image_digest(records: Sequence[Sample]) -> str | None:
    """Hashes the images' content. None if none can be read, so a finished run opens without."""

    def digest(image: ImageSource) -> str:
        with suppress(SampleError):
            return load_image(image).digest
        return ""

    images = dict.fromkeys(image for record in records for image in record.images)
    with ThreadPoolExecutor(_READERS) as threads:
        digests = list(threads.map(digest, images, buffersize=4 * _READERS))
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:12] if any(digests) else None


def _files(locations: Sequence[str], images: str | None) -> Iterator[tuple[str, str]]:
    """Each file of records, with the folder of its images."""
    for location in map(storage.absolute, locations):
        if storage.is_folder(location):
            photos = images or RunFolder(location).summary().get("images")
            files = (f"{location}/{name}" for name in BUILT_FILES)
            yield from ((file, image_root(file, photos)) for file in files)
        else:
            yield location, image_root(location, images)
