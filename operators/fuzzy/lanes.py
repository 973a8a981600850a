"""Sixteen numbers at once inside a kernel: one lane for each rule.

Loops over a few rules are too short for LLVM's vectoriser. `Lanes` is LLVM's own vector type, which it maps
to whatever the CPU has. `+ - * /` work on lanes, and a scalar on the right counts for every lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba_intrinsic
_INDEX = ir.IntType(32)


class Lanes(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Lanes({dtype})")


class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, WIDTH))  # type: ignore[no-untyped-call]


register_model(Lanes)(_LanesModel)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, arguments[1]), index_type, strict=True)
    ]
    index += [cgutils.intp_t(0)] * (array_type.ndim - len(index))
    first = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(first, context.get_value_type(Lanes(array_type.dtype)).as_pointer())


def _widen(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    if kind == lanes:
        return value
    empty = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, lanes.dtype), _INDEX(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INDEX, WIDTH), None))


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    vector = vectors[0].type
    bits = 32 if vector.element == ir.FloatType() else 64
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * len(vectors)), f"llvm.{name}.v{WIDTH}f{bits}"
    )
    return builder.call(function, vectors)


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> Any:
    """The signature and code of an operation whose first argument is lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(_widen(context, builder, value, kind, kinds[0]) for value, kind in pairs))

    return kinds[0](*kinds), generate


def _fold(emit: Callable[..., Any], lanes: Lanes) -> Any:
    """Combine the lanes pairwise, in an order that is the same on every CPU."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector, width = arguments[0], WIDTH
        while width := width // 2:
            masks = (ir.VectorType(_INDEX, width)(list(range(start, start + width))) for start in (0, width))
            vector = emit(builder, *(builder.shuffle_vector(vector, vector, mask) for mask in masks))
        return builder.extract_element(vector, _INDEX(0))

    return lanes.dtype(lanes), generate


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _fade(builder: Any, distance: Any) -> Any:
    def every(number: float) -> Any:
        return distance.type([number] * WIDTH)

    bits, fraction, bias, degree = (
        (32, 23, 127, 4) if distance.type.element == ir.FloatType() else (64, 52, 1023, 11)
    )
    integers = ir.VectorType(ir.IntType(bits), WIDTH)
    power = builder.fneg(_smaller(builder, distance, every(40.0)))
    # Adding 2^fraction rounds to a whole number, and leaves it in the lowest bits.
    rounder = every(2.0**fraction + bias)
    rounded = builder.fadd(power, rounder)
    rest = builder.fsub(power, builder.fsub(rounded, rounder))
    series = every(math.log(2) ** degree / math.factorial(degree))
    for order in reversed(range(degree)):
        series = _call(builder, "fmuladd", series, rest, every(math.log(2) ** order / math.factorial(order)))
    whole = builder.shl(builder.bitcast(rounded, integers), integers([fraction] * WIDTH))
    value = builder.fmul(series, builder.bitcast(whole, distance.type))
    return builder.select(builder.fcmp_ordered("<", distance, every(40.0)), value, every(0.0))


@intrinsic
def load(_typing: Any, array: Any, index: Any) -> Any:
    """The WIDTH numbers from `array[index]` on. The tuple `index` may leave out a last 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return Lanes(array.dtype)(array, index), generate


@intrinsic
def store(_typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return types.void(array, index, Lanes(array.dtype)), generate


@intrinsic
def spread(_typing: Any, number: Any) -> Any:
    """`number` in every lane."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _widen(context, builder, arguments[0], number, Lanes(number))

    return Lanes(number)(number), generate


@intrinsic
def multiply_add(_typing: Any, left: Any, right: Any, addend: Any) -> Any:
    return _lanewise(lambda builder, *vectors: _call(builder, "fmuladd", *vectors), left, right, addend)


@intrinsic
def larger(_typing: Any, left: Any, right: Any) -> Any:
    return _lanewise(_larger, left, right)


@intrinsic
def smaller(_typing: Any, left: Any, right: Any) -> Any:
    return _lanewise(_smaller, left, right)


@intrinsic
def root(_typing: Any, lanes: Any) -> Any:
    return _lanewise(lambda builder, vector: _call(builder, "sqrt", vector), lanes)


@intrinsic
def fade(_typing: Any, distance: Any) -> Any:
    """2^-distance for a distance of at least 0. From 40 on it is 0, which keeps slow subnormals away."""
    return _lanewise(_fade, distance)


@intrinsic
def total(_typing: Any, lanes: Any) -> Any:
    return _fold(ir.IRBuilder.fadd, lanes)


@intrinsic
def least(_typing: Any, lanes: Any) -> Any:
    return _fold(_smaller, lanes)


@intrinsic
def first_equal(_typing: Any, lanes: Any, number: Any) -> Any:
    """The first lane that holds `number`, or WIDTH."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        is_equal = builder.fcmp_ordered(
            "==", arguments[0], _widen(context, builder, arguments[1], number, lanes)
        )
        lane = builder.cttz(builder.bitcast(is_equal, ir.IntType(WIDTH)), cgutils.false_bit)
        return builder.zext(lane, cgutils.intp_t)

    return types.intp(lanes, number), generate


def _define_operator(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _lanewise(emit, *signature.args)[1](context, builder, signature, arguments)

    type_callable(symbol)(lambda _context: lambda left, right: left if isinstance(left, Lanes) else None)
    lower_builtin(symbol, Lanes, types.Any)(lower)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
