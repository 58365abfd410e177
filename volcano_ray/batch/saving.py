"""A replica's side of a run: it answers a block, saves the part, and reports only the counts."""

import asyncio
import json
import logging
import socket
import time
import uuid
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import NamedTuple

import psutil

from volcano_ray.batch.blocks import Block, Label
from volcano_ray.core.errors import VolcanoError
from volcano_ray.core.sample import Outcome
from volcano_ray.core.settings import ModelSettings
from volcano_ray.replica import Replica
from volcano_ray.runs.folder import MANIFEST, RunFolder
from volcano_ray.runs.parts import encode_part, image_stamps, part_name
from volcano_ray.runtime.served import ServedReplica


class Destination(NamedTuple):
    location: str
    invocation: str  # in the folder's manifest, by which a worker knows that it sees this folder
    earlier_seconds: float
    driver: tuple[str, int]  # its host and process

    def is_open(self, model: ModelSettings) -> bool:
        """Whether this worker may write to the run folder itself.

        Not on a node that lacks the folder, nor once the driver that locked it has gone.
        Nor until the folder records the model's dtype, so that no answer's is ever unknown.
        """
        host, process = self.driver
        if host == socket.gethostname() and not psutil.pid_exists(process):
            return False
        manifest = json.loads(RunFolder(self.location).read(MANIFEST) or "{}")
        is_recorded = bool(model.endpoint) or model.dtype in manifest.get("dtypes", ())
        return is_recorded and manifest.get("invocation") == self.invocation


@dataclass(frozen=True, kw_only=True)
class Report:
    label: Label
    rows: int
    errors: list[str]
    unsaved: tuple[str, bytes] | None  # a part's name and content, for the driver to write
    replica: str
    process: str  # a replica that is restarted has a new one
    settings: ModelSettings  # with the dtype that the replica chose
    counters: dict[str, int]  # since it was loaded
    busy_seconds: float  # since its first block
    warnings: list[str]  # logged since its last report


class Saver:
    def __init__(self, destination: Destination) -> None:
        self._destination, self._process = destination, uuid.uuid4().hex
        self._started: float | None = None
        self._log: SimpleQueue[logging.LogRecord] = SimpleQueue()
        logging.getLogger("volcano_ray").addHandler(QueueHandler(self._log))

    async def report(
        self, block: Block, replica: Replica | ServedReplica, outcomes: Awaitable[list[Outcome]]
    ) -> Report:
        """Awaits the block's `outcomes`, which must not have begun, and saves them."""
        self._started = self._started or time.monotonic()
        images = {image for sample in block.samples.values() for image in sample.images}
        stamps = await asyncio.to_thread(image_stamps, images)  # before they are read
        answered, model, answered_by = await outcomes, replica.settings, replica.name
        busy = time.monotonic() - self._started
        # A block that is done again, after a fault, replaces its own part.
        label = f"{next(iter(block.samples))}-{self._destination.invocation}"
        name = part_name(block.label.chunk, label)
        part = encode_part(
            block.samples, answered, stamps, self._destination.earlier_seconds + busy
        )
        is_saved = await asyncio.to_thread(self._saves, name, part, model)
        return Report(
            label=block.label,
            rows=len(answered),
            errors=[outcome.error for outcome in answered if outcome.error is not None],
            unsaved=None if is_saved else (name, part),
            replica=answered_by,
            process=self._process,
            settings=model,
            counters=replica.counters(),
            busy_seconds=busy,
            warnings=[self._log.get().getMessage() for _ in range(self._log.qsize())],
        )

    def _saves(self, name: str, part: bytes, model: ModelSettings) -> bool:
        with suppress(VolcanoError, ValueError):  # the driver tries, and names the cause
            if self._destination.is_open(model):
                RunFolder(self._destination.location).write(name, [part])
                return True
        return False
