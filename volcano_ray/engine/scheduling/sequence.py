"""A request inside the engine: a group of token sequences that all get the same next token.

Once a group is submitted, only the engine's thread may change it.
"""

from __future__ import annotations

import random
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from volcano_ray.core.chat import Blend, Sampling
from volcano_ray.core.stateless import is_stateless
from volcano_ray.engine.scheduling.drafts import Drafter
from volcano_ray.engine.scheduling.prefix_tree import Node
from volcano_ray.models.prompt import Prompt

if TYPE_CHECKING:
    from volcano_ray.models.grammar import Grammar


class Rank(NamedTuple):
    """A group's place in the queue. Smaller goes first."""

    minus_priority: int
    asked_at: float
    serial: int


class SampledToken(NamedTuple):
    """A `Token` whose text is not yet decoded."""

    id: int
    note: float | None = None
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Sequence:
    """One context's tokens, and the KV slots of the first `computed` of them.

    The slots up to `node.end` belong to the prefix tree, and the rest to the sequence.
    """

    __slots__ = ("axes_end", "computed", "draft", "keys", "node", "prompt", "skipped", "slots")
    node: Node  # held while the group runs

    def __init__(self, prompt: Prompt, max_new_tokens: int) -> None:
        self.keys = list(prompt.keys)  # token ids, and a tile's key at each of its positions
        self.prompt = prompt
        # Past the last tile with axes, a rotary position is the index less `skipped`.
        self.axes_end = self.skipped = 0
        for start, tile in prompt.tiles:
            if tile.has_axes:
                self.axes_end, self.skipped = start + tile.length, self.skipped + tile.skipped
        self.slots = np.empty(len(self.keys) + max_new_tokens, np.int32)
        self.computed = 0
        self.draft: list[int] = []  # guessed tokens past `keys`, for the length of one step


class SequenceGroup:
    """One sequence for each of a request's contexts, and the tokens sampled for them so far.

    A group that scores continuations gives the log-probabilities of `scored_ids` as its token's
    alternatives. Its prompts end with a continuation's first `first_step` tokens. Where they
    end with an open `<think>`, that is its `opening`.
    """

    def __init__(
        self,
        prompts: list[Prompt],
        sampling: Sampling,
        blend: Blend | None,
        rank: Rank,
        scored_ids: tuple[int, ...] = (),
        first_step: int = 0,
        opening: str = "",
        grammar: Grammar | None = None,
    ) -> None:
        self.sequences = [Sequence(prompt, sampling.max_new_tokens) for prompt in prompts]
        self.sampling, self.blend, self.rank = sampling, blend, rank
        self.scored_ids, self._first_step, self.opening = scored_ids, first_step, opening
        self.grammar = grammar
        # Each of its tokens must then be on the host before the next is sampled.
        self.looks_back = bool(grammar) or sampling.has_penalties
        self.has_state = blend is not None and not is_stateless(blend)
        keys = tuple(prompt.identity for prompt in prompts)
        inputs = keys, sampling, blend, rank.minus_priority, scored_ids, first_step
        # Groups with equal keys have equal outputs. A frozenset hashes its content only once.
        self.key: Hashable = object() if self.has_state else frozenset([inputs])
        self.tokens: list[SampledToken] = []
        self.is_pending = False  # its last key stands for a token that is still on the device
        self.rng = random.Random(sampling.seed) if sampling.temperature else None
        is_plain = len(prompts) == 1 and blend is None and not (self.rng or self.looks_back)
        # Text past the end token repeats itself, so guessing it would flatter a benchmark.
        can_draft = is_plain and sampling.logprobs is None and not sampling.ignore_eos
        self.drafter = Drafter() if can_draft else None

    def __lt__(self, other: SequenceGroup) -> bool:
        return self.rank < other.rank

    @property
    def uncomputed(self) -> int:
        """Tokens to run before the next can be sampled, if the cache gives none of them."""
        count = 0
        for each in self.sequences:  # a generator would take three times as long, on a hot path
            count += len(each.keys) - each.computed
        return count

    @property
    def step(self) -> int:
        """The step number that the blend is told for the next token."""
        return self._first_step + len(self.tokens) + self.is_pending

    @property
    def remaining(self) -> int:
        return self.sampling.max_new_tokens - len(self.tokens) - self.is_pending

    def append_placeholder(self, placeholder: int) -> None:
        """Stands for the next token until `append` is given it."""
        self.is_pending = True
        for sequence in self.sequences:
            sequence.keys.append(placeholder)

    def append(self, token: SampledToken) -> None:
        self.tokens.append(token)
        if self.grammar:
            self.grammar.take(token.id)
        for sequence in self.sequences:
            if self.is_pending:
                sequence.keys.pop()
            sequence.keys.append(token.id)
        self.is_pending = False


class Chunk(NamedTuple):
    """Positions `start:stop` of a sequence, and then its draft, to be run in this step."""

    sequence: Sequence
    start: int
    stop: int
    prefix: Node  # its last node that lies wholly before `start`
