"""Finds a row that kills its actor, so that it fails alone.

Ray restarts a dead actor and sends its blocks again. The job's ledger outlives the actor, and
counts the tries that began and never ended. A block that was in two crashes then runs with nothing
beside it, and after a third, row by row. A replica of `serve` dies apart from the actor, which
then sends the block again itself.
"""

import asyncio
import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from volcano_ray.core.errors import VolcanoError
from volcano_ray.core.sample import Outcome, Sample
from volcano_ray.runtime.ledger import Ledger

Answering = Callable[[Sequence[Sample]], Awaitable[list[Outcome]]]

_ALONE_AFTER = 2
_ROW_BY_ROW_AFTER = 3
_ROWS_THAT_BLAME_AN_IMAGE = 3
_MOST_FATAL_IN_A_ROW = 16
_MOST_FATAL_LOADS = 3
_FATAL_ROW = "this row killed its replica, also when it ran alone"
_FATAL_IMAGE = "every row that was tried with this image killed its replica"


class ReplicaDied(Exception):
    """A replica of `serve` died while it held this actor's rows."""


class CrashGuard:
    def __init__(self, ledger: Ledger) -> None:
        self._crashes = ledger
        self._door, self._inside, self._empty = asyncio.Lock(), 0, asyncio.Event()

    @contextmanager
    def loading(self, actor: str) -> Iterator[None]:
        if self._crashes[actor] >= _MOST_FATAL_LOADS:
            raise VolcanoError("the replica keeps dying as it loads: has its node enough memory?")
        with self._trying(actor):
            yield

    async def answer(
        self, block: bytes, samples: Sequence[Sample], answering: Answering
    ) -> list[Outcome]:
        name = hashlib.sha256(block).hexdigest()
        while True:
            with suppress(ReplicaDied):
                return await self._attempt(name, samples, answering)

    async def _attempt(
        self, name: str, samples: Sequence[Sample], answering: Answering
    ) -> list[Outcome]:
        crashes = self._crashes[name]
        async with self._turn(alone=crashes >= _ALONE_AFTER):
            # A suspect stays one: the next may kill the actor before Ray has taken this result.
            with self._trying(name, then=crashes if crashes >= _ALONE_AFTER else 0):
                if crashes < _ROW_BY_ROW_AFTER:
                    return await answering(samples)
                return await self._row_by_row(name, samples, answering)

    async def _row_by_row(
        self, block: str, samples: Sequence[Sample], answering: Answering
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        fatal: Counter[object] = Counter()
        harmless = set()
        for index, sample in enumerate(samples):
            is_the_image = fatal[sample.images] >= _ROWS_THAT_BLAME_AN_IMAGE
            if self._crashes[row := f"{block}/{index}"]:
                fatal[sample.images or index] += 1
                outcomes.append(Outcome(error=_FATAL_ROW))
            elif is_the_image and sample.images not in harmless:
                outcomes.append(Outcome(error=_FATAL_IMAGE))
            elif self._crashes["any row"] >= _MOST_FATAL_IN_A_ROW:
                raise VolcanoError("the replica keeps dying, whichever row it is given")
            else:
                with self._trying(row), self._trying("any row"):
                    outcomes += await answering([sample])
                harmless.add(sample.images)
        return outcomes

    @asynccontextmanager
    async def _turn(self, *, alone: bool) -> AsyncIterator[None]:
        async with self._door:
            if alone:
                while self._inside:
                    self._empty.clear()
                    await self._empty.wait()
                yield
                return
            self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self._empty.set()

    @contextmanager
    def _trying(self, name: str, then: int = 0) -> Iterator[None]:
        self._crashes[name] = begun = self._crashes[name] + 1
        try:
            yield
        except ReplicaDied:
            then = begun
            raise
        finally:
            self._crashes[name] = then
