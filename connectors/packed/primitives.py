"""What the kernels share. No index is checked: they rely on each buffer's padding."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic as numba_intrinsic

from streamcell.stream.jit import inner, quick

Function = TypeVar("Function", bound=Callable[..., Any])
intrinsic: Callable[[Callable[..., Any]], Any] = numba_intrinsic

REFUSED = -1
"""In place of where a value ends: it is malformed or unusual, and left to the general decoder."""

_LONG = ir.IntType(64)

NUMBER = types.int64
DATA = types.Array(types.uint8, 1, "C", readonly=True)
ROOM = types.Array(types.uint8, 1, "C")
PLACES = types.Array(types.int64, 1, "A")
TABLE = types.Array(types.int64, 2, "C")
FLOATS = types.Array(types.float64, 2, "C")


def compiled_for(*arguments: Any) -> Callable[[Function], Function]:
    """Compile at import, and convert arguments to these types, so that no call ever waits for the compiler."""

    def decorate(function: Function) -> Function:
        kernel: Any = quick(function)
        kernel.compile(arguments)
        kernel.disable_compile()
        return kernel  # type: ignore[no-any-return]

    return decorate


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _word(context: Any, builder: Any, *place: Any) -> Any:
    return builder.load(builder.bitcast(_address(context, builder, *place), _LONG.as_pointer()), align=1)


@intrinsic
def byte(_: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.zext(builder.load(_address(context, builder, data, *values)), _LONG)

    return NUMBER(data, NUMBER), generate


@intrinsic
def word(_: Any, data: Any, at: Any) -> Any:
    """Eight bytes, the first of them lowest. Every CPU that numba serves is little-endian."""
    return NUMBER(data, NUMBER), lambda context, builder, _, values: _word(context, builder, data, *values)


@intrinsic
def big_endian(_: Any, data: Any, at: Any, width: Any) -> Any:
    """The number that one to eight bytes spell."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        swapped = builder.bswap(_word(context, builder, data, *values[:2]))
        return builder.lshr(swapped, builder.sub(_LONG(64), builder.mul(values[2], _LONG(8))))

    return NUMBER(data, NUMBER, NUMBER), generate


@intrinsic
def copy(_: Any, out: Any, at: Any, data: Any, start: Any, count: Any) -> Any:
    """Returns the place in `out` after them."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        target = _address(context, builder, out, *values[:2])
        cgutils.raw_memcpy(builder, target, _address(context, builder, data, *values[2:4]), values[4], 1)
        return builder.add(values[1], values[4])

    return NUMBER(out, NUMBER, data, NUMBER, NUMBER), generate


@inner
def character_end(data: Any, at: int) -> int:
    """Of a UTF-8 character beyond ASCII, by table 3-7 of the Unicode standard."""
    first = byte(data, at)
    lowest = 0xA0 if first == 0xE0 else 0x90 if first == 0xF0 else 0x80
    highest = 0x9F if first == 0xED else 0x8F if first == 0xF4 else 0xBF
    if not (0xC2 <= first <= 0xF4 and lowest <= byte(data, at + 1) <= highest):
        return REFUSED
    if first < 0xE0:
        return at + 2
    if byte(data, at + 2) >> 6 != 2:
        return REFUSED
    if first < 0xF0:
        return at + 3
    return at + 4 if byte(data, at + 3) >> 6 == 2 else REFUSED
