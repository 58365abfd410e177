"""Decides which tokens run in each step, and keeps the KV pool within its bounds.

Prompt tokens enter the tree when they are scheduled, before they are computed. Each layer stores
all of a step's keys and values before it attends, so requests that arrive together share their
prefix within one step. Groups may be added or removed only between steps.
"""

import bisect
from dataclasses import dataclass, field
from operator import attrgetter

from volcano_ray.engine.scheduling.prefix_tree import PrefixTree
from volcano_ray.engine.scheduling.sequence import Chunk, Sequence, SequenceGroup

_DECODE_HEADROOM = 32  # slots promised to each sequence at admission; preemption covers the rest
# A new prefix may not take this last share of the pool. Otherwise it would evict the prefix of a
# question that is between two of its stages.
_KEPT_FOR_FOLLOW_UPS = 0.2
_RANK = attrgetter("rank")


@dataclass
class Counters:
    """What an engine has done since it was loaded. Only its thread may write them."""

    requests: int = 0
    repeated_requests: int = 0  # answered by an identical request, running or recent
    steps: int = 0
    vision_passes: int = 0  # tiles through the vision tower
    image_tokens: int = 0  # image positions through the decoder
    computed_tokens: int = 0  # all positions through the decoder
    cached_tokens: int = 0  # prompt positions found in the prefix tree
    attended_keys: int = 0  # keys that one layer reads; a shared prefix counts once
    generated_tokens: int = 0
    drafted_tokens: int = 0  # guessed from the prompt, and verified
    accepted_drafts: int = 0
    preemptions: int = 0


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that one step may hold."""

    step_tokens: int
    step_tiles: int
    sequences: int
    draft_rows: int = 0  # a smaller step waits on memory, so guesses fill it at little cost
    # Beside an urgent group, others may prefill up to this size of step, in one of so many steps.
    yielding_tokens: int = 0
    yielding_every: int = 1
    plans_ahead: bool = False  # schedules a step while the device runs the one before it


@dataclass
class Step:
    """What the scheduler has chosen for one forward pass."""

    chunks: list[Chunk] = field(default_factory=list)
    to_sample: list[SequenceGroup] = field(
        default_factory=list
    )  # their last tokens are in this step
    too_large: list[SequenceGroup] = field(
        default_factory=list
    )  # dropped: they cannot fit even alone
    tokens: int = 0
    tiles: int = 0
    minus_priority: int = 0  # of the most urgent group, running or waiting

    @property
    def sampled_rows(self) -> list[SequenceGroup]:
        """The group of each token to sample: one each, and one more after each draft token."""
        return [group for group in self.to_sample for _ in range(1 + len(group.sequences[0].draft))]


class Scheduler:
    def __init__(self, capacity: int, limits: Limits, counters: Counters) -> None:
        self.tree = PrefixTree(capacity)
        self.running: dict[SequenceGroup, None] = {}
        self._limits = limits
        self._counters = counters
        self.waiting: list[SequenceGroup] = []  # sorted by rank

    @property
    def grace_steps(self) -> int:
        """For how many full steps a released prefix is safe from eviction by new ones."""
        return int(self.tree.capacity * _KEPT_FOR_FOLLOW_UPS) // self._limits.step_tokens

    def add(self, group: SequenceGroup) -> None:
        bisect.insort(self.waiting, group, key=_RANK)

    def remove(self, group: SequenceGroup) -> None:
        """Ends or cancels a group. What it computed stays as cache."""
        if group in self.running:
            del self.running[group]
            for sequence in group.sequences:
                self._release(sequence)
        else:
            at = bisect.bisect_left(self.waiting, group.rank, key=_RANK)
            if group in self.waiting[at : at + 1]:
                del self.waiting[at]

    def reset(self) -> list[SequenceGroup]:
        """Empties the cache, which a failed step spoils. Drops and returns the running groups."""
        lost, self.running = list(self.running), {}
        self.tree = PrefixTree(self.tree.capacity)
        return lost

    def schedule(self) -> Step:
        step = Step()
        self._make_room(step)
        running = sorted(self.running, key=_RANK)
        firsts = running[:1] + self.waiting[:1]
        step.minus_priority = min((group.rank.minus_priority for group in firsts), default=0)
        decoding = [group for group in running if group.uncomputed == len(group.sequences)]
        self._decode(decoding, step)
        if len(decoding) < len(running):
            for group in running:
                if group.uncomputed:
                    self._advance(group, step)
        self._admit(step)
        self._add_drafts(step)
        return step

    def plan_ahead(self, step: Step) -> bool:
        """Lets the next step be scheduled before this one's tokens are read, or returns False.

        A token's placeholder is its place from the end of the step's tokens. It is a sequence's
        last key, which never enters the tree, and must be replaced before the next call.
        """
        limits = self._limits
        may_guess = step.tokens <= limits.draft_rows and any(
            group.drafter for group in step.to_sample
        )
        may_overrun = any(g.has_state and not g.sampling.ignore_eos for g in step.to_sample)
        # A guess needs the token before it, and a blend with state must see no step past its end.
        if may_guess or may_overrun or not limits.plans_ahead:
            return False
        if any(group.looks_back for group in step.to_sample):
            return False
        for place, group in enumerate(step.to_sample, -len(step.to_sample)):
            if group in self.running:
                group.append_placeholder(place)
                if not group.remaining:
                    self.remove(group)
        return True

    def end_draft(self, group: SequenceGroup) -> None:
        """Frees the slots of the wrong guesses, once the group has its new tokens."""
        (sequence,) = group.sequences
        kept = len(sequence.keys) - 1
        wrong, guessed = sequence.computed - kept, len(sequence.draft)
        self.tree.free(sequence.slots[kept : sequence.computed])
        sequence.computed, sequence.draft = kept, []
        assert group.drafter
        group.drafter.learn(guessed, guessed - wrong)
        self._counters.drafted_tokens += guessed
        self._counters.accepted_drafts += guessed - wrong

    def _make_room(self, step: Step) -> None:
        """Preempts running groups until the rest fit, and any waiting one of higher priority."""
        while sum(group.uncomputed for group in self.running) > self.tree.available:
            if len(self.running) == 1:
                step.too_large.extend(self.running)
                self.remove(step.too_large[-1])
            else:
                self._preempt_last()
        while self.running and self.waiting:
            first = self.waiting[0]
            outranks = first.rank.minus_priority < max(self.running).rank.minus_priority
            if not outranks or self._fits(first, *self._load()):
                break
            self._preempt_last()

    def _preempt_last(self) -> None:
        group = max(self.running)
        self.remove(group)
        self.add(group)
        self._counters.preemptions += 1

    def _admit(self, step: Step) -> None:
        """Starts waiting groups, in order, for as long as the step and the pool have room."""
        if not self.waiting:
            return
        promised, sequences = self._load()
        while self.waiting and self._has_room(group := self.waiting[0], step):
            if self.running and not self._fits(group, promised, sequences):
                break
            del self.waiting[0]
            if not self.running and group.uncomputed > self.tree.available:
                step.too_large.append(group)
                continue
            self.running[group] = None
            for sequence in group.sequences:
                sequence.node = self.tree.root
            self._advance(group, step)
            promised += group.uncomputed + _headroom(group)
            sequences += len(group.sequences)

    def _load(self) -> tuple[int, int]:
        """Slots promised to the running groups, and their number of sequences."""
        promised = sum(group.uncomputed + _headroom(group) for group in self.running)
        return promised, sum(len(group.sequences) for group in self.running)

    def _most_tokens(self, group: SequenceGroup, step: Step) -> int:
        """How large this group's prefill may make the step: less if a more urgent one waits."""
        limits = self._limits
        if group.rank.minus_priority <= step.minus_priority:
            return limits.step_tokens
        return 0 if self._counters.steps % limits.yielding_every else limits.yielding_tokens

    def _has_room(self, group: SequenceGroup, step: Step) -> bool:
        return (
            step.tokens < self._most_tokens(group, step) and step.tiles <= self._limits.step_tiles
        )

    def _fits(self, group: SequenceGroup, promised: int, sequences: int) -> bool:
        if sequences + len(group.sequences) > self._limits.sequences:
            return False
        found = [self.tree.measure(c.keys, len(c.keys) - 1) for c in group.sequences]
        cached, held = map(sum, zip(*found, strict=True))
        is_new_prefix = 2 * cached < group.uncomputed
        kept = self.tree.capacity * _KEPT_FOR_FOLLOW_UPS if is_new_prefix else 0
        return group.uncomputed - held + _headroom(group) <= self.tree.available - promised - kept

    def _decode(self, groups: list[SequenceGroup], step: Step) -> None:
        """`_advance` for groups with one token to run, which are most: all their slots at once."""
        sequences = [sequence for group in groups for sequence in group.sequences]
        for sequence, slot in zip(
            sequences, self.tree.allocate(len(sequences)).tolist(), strict=True
        ):
            last = sequence.computed
            sequence.slots[last], sequence.computed = slot, last + 1
            step.chunks.append(Chunk(sequence, last, last + 1, sequence.node))
        step.tokens += len(sequences)
        step.to_sample += groups

    def _advance(self, group: SequenceGroup, step: Step) -> None:
        """Prefills what the step has room for. The sequences' last tokens all run in one step."""
        chunks = [
            self._prefill(sequence, step, self._most_tokens(group, step))
            for sequence in group.sequences
        ]
        if any(sequence.computed < len(sequence.keys) - 1 for sequence in group.sequences):
            step.chunks.extend(chunk for chunk in chunks if chunk.stop > chunk.start)
            return
        last_slots = self.tree.allocate(len(chunks))
        for (sequence, start, stop, prefix), slot in zip(chunks, last_slots, strict=True):
            sequence.slots[stop] = slot
            sequence.computed += 1
            step.chunks.append(Chunk(sequence, start, stop + 1, prefix))
        step.tokens += len(chunks)
        step.to_sample.append(group)

    def _add_drafts(self, step: Step) -> None:
        for group in step.to_sample:
            spare = min(self._limits.draft_rows - step.tokens, self.tree.available)
            if spare <= 0:
                return
            if group.drafter and not group.is_pending:
                (sequence,) = group.sequences
                sequence.draft = group.drafter.guess(sequence.keys, min(spare, group.remaining - 1))
                start, sequence.computed = (
                    sequence.computed,
                    sequence.computed + len(sequence.draft),
                )
                sequence.slots[start : sequence.computed] = self.tree.allocate(len(sequence.draft))
                step.tokens += len(sequence.draft)

    def _prefill(self, sequence: Sequence, step: Step, most_tokens: int) -> Chunk:
        last = len(sequence.keys) - 1  # always run, even when cached: its logits are not kept
        if sequence.computed == last:
            return Chunk(sequence, last, last, sequence.node)
        for node in self.tree.descend(sequence.node, sequence.keys, last):
            sequence.slots[sequence.computed : node.end] = node.slots
            self._counters.cached_tokens += node.end - sequence.computed
            sequence.node, sequence.computed = node, node.end
        start, prefix = sequence.computed, sequence.node
        stop = max(start, min(last, start + most_tokens - step.tokens))
        if stop > start:
            sequence.slots[start:stop] = slots = self.tree.allocate(stop - start)
            sequence.node = self.tree.grow(prefix, sequence.keys[start:stop], slots)
            sequence.computed = stop
            step.tokens += stop - start
            step.tiles += sum(start <= position < stop for position, _ in sequence.prompt.tiles)
        return Chunk(sequence, start, stop, prefix)

    def _release(self, sequence: Sequence) -> None:
        """Hands the sequence's slots to the tree, where they stay as cache."""
        node, computed = sequence.node, sequence.computed
        for node in self.tree.descend(sequence.node, sequence.keys, computed):  # noqa: B007
            pass
        self.tree.free(sequence.slots[sequence.node.end : node.end])  # others cached these first
        if node.end < computed:
            own = slice(node.end, computed)
            node = self.tree.grow(node, sequence.keys[own], sequence.slots[own].copy())
        self.tree.release(node)
        sequence.computed = 0


def _headroom(group: SequenceGroup) -> int:
    return min(group.remaining - 1, _DECODE_HEADROOM) * len(group.sequences)
