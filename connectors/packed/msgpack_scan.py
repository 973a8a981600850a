"""Checks every byte of msgpack messages, and finds where the wanted fields' values lie.

What is legal but unusual is refused too: binary data, extension types, keys that are no text, and deep nesting.
"""

from typing import Any

import numpy as np

from streamcell.connectors.packed.names import ENTRIES, UNWANTED, place_of
from streamcell.connectors.packed.primitives import (
    DATA,
    FLOATS,
    NUMBER,
    PLACES,
    REFUSED,
    TABLE,
    big_endian,
    byte,
    character_end,
    compiled_for,
)
from streamcell.stream.jit import inlined, inner
from streamcell.stream.packed import NULL

FIXMAP, MAP16, ARRAY32 = 0x80, 0xDE, 0xDD
DEEPEST = 60
_OTHER, _NIL, _BOOLEAN, _UNSIGNED, _SIGNED, _FLOAT, _TEXT, _ARRAY, _MAP = range(9)


def _heads() -> Any:
    """For each first byte: the kind, how many bytes follow with its size or value, and else the size itself."""
    heads = np.zeros(256, [("kind", np.int8), ("width", np.int8), ("size", np.int8)])
    for first, count, kind in (
        (0, 128, _UNSIGNED),
        (FIXMAP, 16, _MAP),
        (0x90, 16, _ARRAY),
        (0xA0, 32, _TEXT),
    ):
        heads[first : first + count] = [(kind, 0, size) for size in range(count)]
    heads[0xE0:] = [(_SIGNED, 0, size) for size in range(-32, 0)]
    heads[[0xC0, 0xC2, 0xC3]] = [(_NIL, 0, 0), (_BOOLEAN, 0, 0), (_BOOLEAN, 0, 1)]
    for first, kind, widths in (
        (0xCA, _FLOAT, (4, 8)),
        (0xCC, _UNSIGNED, (1, 2, 4, 8)),
        (0xD0, _SIGNED, (1, 2, 4, 8)),
        (0xD9, _TEXT, (1, 2, 4)),
        (0xDC, _ARRAY, (2, 4)),
        (MAP16, _MAP, (2, 4)),
    ):
        heads[first : first + len(widths)] = [(kind, width, 0) for width in widths]
    return heads


_KINDS, _WIDTHS, _SIZES = (_heads()[name].astype(np.int64) for name in ("kind", "width", "size"))


@inlined
def _head(data: Any, at: int, end: int) -> tuple[int, int, int]:
    """A value's kind, its size or its bits, and where its head ends."""
    if not 0 <= at < end:
        return _OTHER, 0, REFUSED
    first = np.uint64(byte(data, at))
    width = _WIDTHS[first]
    return _KINDS[first], big_endian(data, at + 1, width) if width else _SIZES[first], at + 1 + width


@inlined
def _text_end(data: Any, at: int, size: int, end: int) -> int:
    last = at + size
    if last > end:
        return REFUSED
    while 0 <= at < last:
        at = at + 1 if byte(data, at) < 0x80 else character_end(data, at)
    return at if at == last else REFUSED


@inner
def _value_end(data: Any, at: int, end: int, stack: Any) -> int:
    """It may lie past `end`."""
    depth, left, maps = 0, 1, 0  # `maps` is a stack of bits, each set for a map and clear for an array
    while True:
        kind, size, at = _head(data, at, end)
        if kind == _OTHER or depth == DEEPEST or (maps & 1 and left & 1 == 0 and kind != _TEXT):
            return REFUSED
        left -= 1
        if kind == _TEXT:
            at = _text_end(data, at, size, end)
        elif kind > _TEXT:
            stack[depth] = left
            depth, left, maps = depth + 1, size << (kind == _MAP), 2 * maps + (kind == _MAP)
        while not left:
            if not depth:
                return at
            depth, left, maps = depth - 1, stack[depth - 1], maps >> 1


@compiled_for(DATA, PLACES, PLACES, DATA, ENTRIES, TABLE, TABLE, PLACES, PLACES)
def scan(
    data: Any,
    starts: Any,
    ends: Any,
    spellings: Any,
    entries: Any,
    firsts: Any,
    lasts: Any,
    counts: Any,
    stack: Any,
) -> bool:
    """Fill in where each message's values start and end, and how many fields it has. False if one is refused."""
    for row in range(len(starts)):
        end = ends[row]
        kind, count, at = _head(data, starts[row], end)
        if kind != _MAP or byte(data, starts[row]) > MAP16:
            return False
        counts[row] = count
        for _ in range(count):
            kind, size, name = _head(data, at, end)
            first = _text_end(data, name, size, end) if kind == _TEXT else REFUSED
            kind, _, at = _head(data, first, end)
            if kind == _OTHER:
                return False
            if kind >= _TEXT:
                at = _value_end(data, first, end, stack)
            column = entries[np.uint64(place_of(spellings, entries, data, name, size))]["column"]
            if column != UNWANTED:
                firsts[row, np.uint64(column)], lasts[row, np.uint64(column)] = first, at
        if at != end:
            return False
    return True


@compiled_for(DATA, PLACES, PLACES)
def split(array: Any, starts: Any, ends: Any) -> bool:
    """Find the items of an array of scalars. False if one is unusual."""
    at = _head(array, 0, len(array))[2]
    for row in range(len(starts)):
        starts[row] = at
        kind, size, at = _head(array, at, len(array))
        if kind == _OTHER or kind > _TEXT:
            return False
        at = ends[row] = at + size * (kind == _TEXT)
    return True


@compiled_for(DATA, PLACES, PLACES, FLOATS, NUMBER)
def read_numbers(data: Any, starts: Any, ends: Any, out: Any, column: int) -> bool:
    """Scanned values as floats, with NaN for nil. False if one is anything else."""
    for row in range(len(starts)):
        start = starts[row]
        kind, bits, at = _head(data, start, ends[row])
        unused = 64 - 8 * (at - start - 1)
        if start == NULL or kind == _NIL:
            number: Any = np.nan
        elif kind == _FLOAT:
            number = np.uint32(bits).view(np.float32) if unused else np.int64(bits).view(np.float64)
        elif kind == _SIGNED:
            number = np.float64(bits << unused >> unused if unused < 64 else bits)
        elif kind <= _UNSIGNED:
            number = np.float64(np.uint64(bits))
        else:
            return False
        out[row, column] = number
    return True
