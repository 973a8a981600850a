"""Blocks of neighbouring cells held in vector registers, for kernels.

The compiler's own vectoriser cannot keep sums in registers across a loop whose length comes from a
model file. A `Block` is three vectors of the target's width, so that four running sums, one operand and
one weight fill the sixteen registers of AVX2. Indices are not checked.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import models, overload, register_model

from operators.jit import kernel

intrinsic: Callable[[Any], Any] = numba.extending.intrinsic  # callers do not pass its first argument
_CONFIG: Any = numba.config
_FEATURES = codegen.get_host_cpu_features() if _CONFIG.CPU_FEATURES is None else _CONFIG.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
_VECTORS = 3
BLOCK = _VECTORS * LANES

# For the helpers of kernels. Without reference counts, passing an array costs nothing; they cannot allocate.
part = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_BYTES = ir.VectorType(ir.IntType(8), LANES)
_REGISTERS = ir.ArrayType(_VECTOR, _VECTORS)

Block = Any
"""BLOCK floats. It has + - * and /, and a number stands for a block of copies."""


class _BlockType(types.Type):
    def __init__(self) -> None:
        super().__init__("Block")


@register_model(_BlockType)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block_type: Any) -> None:
        super().__init__(manager, block_type, _REGISTERS)  # type: ignore[no-untyped-call]


_BLOCK = _BlockType()


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), LANES)(lanes))


def _vectors(context: Any, builder: Any, value: Any, value_type: Any) -> list[Any]:
    if value_type == _BLOCK:
        return [builder.extract_value(value, index) for index in range(_VECTORS)]
    number = context.cast(builder, value, value_type, types.float32)
    first_lane = builder.insert_element(_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return [_shuffle(builder, first_lane, first_lane, [0] * LANES)] * _VECTORS


def _operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[list[Any]]:
    return [_vectors(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True)]


def _addresses(context: Any, builder: Any, signature: Any, arguments: Any, vector: Any) -> list[Any]:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    start = builder.bitcast(builder.gep(data, [index]), vector.as_pointer())
    return [builder.gep(start, [ir.IntType(32)(step)]) for step in range(_VECTORS)]


def _llvm(name: str) -> Callable[..., Any]:
    def call(builder: Any, *vectors: Any) -> Any:
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, vectors)

    return call


def _lanewise(operation: Callable[..., Any], *operand_types: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        columns = zip(*_operands(context, builder, signature, arguments), strict=True)
        return cgutils.pack_array(builder, [operation(builder, *column) for column in columns])

    return _BLOCK(*operand_types), generate


def _binary(operation: Callable[..., Any]) -> Any:
    return intrinsic(lambda _context, a, b: _lanewise(operation, a, b))


def _overload(symbol: Callable[..., Any], operation: Callable[..., Any]) -> None:
    apply = _binary(operation)
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if _BLOCK in (a, b) else None)


def _choose(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


for _symbol, _instruction in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    _overload(_symbol, _instruction)

maximum = _binary(_choose(">"))
minimum = _binary(_choose("<"))
filled: Any = intrinsic(lambda _context, number: _lanewise(lambda _builder, vector: vector, number))
absolute: Any = intrinsic(lambda _context, block: _lanewise(_llvm("fabs"), block))
square_root: Any = intrinsic(lambda _context, block: _lanewise(_llvm("sqrt"), block))
multiply_add: Any = intrinsic(lambda _context, a, b, c: _lanewise(_llvm("fmuladd"), a, b, c))


@intrinsic
def saturate(_context: Any, block: Any) -> Any:
    """A cell's output function: clip to [-1, 1]."""

    def clip(builder: Any, vector: Any) -> Any:
        return _choose("<")(builder, _choose(">")(builder, vector, _VECTOR(-1.0)), _VECTOR(1.0))

    return _lanewise(clip, block)


@intrinsic
def if_greater(_context: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def choose(builder: Any, a: Any, b: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), *choices)

    return _lanewise(choose, a, b, then, otherwise)


@intrinsic
def any_greater(_context: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(*_operands(context, builder, signature, arguments), strict=True)
        lanes = functools.reduce(builder.or_, [builder.fcmp_ordered(">", *pair) for pair in pairs])
        bits = ir.IntType(LANES)
        return builder.icmp_unsigned("!=", builder.bitcast(lanes, bits), bits(0))

    return types.boolean(a, b), generate


@intrinsic
def load(_context: Any, array: Any, index: Any) -> Any:
    """From `index` on, in a contiguous array of float32 or uint8."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_bytes = array.dtype == types.uint8
        addresses = _addresses(context, builder, signature, arguments, _BYTES if is_bytes else _VECTOR)
        vectors = [builder.load(address, align=1) for address in addresses]
        return cgutils.pack_array(builder, [builder.uitofp(v, _VECTOR) if is_bytes else v for v in vectors])

    return _BLOCK(array, index), generate


@intrinsic
def store(_context: Any, array: Any, index: Any, block: Any) -> Any:
    """As `load`. Values bound for uint8 must lie in [0, 256), and are rounded down."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        is_bytes = array.dtype == types.uint8
        addresses = _addresses(context, builder, signature, arguments, _BYTES if is_bytes else _VECTOR)
        for address, vector in zip(addresses, _vectors(context, builder, arguments[2], block), strict=True):
            if is_bytes:
                vector = builder.trunc(builder.fptosi(vector, ir.VectorType(ir.IntType(32), LANES)), _BYTES)
            builder.store(vector, address, align=1)

    return types.void(array, index, block), generate


def _rearrangement(pairs: Callable[[list[Any], list[Any]], list[tuple[Any, ...]]]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shuffles = pairs(*_operands(context, builder, signature, arguments))
        vectors = [_shuffle(builder, *shuffle) for shuffle in shuffles]
        blocks = [cgutils.pack_array(builder, half) for half in (vectors[:_VECTORS], vectors[_VECTORS:])]
        return context.make_tuple(builder, signature.return_type, blocks)

    return intrinsic(lambda _context, a, b: (types.UniTuple(_BLOCK, 2)(a, b), generate))


interleave = _rearrangement(
    lambda evens, odds: [
        (even, odd, [half + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
        for even, odd in zip(evens, odds, strict=True)
        for half in (0, LANES // 2)
    ]
)
"""Two blocks that alternate between the values of `a` and those of `b`."""

deinterleave = _rearrangement(
    lambda left, right: [
        (*(left + right)[pair : pair + 2], list(range(parity, 2 * LANES, 2)))
        for parity in (0, 1)
        for pair in range(0, 2 * _VECTORS, 2)
    ]
)
"""The even and the odd places of `a` followed by `b`."""
