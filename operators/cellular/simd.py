"""Blocks of neighbouring cells as lanes, and what the edge kernels do with them beyond `operators.simd`.

The compiler's own vectoriser cannot keep sums in registers across a loop whose length comes from a model file.
A block is two vectors of the target's width, so that four running sums keep both of a core's multipliers busy
and still fit the sixteen registers of AVX2. Indices are not checked.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, types

from streamcell.operators.simd import (
    Lanes,
    address,
    intrinsic,
    lanewise,
    larger,
    of_width,
    shuffle,
    smaller,
    sqrt,
)
from streamcell.stream.jit import inlined

_CONFIG: Any = numba.config
_FEATURES = codegen.get_host_cpu_features() if _CONFIG.CPU_FEATURES is None else _CONFIG.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
BLOCK = 2 * LANES

Block = Any
_BLOCK = Lanes(types.float32, BLOCK)
_FLOATS = ir.VectorType(ir.FloatType(), BLOCK)

load, _ = of_width(BLOCK)
filled = intrinsic(lambda _, number: lanewise(lambda _, vector: vector, number, lanes=_BLOCK))


def _integers(bits: int) -> Any:
    return ir.VectorType(ir.IntType(bits), BLOCK)


@inlined
def saturate(block: Block) -> Block:
    """A cell's output function."""
    return smaller(larger(block, -1.0), 1.0)


@intrinsic
def _estimated_root(_: Any, block: Any) -> Any:

    def emit(builder: Any, vector: Any) -> Any:
        half, mask, halves = ir.VectorType(ir.FloatType(), LANES), ir.IntType(LANES), []
        kind = ir.FunctionType(half, [half, half, mask])
        estimate = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.avx512.rsqrt14.ps.512")
        for start in (0, LANES):
            own = shuffle(builder, vector, vector, [*range(start, start + LANES)])
            halves.append(builder.call(estimate, [own, own, mask(-1)]))
        return builder.fmul(vector, shuffle(builder, halves[0], halves[1], [*range(BLOCK)]))

    return lanewise(emit, block)


root = _estimated_root if "+avx512f" in _FEATURES else sqrt
"""Of positive numbers. AVX-512 has a quick estimate, which is good to 14 bits."""


@intrinsic
def if_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", a, b), *choices)

    return lanewise(emit, a, b, then, otherwise)


@intrinsic
def any_greater(_: Any, a: Any, b: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = ir.IntType(BLOCK)
        return builder.icmp_unsigned("!=", builder.bitcast(builder.fcmp_ordered(">", a, b), bits), bits(0))

    return lanewise(emit, a, b, result=types.boolean)


@intrinsic
def load_bytes(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.uitofp(
            builder.load(address(context, builder, signature, values, BLOCK), align=1), _FLOATS
        )

    return _BLOCK(array, index), generate


def _loading(kind: Any) -> Any:
    """Loads one number that starts at a byte of a row."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = address(context, builder, signature, values, 1)
        return builder.load(builder.bitcast(start, context.get_data_type(kind).as_pointer()), align=1)

    return intrinsic(lambda _, array, index: (kind(array, index), generate))


load_word, load_float = _loading(types.uint16), _loading(types.float32)


def _rows(context: Any, builder: Any, signature: Any, values: Any, width: int) -> list[Any]:
    """`width` bytes of each row, where the arguments are a row, an index and another row."""
    starts = (address(context, builder, signature, (row, values[1]), width) for row in values[::2])
    return [builder.load(start, align=1) for start in starts]


def _square_sums(builder: Any, rows: Iterable[Any]) -> Any:
    pairs, halves = _integers(16), []
    for both in (builder.bitcast(row, pairs) for row in rows):
        halves += [builder.and_(both, pairs(255)), builder.lshr(both, pairs(8))]
    return builder.uitofp(functools.reduce(builder.add, halves), _FLOATS)


@intrinsic
def load_byte_squares(_: Any, upper: Any, index: Any, lower: Any) -> Any:
    """The sums of 2x2 bytes, from `index` on in two rows."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _square_sums(builder, _rows(context, builder, signature, values, 2 * BLOCK))

    return _BLOCK(upper, index, lower), generate


@intrinsic
def load_colour_squares(_: Any, upper: Any, index: Any, lower: Any) -> Any:
    """The same for each channel, in rows of three bytes a pixel."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _rows(context, builder, signature, values, 6 * BLOCK)
        channels = []
        for channel in range(3):
            pixels = (shuffle(builder, row, row, [*range(channel, 6 * BLOCK, 3)]) for row in rows)
            channels.append(_square_sums(builder, pixels))
        return cgutils.pack_array(builder, channels)

    return types.UniTuple(_BLOCK, 3)(upper, index, lower), generate


@intrinsic
def store_whole(_: Any, array: Any, index: Any, block: Any) -> Any:
    """Into whole numbers of up to 32 bits. The values must fit, and are rounded towards zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        whole = builder.trunc(builder.fptosi(values[2], _integers(32)), _integers(array.dtype.bitwidth))
        builder.store(whole, address(context, builder, signature, values, BLOCK), align=1)

    return types.void(array, index, block), generate


@intrinsic
def odd_lanes(_: Any, array: Any, index: Any) -> Any:
    """A bit for each odd one in a block of whole numbers, the first lowest."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        numbers = builder.load(address(context, builder, signature, values, BLOCK), align=1)
        bits = builder.bitcast(builder.trunc(numbers, _integers(1)), ir.IntType(BLOCK))
        return builder.zext(bits, cgutils.intp_t)

    return types.intp(array, index), generate


@intrinsic
def lowest_bit(_: Any, number: Any) -> Any:
    return number(number), lambda _, builder, __, values: builder.cttz(values[0], cgutils.true_bit)


@intrinsic
def count_bits(_: Any, number: Any) -> Any:
    return number(number), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring one cache line in. An index past the end is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start, number = address(context, builder, signature, values, 1), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [start.type, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [start, number(0), number(2), number(1)])  # to read, into L2, as data

    return types.void(array, index), generate


def _rearrangement(order: list[int]) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return cgutils.pack_array(
            builder, [shuffle(builder, a, b, order[at : at + BLOCK]) for at in (0, BLOCK)]
        )

    return intrinsic(lambda _, a, b: lanewise(emit, a, b, result=types.UniTuple(_BLOCK, 2)))


interleave = _rearrangement([place // 2 + place % 2 * BLOCK for place in range(2 * BLOCK)])
"""Two blocks that alternate between the values of `a` and those of `b`."""

deinterleave = _rearrangement([*range(0, 2 * BLOCK, 2), *range(1, 2 * BLOCK, 2)])
"""The even and the odd places of `a` followed by `b`."""
