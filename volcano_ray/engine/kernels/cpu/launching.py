"""Compiles kernels, keeps them on disk, and runs them on torch's own threads without the GIL.

A team of Numba's threads beside torch's would halve the speed of both. A kernel is a function of
`(first, last, frame)`: its thread's share of the tasks, and the frame that holds its `arguments`.
For tasks of unequal size, `for task in frame` takes the next that no thread has.
"""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol, cast

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model
from torch import Tensor

from volcano_ray.engine.kernels.cpu import target
from volcano_ray.engine.kernels.cpu.vectors import INT32, INT64, emitted, operation, read

# Of torch's stable C interface: (first, last, least tasks for a thread, kernel, frame).
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
_Compiled = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
PARALLEL_FOR = cast(int, ctypes.cast(_parallel_for, ctypes.c_void_p).value)
_HEADER = 4  # words before a frame's arguments: the next task, the tasks, `least`, and the kernel

type Body = Callable[[int, int, Any], None]


class Recorder(Protocol):
    frames: list[Any]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def empty(*shape: int, dtype: torch.dtype) -> Tensor:
    """Memory for a kernel to write."""
    return (recorder.get() or torch).empty(shape, dtype=dtype)


class Frame(types.SimpleIteratorType):
    def __init__(self, kinds: tuple[types.Type, ...]) -> None:
        self.kinds = kinds
        super().__init__(f"frame({', '.join(map(str, kinds))})", types.int64)


@register_model(Frame)
class _FrameModel(models.PrimitiveModel):
    def __init__(self, manager: Any, frame: Frame) -> None:
        super().__init__(manager, frame, INT64.as_pointer())


@operation
def arguments(_: Any, frame: Frame) -> Any:
    result = types.Tuple(frame.kinds)

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        loaded = [
            read(builder, builder.gep(values[0], [INT64(at)]), context.get_value_type(kind))
            for at, kind in enumerate(frame.kinds, _HEADER)
        ]
        return context.make_tuple(builder, result, loaded)

    return result(frame), emit


@lower_builtin("iternext", Frame)
@iternext_impl(RefType.UNTRACKED)
def _next_task(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    task = builder.atomic_rmw("add", values[0], INT64(1), "monotonic")
    result.set_valid(
        builder.icmp_signed("<", task, builder.load(cgutils.gep(builder, values[0], 1)))
    )
    result.yield_(task)


@operation
def launch(_: Any, parallel_for: Any, frame: Any) -> Any:
    """From inside a kernel, runs a recorded frame. Both are given as addresses."""

    def emit(builder: Any, function: Any, address: Any) -> None:
        words = builder.inttoptr(address, INT64.as_pointer())
        builder.store(INT64(0), words)
        tasks, least, kernel = (builder.load(cgutils.gep(builder, words, at)) for at in (1, 2, 3))
        typed = builder.inttoptr(function, ir.FunctionType(INT32, [INT64] * 5).as_pointer())
        builder.call(typed, [INT64(0), tasks, least, kernel, address])

    return emitted(types.none(parallel_for, frame), emit)


class Kernel:
    def __init__(self, body: Body, kinds: tuple[types.Type, ...]) -> None:
        # Numba notices neither a change in another file, nor two processes that save at once.
        material = repr((kinds, target.FEATURES, _sources_digest()))
        named = FunctionType(body.__code__, body.__globals__)
        named.__qualname__ += hashlib.sha256(material.encode()).hexdigest()[:16]
        signature = types.void(types.int64, types.int64, Frame(kinds))
        self.compiled = numba.cfunc(signature, cache=True, error_model="numpy")(named)
        self._address = self.compiled.address
        words = [ctypes.c_double if kind == types.float64 else ctypes.c_int64 for kind in kinds]
        fields = [(str(at), word) for at, word in enumerate([ctypes.c_int64] * _HEADER + words)]
        self._frame = type("Frame", (ctypes.Structure,), {"_fields_": fields})

    def __call__(self, tasks: int, *values: float, least: int = 1) -> None:
        """Pointers are given as addresses. No thread gets fewer than `least` tasks."""
        frame = self._frame(0, tasks, least, self._address, *values)
        if recording := recorder.get():
            recording.frames.append(frame)
        _parallel_for(0, tasks, least, self._address, ctypes.addressof(frame))

    def alone(self, *values: float) -> None:
        """Runs on the calling thread, for a kernel that launches others."""
        frame = self._frame(0, 1, 1, self._address, *values)
        _Compiled(self._address)(0, 1, ctypes.addressof(frame))


@cache
def compiled(body: Body, *kinds: types.Type) -> Kernel:
    return Kernel(body, kinds)


@cache
def _sources_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()
