"""Checks every byte of JSON messages (RFC 8259), and finds where the wanted fields' values lie.

What is legal but unusual is refused too: line breaks within a message, deep nesting, numbers that might overflow.
A scan may run past a message's end, at most up to the buffer's padding, and that message is then refused.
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
    ROOM,
    TABLE,
    byte,
    character_end,
    compiled_for,
    word,
)
from streamcell.stream.jit import inlined, inner
from streamcell.stream.packed import NULL

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _SPACE, _TAB, _CR, _LF = b'"\\,:-+.0 \t\r\n'
_OPEN_OBJECT, _CLOSE_OBJECT, _CLOSE_ARRAY, _E, _U, _A, _N = b"{}]euan"
_LOWER_CASE = 0x20
_TRUE, _FALSE, _NULL = (int.from_bytes(text, "little") for text in (b"true", b"false", b"null"))
_ESCAPES = np.zeros(256, np.int64)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_DEEPEST = 60
_LONGEST_NUMBER, _LONGEST_EXPONENT = 100, 2
# Whole numbers and powers of ten up to these are exact floats, so one operation rounds rightly (Clinger, 1990).
_EXACT, _POWERS = 2**53, np.array([float(10**power) for power in range(23)])


@inlined
def _after_spaces(data: Any, at: int) -> int:
    while byte(data, at) == _SPACE or byte(data, at) == _TAB:
        at += 1
    return at


@inlined
def _after_digits(data: Any, at: int) -> int:
    while 0 <= byte(data, at) - _ZERO <= 9:
        at += 1
    return at


@inner
def _code_unit(data: Any, at: int) -> int:
    """What `\\uXXXX` there stands for."""
    unit = 0 if byte(data, at) == _BACKSLASH and byte(data, at + 1) == _U else REFUSED
    for place in range(at + 2, at + 6):
        digit, letter = byte(data, place) - _ZERO, (byte(data, place) | _LOWER_CASE) - _A
        if unit == REFUSED or not (0 <= digit <= 9 or 0 <= letter <= 5):
            return REFUSED
        unit = 16 * unit + (digit if digit <= 9 else 10 + letter)
    return unit


@inner
def _escape_end(data: Any, at: int) -> int:
    if _ESCAPES[byte(data, at + 1)]:
        return at + 2
    unit = _code_unit(data, at)
    if 0xD800 <= unit < 0xDC00:
        return at + 12 if 0xDC00 <= _code_unit(data, at + 6) < 0xE000 else REFUSED
    return REFUSED if unit == REFUSED or 0xDC00 <= unit < 0xE000 else at + 6


@inlined
def _string_end(data: Any, at: int) -> tuple[int, bool]:
    """And whether it has an escape."""
    has_escape = False
    at = at + 1 if byte(data, at) == _QUOTE else REFUSED
    while at != REFUSED:
        letter = byte(data, at)
        if letter == _QUOTE:
            return at + 1, has_escape
        if letter == _BACKSLASH:
            at, has_escape = _escape_end(data, at), True
        elif _SPACE <= letter < 0x80:
            at += 1
        else:
            at = character_end(data, at)
    return REFUSED, False


@inlined
def _scalar_end(data: Any, start: int) -> int:
    first = start + (byte(data, start) == _MINUS)
    at = first + 1 if byte(data, first) == _ZERO else _after_digits(data, first)
    if at == first:
        letters = word(data, start)
        if letters & 0xFFFFFFFF == _TRUE or letters & 0xFFFFFFFF == _NULL:
            return start + 4
        return start + 5 if letters & 0xFFFFFFFFFF == _FALSE else _string_end(data, start)[0]
    if byte(data, at) == _POINT:
        first, at = at + 1, _after_digits(data, at + 1)
    if at > first and byte(data, at) | _LOWER_CASE == _E:
        first = at + 1 + (byte(data, at + 1) == _MINUS or byte(data, at + 1) == _PLUS)
        at = _after_digits(data, first)
        if at - first > _LONGEST_EXPONENT:
            return REFUSED
    return at if first < at <= start + _LONGEST_NUMBER else REFUSED


@inlined
def _value_start(data: Any, name_end: int) -> int:
    if name_end == REFUSED:
        return REFUSED
    at = _after_spaces(data, name_end)
    return _after_spaces(data, at + 1) if byte(data, at) == _COLON else REFUSED


@inner
def _value_end(data: Any, at: int) -> int:
    objects = 1  # a stack of bits under a leading one, each set for an object and clear for an array
    while at != REFUSED and objects >> _DEEPEST == 0:
        letter = byte(data, at)
        if letter | _LOWER_CASE == _OPEN_OBJECT:  # a bracket differs from a brace by that bit
            objects = 2 * objects + (letter == _OPEN_OBJECT)
            at = _after_spaces(data, at + 1)
            is_over = byte(data, at) == _CLOSE_OBJECT or byte(data, at) == _CLOSE_ARRAY
        else:
            at, is_over = _scalar_end(data, at), True
        while is_over:
            if objects == 1 or at == REFUSED:
                return at
            at = _after_spaces(data, at)
            if byte(data, at) == _COMMA:
                at, is_over = _after_spaces(data, at + 1), False
            else:
                at = at + 1 if byte(data, at) == (_CLOSE_OBJECT if objects & 1 else _CLOSE_ARRAY) else REFUSED
                objects >>= 1
        if objects & 1:
            at = _value_start(data, _string_end(data, at)[0])
    return REFUSED


@inner
def _unescape(data: Any, at: int, end: int, out: Any) -> int:
    """Write a checked string's text as UTF-8, which is never longer. Returns its length."""
    size = 0
    while at < end:
        more, code = 0, byte(data, at)
        if code != _BACKSLASH:
            at += 1
        elif byte(data, at + 1) != _U:
            code, at = _ESCAPES[byte(data, at + 1)], at + 2
        else:
            code, at = _code_unit(data, at), at + 6
            if 0xD800 <= code < 0xDC00:
                code, at = 0x10000 + ((code - 0xD800) << 10) + _code_unit(data, at) - 0xDC00, at + 6
            more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        out[size] = (0xFF80 >> more if more else 0) | code >> 6 * more
        for place in range(1, more + 1):
            out[size + place] = 0x80 | (code >> 6 * (more - place)) & 0x3F
        size += 1 + more
    return size


@compiled_for(DATA, PLACES, PLACES, DATA, ENTRIES, TABLE, TABLE, PLACES, ROOM)
def scan(
    data: Any,
    starts: Any,
    ends: Any,
    spellings: Any,
    entries: Any,
    firsts: Any,
    lasts: Any,
    tails: Any,
    spare: Any,
) -> bool:
    """Fill in where each message's values start and end, and where its closing brace is. False if one is refused.

    `spare` has room for the longest message and padding.
    """
    for row in range(len(starts)):
        at, end = starts[row], ends[row]
        if at == NULL:
            return False
        at, separator = _after_spaces(data, at), _OPEN_OBJECT
        while byte(data, at) == separator:
            name, separator = _after_spaces(data, at + 1), _COMMA
            name_end, has_escape = _string_end(data, name)
            first = _value_start(data, name_end)
            if first == REFUSED:
                return False
            at = _value_end(data, first) if byte(data, first) > _COLON else _scalar_end(data, first)
            if at == REFUSED or at > end:
                return False
            if has_escape:
                place = place_of(spellings, entries, spare, 0, _unescape(data, name + 1, name_end - 1, spare))
            else:
                place = place_of(spellings, entries, data, name + 1, name_end - name - 2)
            column = entries[np.uint64(place)]["column"]
            if column != UNWANTED:
                firsts[row, np.uint64(column)], lasts[row, np.uint64(column)] = first, at
            at = _after_spaces(data, at)
        tails[row] = at
        end -= 1
        while end > at and (byte(data, end) == _LF or byte(data, end) == _CR or byte(data, end) == _SPACE):
            end -= 1
        if separator != _COMMA or at != end or byte(data, at) != _CLOSE_OBJECT:
            return False
    return True


@compiled_for(DATA, PLACES, PLACES)
def split(array: Any, starts: Any, ends: Any) -> bool:
    """Find the items of an array that was written without spaces. False if one is unusual."""
    at = 0
    for row in range(len(starts)):
        starts[row] = at + 1
        at = ends[row] = _value_end(array, at + 1)
        if at == REFUSED:
            return False
    return True


@compiled_for(DATA, PLACES, PLACES, FLOATS, NUMBER)
def read_numbers(data: Any, starts: Any, ends: Any, out: Any, column: int) -> bool:
    """Scanned values as floats, with NaN for null. False if one is anything else, or has too many digits."""
    for row in range(len(starts)):
        at, end = starts[row], ends[row]
        if at == NULL or byte(data, at) == _N:
            out[row, column] = np.nan
            continue
        sign = -1 if byte(data, at) == _MINUS else 1
        at += sign < 0
        whole, point, power = 0, end, 0
        while at < end and byte(data, at) | _LOWER_CASE != _E:
            if byte(data, at) == _POINT:
                point = at + 1
            elif 0 <= byte(data, at) - _ZERO <= 9 and whole < _EXACT:
                whole = 10 * whole + byte(data, at) - _ZERO
            else:
                return False
            at += 1
        for place in range(at + 1, end):
            if byte(data, place) >= _ZERO:
                power = 10 * power + byte(data, place) - _ZERO
        power = (-power if at < end and byte(data, at + 1) == _MINUS else power) - max(at - point, 0)
        if whole > _EXACT or abs(power) >= len(_POWERS):
            return False
        size = whole / _POWERS[-power] if power < 0 else whole * _POWERS[power]
        # -0 is a whole number, which has no sign.
        out[row, column] = sign * size if whole or point < end or at < end else 0.0
    return True
