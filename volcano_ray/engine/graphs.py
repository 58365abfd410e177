"""CUDA graphs for small steps, whose time would otherwise go on launching kernels."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from volcano_ray.engine.decoder import Decoder
from volcano_ray.engine.plan import Plan
from volcano_ray.engine.triton_kernels import Launch, TritonKernels, pack, unpack

SIZES = (1, 2, 4, 8, 16, 24, *range(32, 257, 16), *range(288, 513, 32))
_RUNS_BEFORE_RECORDING = 2  # a size that is seen once is not worth recording
_INPUT_INTEGERS = 2**22

Run = Callable[[], Tensor]


class StepGraphs:
    """A step is padded to one of `SIZES`, and its plan copied into the buffer that graphs read."""

    def __init__(self, decoder: Decoder, kernels: TritonKernels, pool: Tensor) -> None:
        self._decoder, self._kernels, self._pool = decoder, kernels, pool
        self._inputs = torch.zeros(_INPUT_INTEGERS, dtype=torch.int32, device=pool.device)
        self._runs: Counter[int] = Counter()
        self._graphs: dict[int, Run] = {}
        self._memory = torch.cuda.graph_pool_handle() if pool.is_cuda else None

    def replay(self, plan: Plan) -> Tensor | None:
        size = next((size for size in SIZES if size >= len(plan.ids)), None)
        if size is None or plan.patches:
            return None
        kernels = self._kernels
        shared, own = (
            kernels.split(blocks, kernels.few_queries, is_own, plan.shared_rows)
            for is_own, blocks in ((False, plan.shared), (True, plan.own))
        )
        arrays = [
            *(_padded(each, size) for each in (plan.ids, plan.positions, plan.logit_rows)),
            _padded(plan.slots, size, fill=self._pool.shape[1] - 1),
            *(_padded(each, size) for each in (shared, own)),
        ]
        packed = pack([*arrays, plan.key_slots])
        if len(packed) > len(self._inputs):
            return None
        self._inputs[: len(packed)].copy_(torch.from_numpy(packed))
        if size not in self._graphs:
            run = self._step([array.shape for array in arrays])
            self._runs[size] += 1
            if self._runs[size] <= _RUNS_BEFORE_RECORDING:  # these also compile the kernels
                return run()[: len(plan.logit_rows)]
            self._graphs[size] = self._record(run)
        return self._graphs[size]()[: len(plan.logit_rows)]

    def _step(self, shapes: list[tuple[int, ...]]) -> Run:
        # Kernels index the key slots from their start, so the view's length does not matter.
        ids, positions, wanted, slots, shared, own, key_slots = unpack(
            self._inputs, [*shapes, (1,)]
        )
        queries = self._kernels.few_queries
        launches = [Launch(shared, queries, own=False), Launch(own, queries, own=True)]

        def run() -> Tensor:
            attend = self._kernels.attention_over(positions, slots, key_slots, launches)
            hidden = self._decoder.embedding.index_select(0, ids)
            return self._decoder.forward(hidden, self._pool, attend).index_select(0, wanted)

        return run

    def _record(self, run: Run) -> Run:
        if not self._pool.is_cuda:  # Triton's interpreter
            return run
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
                states = run()
        except RuntimeError as error:  # for want of memory, say; the step still runs without
            torch.cuda.set_stream(stream)
            logging.getLogger(__name__).warning("A CUDA graph could not be recorded: %s", error)
            return run

        def replay() -> Tensor:
            graph.replay()
            return states

        return replay


def _padded(values: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    padded = np.full((size, *values.shape[1:]), fill, np.int32)
    padded[: len(values)] = values
    return padded
