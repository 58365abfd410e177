"""Runs waiting requests as one batch, and picks each token with the engine's sampler."""

import time
from collections.abc import Hashable
from concurrent.futures import Executor
from functools import partial
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor

from volcano_ray.backends.transformers.inputs import Collator, outline
from volcano_ray.backends.transformers.prompts import ProcessedPrompt, ProcessorPrompter
from volcano_ray.engine.callers import Core
from volcano_ray.engine.layers.sampler import sample_tokens
from volcano_ray.engine.scheduling.scheduler import Counters
from volcano_ray.engine.scheduling.sequence import SequenceGroup

_MOST_ROWS = 64
_MOST_TOKENS = {"cpu": 2**13, "cuda": 2**15}  # of a batch, with its padding and answers
_GATHERING_SECONDS, _POLLING_SECONDS = 5, 0.005


class _Queue:
    grace_steps = 0

    def __init__(self) -> None:
        self.running: dict[SequenceGroup, None] = {}
        self.waiting: dict[SequenceGroup, None] = {}

    def add(self, group: SequenceGroup) -> None:
        self.waiting[group] = None

    def remove(self, group: SequenceGroup) -> None:
        self.running.pop(group, None)
        self.waiting.pop(group, None)

    def reset(self) -> list[SequenceGroup]:
        lost, self.running = list(self.running), {}
        return lost


class BatchCore(Core):
    """A batch takes no request once it has begun, and shares no prefix."""

    _family: ProcessorPrompter
    _queue: _Queue

    def __init__(self, model: Any, prompter: ProcessorPrompter, thread: Executor) -> None:
        super().__init__(prompter, _Queue(), Counters(), thread)
        self._model, self._collator = model, Collator(model, prompter.end_ids[0])
        self._vocabulary = prompter.codec.size(with_added_tokens=True)

    def _forget(self) -> None:
        super()._forget()
        self._collator.recent.clear()
        self._family.forget()

    @torch.inference_mode()
    def _step(self) -> None:
        self._gather()
        if not (batch := self._next_batch()):
            return
        prompts = [prompt for group in batch for prompt in _prompts(group)]
        self.counters.computed_tokens += sum(len(prompt.keys) for prompt in prompts)
        self._model.generate(
            **self._collator.arguments(prompts),
            max_new_tokens=max(group.remaining for group in batch),
            logits_processor=[partial(self._pick, batch)],
            stopping_criteria=[lambda *_, **__: not self._queue.running],
        )
        self._failures_in_a_row = 0

    def _gather(self) -> None:
        """Waits for prompts that are on their way, or the first to arrive would run alone."""
        deadline = time.monotonic() + _GATHERING_SECONDS
        while self.preparing and len(self._queue.waiting) < _MOST_ROWS:
            if time.monotonic() > deadline:
                break
            time.sleep(_POLLING_SECONDS)
            self._read_inbox()
        self._read_inbox()

    def _next_batch(self) -> list[SequenceGroup]:
        """The first in line, and those behind it that are as long to answer and fit beside it."""
        queue, most_tokens = self._queue, _MOST_TOKENS[self._model.device.type]
        rows = longest = 0
        outlines: set[Hashable] = set()
        for group in (line := sorted(queue.waiting)):
            prompts = _prompts(group)
            length = max(longest, *(len(each.keys) + group.remaining for each in prompts))
            more = rows + len(prompts)
            is_alike = group.remaining == line[0].remaining
            if rows and not (is_alike and more <= _MOST_ROWS and more * length <= most_tokens):
                continue
            queue.running[group] = None  # so that a fault in encoding ends it
            seen = [each.pictures for each in prompts if each.pictures.inputs]
            self.counters.vision_passes += sum(map(self._collator.encode, seen))
            if rows and len(outlines | set(map(outline, seen))) > 1:
                del queue.running[group]
                continue
            del queue.waiting[group]
            rows, longest, outlines = more, length, outlines | set(map(outline, seen))
        return list(queue.running)

    def _pick(self, batch: list[SequenceGroup], _: Tensor, logits: Tensor) -> Tensor:
        """Gives scores under which `generate` takes our token for each of a group's rows."""
        self.counters.steps += 1
        self._read_inbox()
        starts = accumulate((len(group.sequences) for group in batch), initial=0)
        live = {g: at for g, at in zip(batch, starts, strict=False) if g in self._queue.running}
        rows = [at + row for group, at in live.items() for row in range(len(group.sequences))]
        tokens = sample_tokens(logits[rows, : self._vocabulary], list(live))[1]() if live else []
        scores = torch.zeros_like(logits)
        for (group, at), token in zip(live.items(), tokens, strict=True):
            if (outcome := self._accept(group, [token], [])) is None:
                scores[at : at + len(group.sequences), group.tokens[-1].id] = 1
            else:
                self._end(group, outcome)
        self._deliver(self.counters.steps)
        return scores


def _prompts(group: SequenceGroup) -> list[ProcessedPrompt]:
    return [cast(ProcessedPrompt, sequence.prompt) for sequence in group.sequences]
