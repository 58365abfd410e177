"""Decides which tokens run in each step, and keeps the KV pool within its bounds.

Prompt tokens enter the tree when they are scheduled, before they are computed. Each layer stores
all of a step's keys and values before it attends, so requests that arrive together share their
prefix within one step. Jobs may be added or removed only between steps.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

from volcano_ray.engine.counters import Counters
from volcano_ray.engine.scheduling.job import Chunk, Context, Job
from volcano_ray.engine.scheduling.prefix_tree import PrefixTree

_DECODE_HEADROOM = 32  # slots promised to each context at admission; preemption covers the rest
# A new prefix may not take this last share of the pool. Otherwise it would evict the prefix of a
# question that is between two of its stages.
_KEPT_FOR_FOLLOW_UPS = 0.2


@dataclass(frozen=True, kw_only=True)
class Limits:
    step_tokens: int
    step_tiles: int
    contexts: int
    draft_rows: int = 0  # a smaller step waits on memory, so guesses fill it at little cost
    # Beside an urgent job, others may prefill up to this size of step, in one of so many steps.
    yielding_tokens: int = 0
    yielding_every: int = 1
    plans_ahead: bool = False  # schedules a step while the device runs the one before it


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    picking: list[Job] = field(default_factory=list)  # their last tokens are in this step
    too_large: list[Job] = field(default_factory=list)  # dropped: they cannot fit even alone
    tokens: int = 0
    tiles: int = 0
    minus_priority: int = 0  # of the most urgent job, running or waiting

    @property
    def picks(self) -> list[Job]:
        """The job behind each pick: one, and one more after each guessed token."""
        return [job for job in self.picking for _ in range(1 + len(job.contexts[0].draft))]


class Scheduler:
    def __init__(self, capacity: int, limits: Limits, counters: Counters) -> None:
        self.tree = PrefixTree(capacity)
        self.running: dict[Job, None] = {}
        self._limits = limits
        self._counters = counters
        self.waiting: set[Job] = set()
        self._queue: list[Job] = []  # a heap, which keeps cancelled jobs until they surface

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def grace_steps(self) -> int:
        """For how many full steps a released prefix is safe from eviction by new ones."""
        return int(self.tree.capacity * _KEPT_FOR_FOLLOW_UPS) // self._limits.step_tokens

    def add(self, job: Job) -> None:
        self.waiting.add(job)
        heapq.heappush(self._queue, job)

    def remove(self, job: Job) -> None:
        """Ends or cancels a job. What it computed stays as cache."""
        self.waiting.discard(job)
        if job in self.running:
            del self.running[job]
            for context in job.contexts:
                self._release(context)

    def reset(self) -> list[Job]:
        """Empties the cache, which a failed step spoils. Drops and returns the running jobs."""
        lost, self.running = list(self.running), {}
        self.tree = PrefixTree(self.tree.capacity)
        return lost

    def schedule(self) -> Step:
        step = Step()
        self._make_room(step)
        running = sorted(self.running, key=lambda job: job.rank)
        firsts = [*running[:1], *filter(None, [self._first_waiting()])]
        step.minus_priority = min((job.rank.minus_priority for job in firsts), default=0)
        decoding = [job for job in running if job.unfilled == len(job.contexts)]
        self._decode(decoding, step)
        if len(decoding) < len(running):
            for job in running:
                if job.unfilled:
                    self._advance(job, step)
        self._admit(step)
        self._add_drafts(step)
        return step

    def look_past(self, step: Step) -> bool:
        """Lets the next step be scheduled before this one's picks are read, or returns False.

        Each pick's placeholder is its place from the end of the step's picks. It is a context's
        last key, which never enters the tree, and must be replaced before the next call.
        """
        limits = self._limits
        may_guess = step.tokens <= limits.draft_rows and any(job.drafter for job in step.picking)
        if may_guess or not limits.plans_ahead:  # a guess needs the token before it
            return False
        for place, job in enumerate(step.picking, -len(step.picking)):
            if job in self.running:
                job.expect(place)
                if not job.remaining:
                    self.remove(job)
        return True

    def end_draft(self, job: Job) -> None:
        """Once the job has its new picks, frees the slots of the guesses that it did not keep."""
        (context,) = job.contexts
        kept = len(context.keys) - 1
        wrong, guessed = context.filled - kept, len(context.draft)
        self.tree.free(context.slots[kept : context.filled])
        context.filled, context.draft = kept, []
        assert job.drafter
        job.drafter.learn(guessed, guessed - wrong)
        self._counters.drafted_tokens += guessed
        self._counters.accepted_drafts += guessed - wrong

    def check(self) -> None:
        contexts = (context for job in self.running for context in job.contexts)
        self.tree.check([context.slots[context.node.end : context.filled] for context in contexts])

    def _make_room(self, step: Step) -> None:
        while sum(job.unfilled for job in self.running) > self.tree.available:
            if len(self.running) == 1:
                step.too_large.extend(self.running)
                self.remove(step.too_large[-1])
            else:
                self._preempt_last()
        while self.running and (first := self._first_waiting()):
            outranks = first.rank.minus_priority < max(self.running).rank.minus_priority
            if not outranks or self._fits(first, *self._load()):
                break
            self._preempt_last()

    def _preempt_last(self) -> None:
        job = max(self.running)
        self.remove(job)
        self.add(job)
        self._counters.preemptions += 1

    def _admit(self, step: Step) -> None:
        if not self.waiting:
            return
        promised, contexts = self._load()
        while (job := self._first_waiting()) and self._has_room(job, step):
            if self.running and not self._fits(job, promised, contexts):
                break
            self.waiting.remove(heapq.heappop(self._queue))
            if not self.running and job.unfilled > self.tree.available:
                step.too_large.append(job)
                continue
            self.running[job] = None
            for context in job.contexts:
                context.node = self.tree.root
            self._advance(job, step)
            promised += job.unfilled + _headroom(job)
            contexts += len(job.contexts)

    def _first_waiting(self) -> Job | None:
        while self._queue and self._queue[0] not in self.waiting:
            heapq.heappop(self._queue)
        return self._queue[0] if self._queue else None

    def _load(self) -> tuple[int, int]:
        """Slots promised to the running jobs, and their number of contexts."""
        promised = sum(job.unfilled + _headroom(job) for job in self.running)
        return promised, sum(len(job.contexts) for job in self.running)

    def _most_tokens(self, job: Job, step: Step) -> int:
        """Every token of an urgent job waits for the whole step, so others' prefill gives way."""
        limits = self._limits
        if job.rank.minus_priority <= step.minus_priority:
            return limits.step_tokens
        return 0 if self._counters.steps % limits.yielding_every else limits.yielding_tokens

    def _has_room(self, job: Job, step: Step) -> bool:
        return step.tokens < self._most_tokens(job, step) and step.tiles <= self._limits.step_tiles

    def _fits(self, job: Job, promised: int, contexts: int) -> bool:
        if contexts + len(job.contexts) > self._limits.contexts:
            return False
        found = [self.tree.measure(c.keys, len(c.keys) - 1) for c in job.contexts]
        cached, held = map(sum, zip(*found, strict=True))
        is_new_prefix = 2 * cached < job.unfilled
        kept = self.tree.capacity * _KEPT_FOR_FOLLOW_UPS if is_new_prefix else 0
        return job.unfilled - held + _headroom(job) <= self.tree.available - promised - kept

    def _decode(self, jobs: list[Job], step: Step) -> None:
        """`_advance` for jobs with one token to run, which are most: all their slots at once."""
        contexts = [context for job in jobs for context in job.contexts]
        for context, slot in zip(contexts, self.tree.allocate(len(contexts)).tolist(), strict=True):
            last = context.filled
            context.slots[last], context.filled = slot, last + 1
            step.chunks.append(Chunk(context, last, last + 1, context.node))
        step.tokens += len(contexts)
        step.picking += jobs

    def _advance(self, job: Job, step: Step) -> None:
        """Prefills what the step has room for. The contexts' last tokens all run in one step."""
        chunks = [
            self._prefill(context, step, self._most_tokens(job, step)) for context in job.contexts
        ]
        if any(context.filled < len(context.keys) - 1 for context in job.contexts):
            step.chunks.extend(chunk for chunk in chunks if chunk.stop > chunk.start)
            return
        last_slots = self.tree.allocate(len(chunks))
        for (context, start, stop, prefix), slot in zip(chunks, last_slots, strict=True):
            context.slots[stop] = slot
            context.filled += 1
            step.chunks.append(Chunk(context, start, stop + 1, prefix))
        step.tokens += len(chunks)
        step.picking.append(job)

    def _add_drafts(self, step: Step) -> None:
        for job in step.picking:
            spare = min(self._limits.draft_rows - step.tokens, self.tree.available)
            if spare <= 0:
                return
            if job.drafter and not job.is_pending:
                (context,) = job.contexts
                context.draft = job.drafter.guess(context.keys, min(spare, job.remaining - 1))
                start, context.filled = context.filled, context.filled + len(context.draft)
                context.slots[start : context.filled] = self.tree.allocate(len(context.draft))
                step.tokens += len(context.draft)

    def _prefill(self, context: Context, step: Step, most_tokens: int) -> Chunk:
        last = len(context.keys) - 1  # always run, even when cached: its logits are not kept
        if context.filled == last:
            return Chunk(context, last, last, context.node)
        for node in self.tree.descend(context.node, context.keys, last):
            context.slots[context.filled : node.end] = node.slots
            self._counters.cached_tokens += node.end - context.filled
            context.node, context.filled = node, node.end
        start, prefix = context.filled, context.node
        stop = max(start, min(last, start + most_tokens - step.tokens))
        if stop > start:
            context.slots[start:stop] = slots = self.tree.allocate(stop - start)
            context.node = self.tree.grow(prefix, context.keys[start:stop], slots)
            context.filled = stop
            step.tokens += stop - start
            step.tiles += sum(start <= position < stop for position, _ in context.tiles)
        return Chunk(context, start, stop, prefix)

    def _release(self, context: Context) -> None:
        node, filled = context.node, context.filled
        for node in self.tree.descend(context.node, context.keys, filled):  # noqa: B007
            pass
        self.tree.free(context.slots[context.node.end : node.end])  # others cached these first
        if node.end < filled:
            own = slice(node.end, filled)
            node = self.tree.grow(node, context.keys[own], context.slots[own].copy())
        self.tree.release(node)
        context.filled = 0


def _headroom(job: Job) -> int:
    return min(job.remaining - 1, _DECODE_HEADROOM) * len(job.contexts)
