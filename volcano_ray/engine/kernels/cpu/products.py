"""The innermost loop of every matrix product: one tile of sums, held in registers throughout.

Its rows lie at constant offsets, so that few of its instructions go on addresses.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from volcano_ray.engine.kernels.cpu import vectors
from volcano_ray.engine.kernels.cpu.target import LANES, ROWS, WIDTH, has
from volcano_ray.engine.kernels.cpu.vectors import FLOAT, INT16, INT32, INT64, Pointer

STEP = 4
_AHEAD = 384  # values or pairs
_FLOATS, _INTEGERS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)


@vectors.operation
def multiply(
    _: Any,
    out: Pointer,
    left: Pointer,
    left_strides: Any,
    right: Pointer,
    right_strides: Any,
    rows: Any,
    depth: Any,
    scales: Any,
) -> Any:
    """Writes `left` [rows, depth] times `right` [depth, WIDTH] to `out`, for up to ROWS rows.

    The depth is taken in steps of STEP. Each operand has a stride within a step and one between
    steps, and `left` then has one between rows. Where `left` has 16 bits, neighbours along the
    depth go in pairs, and `right` has WIDTH pairs side by side. Unless `scales` is None, the
    columns are multiplied by those, and added to `out`.
    """
    number, strides = types.int64, partial(types.UniTuple, types.int64)
    signature = types.none(out, left, strides(3), right, strides(2), number, number, scales)

    def emit(builder: Any, *values: Any) -> None:
        operands, done = _Operands(*values), builder.append_basic_block()
        switch = builder.switch(operands.rows, done)
        for count in range(1, ROWS + 1):
            switch.add_case(INT64(count), block := builder.append_basic_block())
            builder.position_at_end(block)
            _loop(builder, operands, left.dtype, right.dtype, count, scales != types.none)
            builder.branch(done)
        builder.position_at_end(done)

    return vectors.emitted(signature, emit)


class _Operands(NamedTuple):
    out: Any
    left: Any
    left_strides: Any
    right: Any
    right_strides: Any
    rows: Any
    depth: Any
    scales: Any


def _loop(builder: Any, of: _Operands, left: str, right: str, rows: int, adds: bool) -> None:
    def moved(address: Any, strides: Any, *counts: Any) -> Any:
        for count, stride in zip(counts, cgutils.unpack_tuple(builder, strides), strict=True):
            address = builder.gep(address, [builder.mul(count, stride)])
        return address

    kind, neighbours, add_product = _PRODUCTS[left]
    # With few rows, each sum would wait for its own last addition, so it is kept in two parts.
    parts = 2 if 2 * rows <= ROWS else 1
    columns = range(0, WIDTH, LANES)
    sums = {
        place: [cgutils.alloca_once_value(builder, kind(None)) for _ in range(parts)]
        for place in product(range(rows), columns)
    }
    with cgutils.for_range(builder, builder.udiv(of.depth, INT64(STEP))) as step:
        for turn in range(STEP // neighbours):
            rights = moved(of.right, of.right_strides, INT64(turn), step.index)
            if rows < ROWS and right != "float32":  # so few rows would wait for their weights
                vectors.fetch(builder, builder.gep(rights, [INT64(_AHEAD * neighbours)]))
            starts = (builder.gep(rights, [INT64(column * neighbours)]) for column in columns)
            loaded = [_register(builder, start, right) for start in starts]
            for row in range(rows):
                address = moved(of.left, of.left_strides, INT64(turn), step.index, INT64(row))
                single = vectors.read(builder, address, FLOAT if neighbours == 1 else INT32)
                repeated = vectors.splat(builder, single, LANES)
                for column, vector in zip(columns, loaded, strict=True):
                    place = sums[row, column][turn % parts]
                    builder.store(
                        add_product(builder, repeated, vector, builder.load(place)), place
                    )
    for (row, column), places in sums.items():
        total, *others = (
            builder.sitofp(each, _FLOATS) if kind == _INTEGERS else each
            for each in map(builder.load, places)
        )
        total = builder.fadd(total, *others) if others else total
        address = builder.gep(of.out, [INT64(row * WIDTH + column)])
        if adds:
            scales = vectors.read(builder, builder.gep(of.scales, [INT64(column)]), _FLOATS)
            before = vectors.read(builder, address, _FLOATS)
            total = vectors.multiply_add(builder, total, scales, before)
        vectors.write(builder, address, total)


def _register(builder: Any, address: Any, dtype: str) -> Any:
    """Floats, or pairs of 16 bits."""
    count = 2 * LANES if dtype in ("int8", "bfloat16") else LANES
    stored = vectors.read(builder, address, ir.VectorType(vectors.STORED[dtype], count))
    if dtype == "int8":
        return builder.sext(stored, vectors.like(stored, INT16))
    return stored if dtype == "bfloat16" else vectors.widen(builder, stored, dtype)


class _BrainFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_PAIRS = ir.VectorType(_BrainFloat(), 2 * LANES)


def _add_bfloat16_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    pairs = (builder.bitcast(each, _BFLOAT16_PAIRS) for each in (left, right))
    return vectors.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, *pairs)


def _add_int16_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    pairs = builder.bitcast(left, right.type), right
    if has("avx2"):
        name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
        return builder.add(total, vectors.call(builder, f"llvm.x86.{name}", _INTEGERS, *pairs))
    products = builder.mul(*(builder.sext(each, vectors.like(each, INT32)) for each in pairs))
    even, odd = (vectors.shuffle(builder, products, [*range(at, 2 * LANES, 2)]) for at in (0, 1))
    return builder.add(total, builder.add(even, odd))


# By the type of `left`: that of the sums, how many neighbours one product takes, and that product.
_PRODUCTS: dict[str, tuple[ir.VectorType, int, Callable[..., Any]]] = {
    "float32": (_FLOATS, 1, vectors.multiply_add),
    "bfloat16": (_FLOATS, 2, _add_bfloat16_pairs),
    "int16": (_INTEGERS, 2, _add_int16_pairs),
}
