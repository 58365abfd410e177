"""Explicit vectors for Numba: its own loops are vectorised too seldom, and compile too slowly.

`pointer[at]` reads `lanes(pointer)` values as one float32 vector, whatever type they are stored in,
and `pointer[at] = vector` rounds and writes them. Vectors have + - * / with each other and with
numbers. They may have any length: LLVM splits them over registers. No access is checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FLOAT, INT8, INT16, INT32, INT64 = ir.FloatType(), *map(ir.IntType, (8, 16, 32, 64))
STORED = {
    "float32": FLOAT,
    "float16": ir.HalfType(),
    "bfloat16": INT16,
    "int8": INT8,
    "int16": INT16,
    "int32": INT32,
}
CACHE_LINE = 64  # bytes
_FUSING = ("contract",)
# The polynomial nearest to 2 ** x between -0.5 and 0.5, to float32's precision.
_EXP2 = (1.5403530e-4, 1.3398874e-3, 9.6184374e-3, 5.5503325e-2, 0.24022648, 0.69314720, 1.0)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"vector{lanes}")


class Pointer(types.Type):
    """With no `lanes`, it reads and writes single numbers."""

    def __init__(self, dtype: object, lanes: int = 0) -> None:
        self.dtype, self.lanes = str(dtype).removeprefix("torch."), lanes
        super().__init__(f"pointer_{self.dtype}_{lanes}")

    @property
    def value(self) -> types.Type:
        if self.lanes:
            return Vector(self.lanes)
        return types.int64 if self.dtype == "int32" else types.float32


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.lanes))


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, STORED[pointer.dtype].as_pointer())


# These emit LLVM instructions, for the operations below and for `products`.


def like(value: Any, element: ir.Type) -> ir.Type:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def filled(value: Any, number: float) -> ir.Constant:
    """A constant of the same type as `value`."""
    is_vector = isinstance(value.type, ir.VectorType)
    return value.type([number] * value.type.count if is_vector else number)


def shuffle(builder: Any, vector: Any, lanes: list[int], other: Any = None) -> Any:
    mask = ir.VectorType(INT32, len(lanes))(lanes)
    return builder.shuffle_vector(vector, vector if other is None else other, mask)


def splat(builder: Any, number: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, INT32(0))
    return shuffle(builder, single, [0] * lanes)


def call(builder: Any, name: str, result: ir.Type, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in values])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, values, **options)


def read(builder: Any, address: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def fetch(builder: Any, address: Any) -> None:
    as_bytes = builder.bitcast(address, INT8.as_pointer())
    for_reading, into_every_cache, as_data = INT32(0), INT32(3), INT32(1)
    options = for_reading, into_every_cache, as_data
    call(builder, "llvm.prefetch.p0", ir.VoidType(), as_bytes, *options)


def multiply_add(builder: Any, one: Any, other: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(one, other, flags=_FUSING), addend, flags=_FUSING)


def widen(builder: Any, stored: Any, dtype: str) -> Any:
    if dtype == "bfloat16":
        bits = builder.zext(stored, like(stored, INT32))
        return builder.bitcast(builder.shl(bits, filled(bits, 16)), like(stored, FLOAT))
    return builder.fpext(stored, like(stored, FLOAT)) if dtype == "float16" else stored


def _narrow(builder: Any, value: Any, dtype: str) -> Any:
    """Rounds to the nearest, and ties to even."""
    kind = like(value, STORED[dtype])
    if dtype == "bfloat16":
        bits = builder.bitcast(value, like(value, INT32))
        is_odd = builder.and_(builder.lshr(bits, filled(bits, 16)), filled(bits, 1))
        bits = builder.add(builder.add(bits, filled(bits, 0x7FFF)), is_odd)
        return builder.trunc(builder.lshr(bits, filled(bits, 16)), kind)
    if dtype == "int16":
        return builder.trunc(_whole(builder, value)[1], kind)
    return builder.fptrunc(value, kind) if dtype == "float16" else value


def _whole(builder: Any, value: Any) -> tuple[Any, Any]:
    """The nearest whole number, as a float and as an integer."""
    shift = filled(value, 1.5 * 2**23)  # past this, a float32 has no bits for a fraction
    shifted, integers = builder.fadd(value, shift), like(value, INT32)
    integer = builder.sub(builder.bitcast(shifted, integers), builder.bitcast(shift, integers))
    return builder.fsub(shifted, shift), integer


def _pick(builder: Any, comparison: str, one: Any, other: Any) -> Any:
    """One instruction on x86. A NaN in `one` stays."""
    return builder.select(builder.fcmp_ordered(comparison, other, one), other, one)


def _as(context: Any, builder: Any, value: Any, given: types.Type, wanted: types.Type) -> Any:
    if isinstance(given, Vector):
        return value
    number = context.cast(builder, value, given, types.float32)
    return splat(builder, number, wanted.lanes) if isinstance(wanted, Vector) else number


# Operators. Numba's low-level interface adds them without compiling a function for each.


def _arithmetic(emit: Callable[..., Any], *functions: Callable[..., Any]) -> None:
    def result(one: types.Type, other: types.Type) -> Vector | None:
        vectors = {each for each in (one, other) if isinstance(each, Vector)}
        return vectors.pop() if len(vectors) == 1 else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        wanted = signature.return_type
        return emit(builder, *(_as(context, builder, *pair, wanted) for pair in pairs))

    for function in functions:
        type_callable(function)(lambda _: result)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *kinds)(lower)


def maximum(one: Any, other: Any) -> Any:
    """In each lane."""


def minimum(one: Any, other: Any) -> Any:
    """In each lane."""


_arithmetic(lambda to, *both: to.fadd(*both, flags=_FUSING), operator.add, operator.iadd)
_arithmetic(lambda to, *both: to.fsub(*both, flags=_FUSING), operator.sub)
_arithmetic(lambda to, *both: to.fmul(*both, flags=_FUSING), operator.mul, operator.imul)
_arithmetic(lambda to, *both: to.fdiv(*both), operator.truediv)
_arithmetic(lambda to, *both: _pick(to, ">", *both), maximum)
_arithmetic(lambda to, *both: _pick(to, "<", *both), minimum)


@type_callable(operator.add)
def _moved(_: Any) -> Callable[..., Any]:
    return lambda pointer, by: pointer if isinstance(pointer, Pointer) else None


@type_callable(operator.getitem)
def _item(_: Any) -> Callable[..., Any]:
    return lambda pointer, at: pointer.value if isinstance(pointer, Pointer) else None


@type_callable(operator.setitem)
def _nothing(_: Any) -> Callable[..., Any]:
    return lambda pointer, at, value: types.none if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _move(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, address = signature.args[0], builder.gep(values[0], [values[1]])
    element = STORED[pointer.dtype]
    stored = read(builder, address, ir.VectorType(element, n) if (n := pointer.lanes) else element)
    if pointer.dtype == "int32":
        return builder.sext(stored, INT64)
    return widen(builder, stored, pointer.dtype)


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, _, given = signature.args
    value = _as(context, builder, values[2], given, pointer.value)
    write(builder, builder.gep(values[0], [values[1]]), _narrow(builder, value, pointer.dtype))
    return context.get_dummy_value()


def operation(define: Callable[..., Any]) -> Any:
    """A function for kernels. `define` takes the types, and gives the result's and an emitter."""
    return intrinsic(prefer_literal=True)(define)


def emitted(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    return signature, lambda context, builder, _, values: emit(builder, *values)


@operation
def lanes(_: Any, pointer: Pointer) -> Any:
    return emitted(types.int64(pointer), lambda *_: INT64(pointer.lanes))


@operation
def view(_: Any, pointer: Pointer, width: types.IntegerLiteral) -> Any:
    """The same address, read with other lanes."""
    viewed = Pointer(pointer.dtype, width.literal_value)
    return emitted(viewed(pointer, width), lambda _, address, __: address)


@operation
def scratch(_: Any, model: Pointer, count: types.IntegerLiteral) -> Any:
    """Room on the stack for `count` float32 vectors with the lanes of `model`, or 3 more."""

    def emit(builder: Any, *_: Any) -> Any:
        room = cgutils.alloca_once(builder, FLOAT, count.literal_value * (model.lanes + 3))
        room.align = CACHE_LINE
        return room

    return emitted(Pointer("float32", model.lanes)(model, count), emit)


@operation
def zeros(_: Any, model: Pointer) -> Any:
    return emitted(model.value(model), lambda *_: ir.VectorType(FLOAT, model.lanes)(None))


@operation
def prefetch(_: Any, pointer: Pointer) -> Any:
    """Asks for the vector that `pointer[0]` would read."""
    step = CACHE_LINE // {"float32": 4}.get(pointer.dtype, 2)

    def emit(builder: Any, address: Any) -> None:
        for at in range(0, pointer.lanes, step):
            fetch(builder, builder.gep(address, [INT64(at)]))

    return emitted(types.none(pointer), emit)


def _reduction(name: str, *start: ir.Constant) -> Any:
    def reduce(_: Any, vector: Vector) -> Any:
        whole = f"llvm.vector.reduce.{name}.v{vector.lanes}f32"
        flags = ("reassoc", "nsz") if start else ("nnan", "nsz")
        return emitted(
            types.float32(vector),
            lambda builder, value: call(builder, whole, FLOAT, *start, value, fastmath=flags),
        )

    return operation(reduce)


total_of, largest_of = _reduction("fadd", FLOAT(0)), _reduction("fmax")


@operation
def exp2(_: Any, vector: Vector) -> Any:
    """Exactly 0 under -127, and infinite over 128."""

    def emit(builder: Any, x: Any) -> Any:
        x = _pick(builder, "<", _pick(builder, ">", x, filled(x, -127)), filled(x, 128))
        whole, exponent = _whole(builder, x)
        fraction, power = builder.fsub(x, whole), filled(x, _EXP2[0])
        for coefficient in _EXP2[1:]:
            power = multiply_add(builder, power, fraction, filled(x, coefficient))
        bits = builder.shl(builder.add(exponent, filled(exponent, 127)), filled(exponent, 23))
        return builder.fmul(power, builder.bitcast(bits, x.type))

    return emitted(vector(vector), emit)


@operation
def complex_product(_: Any, one: Vector, other: Vector) -> Any:
    """Of neighbouring lanes as real and imaginary parts."""

    def emit(builder: Any, x: Any, y: Any) -> Any:
        every = range(one.lanes)
        real, imaginary = (shuffle(builder, y, [at & ~1 | part for at in every]) for part in (0, 1))
        crossed = builder.fmul(shuffle(builder, x, [at ^ 1 for at in every]), imaginary)
        signed = builder.fmul(crossed, x.type([1 if at % 2 else -1 for at in every]))
        return multiply_add(builder, x, real, signed)

    return emitted(one(one, other), emit)
