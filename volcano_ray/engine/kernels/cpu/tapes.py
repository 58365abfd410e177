"""Small steps in one native call each, as CUDA graphs do it on a GPU.

Weights stream through the CPU's caches, so the Python between two kernels would run cold. It would
also have to win the GIL back from the callers' thread, hundreds of times a step.
"""

import ctypes
import math
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np
import torch
from numba import types
from torch import Tensor

from volcano_ray.engine.kernels.cpu import launching
from volcano_ray.engine.kernels.cpu.launching import arguments, compiled, launch
from volcano_ray.engine.kernels.cpu.numba_kernels import NumbaKernels
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.scheduling.plan import Plan

_MOST_ROWS = 128
_KEPT_TAPES = 128


class StepTapes:
    """The first step of each outline is recorded as it runs, and later ones play that."""

    def __init__(self, decoder: Decoder, pool: Tensor) -> None:
        self._decoder, self._pool = decoder, pool
        self._tapes: OrderedDict[Hashable, _Tape] = OrderedDict()
        self._spare: dict[int, list[np.ndarray]] = defaultdict(list)  # which all tapes share

    def replay(self, plan: Plan, hidden: Tensor) -> Tensor | None:
        if len(hidden) > _MOST_ROWS:
            return None
        attend = cast(NumbaKernels, self._decoder.kernels).attention(plan)
        inputs = [hidden, *attend.inputs]
        if tape := self._tapes.pop(attend.outline, None):
            tape.play(inputs)
        else:
            tape = _Tape(self._spare)
            tape.record(lambda: self._decoder.forward(hidden, self._pool, attend), inputs)
        self._tapes[attend.outline] = tape
        if len(self._tapes) > _KEPT_TAPES:
            self._tapes.popitem(last=False)
        return tape.result.index_select(0, torch.from_numpy(plan.logit_rows))


class _Tape:
    """The frames of a run of kernels. Torch's own operations are not recorded."""

    result: Tensor

    def __init__(self, spare: dict[int, list[np.ndarray]]) -> None:
        self.frames: list[Any] = []
        self._spare = spare

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that is used again once its tensor is gone, and never given back."""
        size = math.prod(shape) * dtype.itemsize
        spare = self._spare[size.bit_length()]
        room = (
            spare.pop() if spare else torch.empty(2 ** size.bit_length(), dtype=torch.uint8).numpy()
        )
        weakref.finalize(lent := room[:size], spare.append, room)
        return torch.from_numpy(lent).view(dtype).view(shape)

    def record(self, run: Callable[[], Tensor], inputs: list[Tensor]) -> None:
        recording = launching.recorder.set(self)
        try:
            self.result = run()
        finally:
            launching.recorder.reset(recording)
        self._words = np.zeros((len(self.frames), max(map(ctypes.sizeof, self.frames)) // 8), "i8")
        for words, frame in zip(self._words, self.frames, strict=True):
            words[: ctypes.sizeof(frame) // 8] = np.frombuffer(frame, np.int64)
        self.frames.clear()
        self._places = [np.flatnonzero(self._words == each.data_ptr()) for each in inputs]

    def play(self, inputs: list[Tensor]) -> None:
        """Runs the kernels again, with these in place of the recorded inputs."""
        for places, tensor in zip(self._places, inputs, strict=True):
            self._words.put(places, tensor.data_ptr())
        player = compiled(_play, *[types.int64] * 4)
        player.alone(launching.PARALLEL_FOR, self._words.ctypes.data, *self._words.shape)


def _play(_: int, __: int, frame: Any) -> None:
    parallel_for, words, frames, width = arguments(frame)
    for index in range(frames):
        launch(parallel_for, words + 8 * width * index)
