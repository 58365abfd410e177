"""CUDA graphs for small steps, whose time would otherwise go on launching kernels."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from volcano_ray.engine.kernels.cuda.triton_kernels import Launch, TritonKernels, pack, unpack
from volcano_ray.engine.kernels.cuda.triton_programs import BLOCK_FIELDS
from volcano_ray.engine.kernels.transfer import to_device
from volcano_ray.engine.layers.decoder import Decoder
from volcano_ray.engine.scheduling.plan import Plan
from volcano_ray.models.prompt import AXES

SIZES = (1, 2, 4, 8, 16, 24, *range(32, 257, 16), *range(288, 513, 32))
_INPUT_INTEGERS = 2**22

Run = Callable[[], Tensor]


class StepGraphs:
    """A step is padded to one of `SIZES`, and copied into the buffers that the graphs read."""

    def __init__(self, decoder: Decoder, pool: Tensor) -> None:
        """Records every graph. Overwrites the pool's first slot."""
        self._decoder, self._kernels, self._pool = (
            decoder,
            cast(TritonKernels, decoder.kernels),
            pool,
        )
        self._inputs = torch.zeros(_INPUT_INTEGERS, dtype=torch.int32, device=pool.device)
        self._hidden = pool.new_zeros(SIZES[-1], decoder.shape.width)
        # The largest first, so that the others fit in its memory.
        self._graphs = {size: self._step(size) for size in reversed(SIZES)}
        if pool.is_cuda:  # and not Triton's interpreter
            self._graphs[1]()  # cuBLAS cannot start while a graph is being recorded
            memory = torch.cuda.graph_pool_handle()
            self._graphs = {size: _record(run, memory) for size, run in self._graphs.items()}

    def replay(self, plan: Plan, hidden: Tensor) -> Tensor | None:
        size = next((size for size in SIZES if size >= len(plan.ids)), None)
        if size is None:
            return None
        launches = zip(self._kernels.blocks(plan, size), self._kernels.launches(size), strict=True)
        arrays = [
            _padded(plan.positions, size),
            _padded(plan.slots, size, fill=self._pool.shape[1] - 1),
            _padded(plan.logit_rows, size),
            *(_padded(blocks, most) for (blocks, _), (most, _) in launches),
        ]
        packed = pack([*arrays, plan.key_slots])
        if len(packed) > len(self._inputs):
            return None
        self._inputs[: len(packed)] = to_device(packed, hidden.device)
        self._hidden[: len(hidden)] = hidden
        return self._graphs[size]()[: len(plan.logit_rows)]

    def _step(self, size: int) -> Run:
        counts, tilings = zip(*self._kernels.launches(size), strict=True)
        # Kernels index the key slots from their start, so that view's length does not matter.
        block_shapes = ((count, BLOCK_FIELDS.value) for count in counts)
        shapes = [(size, AXES), (size,), (size,), *block_shapes, (1,)]
        positions, slots, wanted, *blocks, key_slots = unpack(self._inputs, shapes)
        launches = list(map(Launch, blocks, tilings))
        decoder, pool, hidden = self._decoder, self._pool, self._hidden[:size]
        kernels = self._kernels

        def run() -> Tensor:
            attend = kernels.attention_over(positions, slots, key_slots, launches)
            return decoder.forward(hidden, pool, attend).index_select(0, wanted)

        return run


def _record(run: Run, memory: Any) -> Run:
    graph = torch.cuda.CUDAGraph()
    recording = torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local")
    with torch.cuda.stream(torch.cuda.current_stream()), recording:  # a failure leaves another set
        states = run()

    def replay() -> Tensor:
        graph.replay()
        return states

    return replay


def _padded(values: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    padded = np.full((size, *values.shape[1:]), fill, np.int32)
    padded[: len(values)] = values
    return padded
