"""Several floats as one value inside a kernel, which LLVM maps onto whatever vector registers the CPU has.

The models' loops are too short for the automatic vectoriser, which spends most of them in remainders. Written
with lanes they have none, and their sums have one fixed order, so results repeat bit for bit.

Lanes come from the functions that `of_width` makes. They take + - * /, and in every operation a number stands
for lanes full of it. No index is checked.
"""

import math
import mmap
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

intrinsic: Callable[[Callable[..., Any]], Any] = numba_intrinsic  # callers do not pass its first argument
Emit = Callable[..., Any]  # takes an IR builder and vectors, and gives the result's value

_INDEX = ir.IntType(32)
_CACHE_LINE = 64
_MAPPED = 1 << 22  # bytes


def aligned_zeros(*shape: int, dtype: type = np.float64) -> NDArray[Any]:
    """Zeros that start on a cache line: lanes that straddle two lines load at half the speed."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _MAPPED:
        # NumPy would ask for huge pages, and the first write to one can stall a stream for milliseconds.
        return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    block = np.zeros(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _CACHE_LINE)


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        vector = ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), lanes.width)
        super().__init__(manager, lanes, vector)  # type: ignore[no-untyped-call]


# Building operations


def lanewise(emit: Emit, *kinds: Any, lanes: Lanes | None = None, result: Any = None) -> Any:
    """The signature and code of an intrinsic whose arguments, of types `kinds`, reach `emit` as vectors."""
    wide = lanes or next(kind for kind in kinds if isinstance(kind, Lanes))

    def widen(context: Any, builder: Any, value: Any, kind: Any) -> Any:
        if kind == wide:
            return value
        empty = context.get_value_type(wide)(ir.Undefined)
        single = builder.insert_element(empty, context.cast(builder, value, kind, wide.dtype), _INDEX(0))
        return shuffle(builder, single, single, [0] * wide.width)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return emit(builder, *(widen(context, builder, *pair) for pair in zip(values, kinds, strict=True)))

    return (result or wide)(*kinds), generate


def shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, len(order))(order))


def address(context: Any, builder: Any, signature: Any, values: Any, width: int) -> Any:
    """Of the `width` items from `array[index]` on, where those are the first two arguments.

    One number indexes a C-ordered array as if it were flat. A tuple may leave out its last zeros.
    """
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    if isinstance(index_type, types.BaseTuple):
        pairs = zip(cgutils.unpack_tuple(builder, values[1]), signature.args[1], strict=True)
        index = [context.cast(builder, value, kind, types.intp) for value, kind in pairs]
        index += [cgutils.intp_t(0)] * (array_type.ndim - len(index))
        item = cgutils.get_item_pointer(context, builder, array_type, array, index)
    else:
        item = builder.gep(array.data, [context.cast(builder, values[1], index_type, types.intp)])
    return builder.bitcast(item, ir.VectorType(context.get_data_type(array_type.dtype), width).as_pointer())


def _llvm(name: str) -> Emit:
    def emit(builder: Any, *vectors: Any) -> Any:
        vector = vectors[0].type
        kind = ir.FunctionType(vector, [vector] * len(vectors))
        full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, full_name), vectors)

    return emit


def _choosing(comparison: str) -> Emit:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _folding(combine: Emit) -> Any:
    """Lanes to one number, pairwise. The width must be a power of two."""

    def emit(builder: Any, vector: Any) -> Any:
        while half := vector.type.count // 2:
            halves = (shuffle(builder, vector, vector, [*range(at, at + half)]) for at in (0, half))
            vector = combine(builder, *halves)
        return builder.extract_element(vector, _INDEX(0))

    return intrinsic(lambda _, lanes: lanewise(emit, lanes, result=lanes.dtype))


def _define_operator(emit: Emit, *symbols: Any) -> None:
    def typer(a: Any, b: Any) -> Any:
        return a if isinstance(a, Lanes) else b if isinstance(b, Lanes) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return lanewise(emit, *signature.args)[1](context, builder, signature, values)

    for symbol in symbols:
        type_callable(symbol)(lambda _: typer)
        for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
            lower_builtin(symbol, *operands)(lower)


_define_operator(ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_operator(ir.IRBuilder.fsub, operator.sub, operator.isub)
_define_operator(ir.IRBuilder.fmul, operator.mul, operator.imul)
_define_operator(ir.IRBuilder.fdiv, operator.truediv)
_fma, _larger, _smaller = _llvm("fmuladd"), _choosing(">"), _choosing("<")


# The operations


def of_width(width: int) -> tuple[Any, Any]:
    """`load(array, index)` and `spread(number)`, which give `width` lanes of their argument's precision."""

    def load(_: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(address(context, builder, signature, values, width), align=1)

        return Lanes(array.dtype, width)(array, index), generate

    def spread(_: Any, number: Any) -> Any:
        return lanewise(lambda _, vector: vector, number, lanes=Lanes(number, width))

    return intrinsic(load), intrinsic(spread)


@intrinsic
def load_one(_: Any, array: Any, index: Any) -> Any:
    """`array[index]`, without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(array)(context, builder, values[0]).data
        return builder.load(builder.gep(data, [values[1]]))

    return array.dtype(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], address(context, builder, signature, values, lanes.width), align=1)

    return types.void(array, index, Lanes(array.dtype, lanes.width)), generate


@intrinsic
def first(_: Any, lanes: Any, count: Any) -> Any:
    """The first `count` lanes, and 0 in the rest."""

    def emit(builder: Any, vector: Any, limit: Any) -> Any:
        places = vector.type([float(place) for place in range(lanes.width)])
        return builder.select(builder.fcmp_ordered("<", places, limit), vector, vector.type(None))

    return lanewise(emit, lanes, count)


@intrinsic
def first_equal(_: Any, lanes: Any, number: Any) -> Any:
    """The first lane that holds `number`, or the width."""

    def emit(builder: Any, vector: Any, wanted: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("==", vector, wanted), ir.IntType(lanes.width))
        return builder.zext(builder.cttz(bits, cgutils.false_bit), cgutils.intp_t)

    return lanewise(emit, lanes, number, result=types.intp)


@intrinsic
def fade(_: Any, lanes: Any) -> Any:
    """2^-x for an x of at least 0. From 40 on it is 0, which keeps slow subnormals away."""
    bits = lanes.dtype.bitwidth
    fraction, bias, degree = (23, 127, 4) if bits == 32 else (52, 1023, 11)

    def emit(builder: Any, x: Any) -> Any:
        every, integers = x.type, ir.VectorType(ir.IntType(bits), lanes.width)
        power = builder.fneg(_smaller(builder, x, every(40.0)))
        # Adding 2^fraction rounds to a whole number, and leaves it in the lowest bits.
        rounder = every(2.0**fraction + bias)
        rounded = builder.fadd(power, rounder)
        rest = builder.fsub(power, builder.fsub(rounded, rounder))
        series, *terms = (every(math.log(2) ** n / math.factorial(n)) for n in range(degree, -1, -1))
        for term in terms:
            series = _fma(builder, series, rest, term)
        whole = builder.shl(builder.bitcast(rounded, integers), integers(fraction))
        value = builder.fmul(series, builder.bitcast(whole, every))
        return builder.select(builder.fcmp_ordered("<", x, every(40.0)), value, every(0.0))

    return lanewise(emit, lanes)


fma = intrinsic(lambda _, a, b, c: lanewise(_fma, a, b, c))  # a * b + c
larger = intrinsic(lambda _, a, b: lanewise(_larger, a, b))
smaller = intrinsic(lambda _, a, b: lanewise(_smaller, a, b))
sqrt = intrinsic(lambda _, lanes: lanewise(_llvm("sqrt"), lanes))
absolute = intrinsic(lambda _, lanes: lanewise(_llvm("fabs"), lanes))
total, largest, least = map(_folding, (ir.IRBuilder.fadd, _larger, _smaller))
