"""Eight float64 numbers as one value inside kernels, which LLVM maps onto the CPU's vector registers.

A region's loops are short and triangular, and the automatic vectoriser spends most of them in remainders.
Written with lanes they have none, and their sums have one fixed order, so results repeat bit for bit.
Lanes take + - * / with each other and with floats. `load` and `store` index a C-ordered array as if flat.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 8

_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INDEX = ir.IntType(32)


class _Lanes(types.Type):
    pass


_LANES = _Lanes("lanes")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)  # type: ignore[no-untyped-call]


def padded(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def _constant(value: float) -> Any:
    return ir.Constant(_VECTOR, [value] * WIDTH)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, len(order)), order))


def _widen(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if kind == _LANES:
        return value
    number = context.cast(builder, value, kind, types.float64)
    return _shuffle(builder, builder.insert_element(_constant(0.0), number, _INDEX(0)), [0] * WIDTH)


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
    return builder.call(function, vectors)


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(
            builder, *(_widen(context, builder, *pair) for pair in zip(signature.args, values, strict=True))
        )

    return lower


def _define_operator(functions: list[Any], instruction: str) -> None:
    lower = _lowering(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for function in functions:
        type_callable(function)(lambda _: lambda a, b: _LANES if _LANES in (a, b) else None)
        for operands in ((_Lanes, _Lanes), (_Lanes, types.Float), (types.Float, _Lanes)):
            lower_builtin(function, *operands)(lower)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub, operator.isub], "fsub")
_define_operator([operator.mul, operator.imul], "fmul")
_define_operator([operator.truediv], "fdiv")


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), _VECTOR.as_pointer())


def _load(_: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=8, typ=_VECTOR)

    return _LANES(array, types.intp), lower


def _load_one(_: Any, array: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        return builder.load(builder.gep(data, [values[1]]))

    return types.float64(array, types.intp), lower


def _store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=8)

    return types.none(array, types.intp, _LANES), lower


def _spread(_: Any, number: Any) -> Any:
    return _LANES(types.float64), _lowering(lambda _, vector: vector)


def _first(_: Any, count: Any) -> Any:
    def emit(builder: Any, limit: Any) -> Any:
        below = builder.fcmp_ordered("<", ir.Constant(_VECTOR, [float(lane) for lane in range(WIDTH)]), limit)
        return builder.select(below, _constant(1.0), _constant(0.0))

    return _LANES(types.intp), _lowering(emit)


def _fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _LANES(a, b, c), _lowering(lambda builder, *vectors: _call(builder, "fmuladd", *vectors))


def _sqrt(_: Any, lanes: Any) -> Any:
    return _LANES(lanes), _lowering(lambda builder, vector: _call(builder, "sqrt", vector))


def _absolute(_: Any, lanes: Any) -> Any:
    return _LANES(lanes), _lowering(lambda builder, vector: _call(builder, "fabs", vector))


def _clip(_: Any, lanes: Any, bound: Any) -> Any:
    def emit(builder: Any, x: Any, high: Any) -> Any:
        low = builder.fneg(high)
        x = builder.select(builder.fcmp_ordered("<", x, high), x, high)
        return builder.select(builder.fcmp_ordered(">", x, low), x, low)

    return _LANES(lanes, bound), _lowering(emit)


def _pick_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _larger(_: Any, a: Any, b: Any) -> Any:
    return _LANES(a, b), _lowering(_pick_larger)


def _folding(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for half in (4, 2, 1):
            halves = (_shuffle(builder, vector, list(range(start, start + half))) for start in (0, half))
            vector = combine(builder, *halves)
        return builder.extract_element(vector, _INDEX(0))

    return intrinsic(lambda _, lanes: (types.float64(lanes), _lowering(emit)))


load: Any = intrinsic(_load)
load_one: Any = intrinsic(_load_one)  # array[index], without the test for a negative index
store: Any = intrinsic(_store)
larger: Any = intrinsic(_larger)
spread: Any = intrinsic(_spread)  # one number in every lane
first: Any = intrinsic(_first)  # 1 in the first `count` lanes and 0 in the rest
fma: Any = intrinsic(_fma)  # a * b + c
sqrt: Any = intrinsic(_sqrt)
absolute: Any = intrinsic(_absolute)
clip: Any = intrinsic(_clip)  # to [-bound, bound]
total: Any = _folding(lambda builder, a, b: builder.fadd(a, b))
largest: Any = _folding(_pick_larger)
