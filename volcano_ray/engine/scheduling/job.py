"""A request inside the engine. The scheduler owns its contexts; the engine, its picks."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from volcano_ray.core.chat import Blend, Sampling
from volcano_ray.engine.scheduling.continuations import UNSCORED, Scored
from volcano_ray.engine.scheduling.drafts import Drafter
from volcano_ray.engine.scheduling.prefix_tree import Node
from volcano_ray.models.prompt import Prompt


class Rank(NamedTuple):
    """Smaller goes first."""

    minus_priority: int
    asked_at: float
    serial: int


class Pick(NamedTuple):
    id: int
    note: float | None = None
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Context:
    """One token sequence. Of its `filled` slots, those past `node.end` are its own."""

    __slots__ = ("draft", "filled", "keys", "node", "slots", "tiles")
    node: Node  # held while the job runs

    def __init__(self, prompt: Prompt, max_new_tokens: int) -> None:
        self.keys = list(prompt.keys)
        self.tiles = prompt.tiles
        self.slots = np.empty(len(self.keys) + max_new_tokens, np.int32)
        self.filled = 0
        self.draft: list[int] = []  # guessed tokens past `keys`, for the length of one step


class Job:
    def __init__(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        blend: Blend | None,
        rank: Rank,
        scored: Scored = UNSCORED,
    ) -> None:
        self.contexts = [Context(prompt, sampling.max_new_tokens) for prompt in prompts]
        self.sampling = sampling
        self.blend = blend
        self.rank = rank
        self.scored = scored
        self.picks: list[Pick] = []
        self.is_pending = False  # its last key stands for a pick that is still on the device
        self.draws = random.Random(sampling.seed) if sampling.temperature else None
        is_plain = len(prompts) == 1 and not blend and not self.draws and sampling.logprobs is None
        # Text past the end token repeats itself, so guessing it would flatter a benchmark.
        self.drafter = Drafter() if is_plain and not sampling.ignore_eos else None

    def __lt__(self, other: Job) -> bool:
        return self.rank < other.rank

    @property
    def unfilled(self) -> int:
        """Tokens to run before the next pick, if the cache gives none of them."""
        count = 0
        for context in self.contexts:  # a generator would take three times as long, on a hot path
            count += len(context.keys) - context.filled
        return count

    @property
    def step(self) -> int:
        """Of its next pick."""
        return self.scored.step + len(self.picks) + self.is_pending

    @property
    def remaining(self) -> int:
        return self.sampling.max_new_tokens - len(self.picks) - self.is_pending

    def expect(self, placeholder: int) -> None:
        self.is_pending = True
        for context in self.contexts:
            context.keys.append(placeholder)

    def append(self, pick: Pick) -> None:
        self.picks.append(pick)
        for context in self.contexts:
            if self.is_pending:
                context.keys.pop()
            context.keys.append(pick.id)
        self.is_pending = False


class Chunk(NamedTuple):
    """Positions `start:stop` of a context, and then its draft, to be run in this step."""

    context: Context
    start: int
    stop: int
    prefix: Node  # its last node that lies wholly before `start`
