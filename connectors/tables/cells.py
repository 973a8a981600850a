"""The text of a cell as a value: a number, a truth value, text or None."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse
from typing import Any, Literal

import numpy as np
import orjson

from streamcell.stream.values import number_of

Mark = Literal[".", ","]

FORMULA = re.compile(r"'*(?:\s*[-=+@\uff1d\uff0b\uff0d\uff20]|[\t\r])")
"""Text that a spreadsheet would run. It is written, and read, with one more apostrophe before it."""

_TYPED_AS_ASCII = {0x2212: "-", 0xA0: " ", 0x202F: " ", 0x2009: " ", 0x2019: "'"} | {
    ord(plain) + 0xFEE0: plain for plain in "0123456789+-.,"
}
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}([{other} '])[0-9]{{3}}(?:\1[0-9]{{3}})*)(?:[{mark}][0-9]*)?"
        rf"|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
# Most numbers show their mark at a glance: it is not followed by three digits.
_CLEAR = {mark: re.compile(rf"-?[0-9]+[{mark}](?:[0-9]{{1,2}}|[0-9]{{4,}})") for mark in ".,"}
_CODE = re.compile(r"[+-]?0[0-9]+|[+-]?[0-9]{21,}")
_PLAIN_TEXT = re.compile(r"(?![-+0-9.,' eE()]*$|(?i:true|false)$)[!-&(-~][ -~]*(?<! )")
_WITH_UNIT = re.compile(
    r"([$€£¥] ?)?([-+\u2212]?[0-9.,' \xa0\u202f]{0,40}[0-9](?:[eE][+-]?[0-9]+)?)"
    r"(\s?(?:[^\W\d_]|[%‰°℃℉$€£¥])\S{0,11})?"
)
_TRUTHS = {"true": True, "false": False}
# Digits all become 0, and whatever cannot be in a list of numbers becomes x.
_SHAPES = bytes(48 if 48 <= byte < 58 else byte if byte in b"+-.,eE \n" else 120 for byte in range(256))
_TOO_LONG = re.compile(rb"[\n ]0{20}|-0{19}")


def trimmed(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.replace("\0", "").replace("\ufeff", "").strip())


def text_of(cell: str) -> str:
    text = trimmed(cell)
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text


def _as_typed(number: str) -> str:
    """In ASCII, and with the minus first, which ledgers put last or spell as brackets."""
    text = number if number.isascii() else number.translate(_TYPED_AS_ASCII)
    if text.startswith("(") and text.endswith(")"):
        return f"-{text[1:-1]}"
    return f"-{text[:-1]}" if text.endswith("-") else text


def marks_of(cell: str) -> str:
    """The decimal marks with which a cell is a number: none, one or both."""
    text = _as_typed(trimmed(cell))
    return "".join(mark for mark, number in _NUMBERS.items() if number.fullmatch(text))


def split_unit(cell: str) -> tuple[str, str]:
    """The number and the unit of a cell such as "60.5 °C" or "$12". Any other cell comes whole, with no unit."""
    parts = _WITH_UNIT.fullmatch(cell.strip())
    unit = parts and ((parts[1] or "") + (parts[3] or "")).strip()
    return (parts[2], unit) if parts and unit and marks_of(parts[2]) else (cell, "")


def without_unit(cells: Iterable[Any], unit: str) -> list[Any]:
    """A cell with another unit stays as it is, and so is no number."""
    return [
        parts[0] if type(cell) is str and (parts := split_unit(cell))[1] == unit else cell for cell in cells
    ]


def decimal_votes(cells: Iterable[object]) -> tuple[Mark | None, str | None]:
    """The mark that most cells prove, and a cell such as 1,234 whose value depends on it."""
    rest = [cell for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell)]
    votes = {}
    for mark, clear in _CLEAR.items():
        count, rest = len(rest), list(filterfalse(clear.fullmatch, rest))
        votes[mark] = count - len(rest)
    doubtful = None
    for cell in rest:
        if marks := marks_of(cell):
            if marks in votes:
                votes[marks] += 1
            elif not doubtful or "," in cell:
                doubtful = cell.strip()
    if not any(votes.values()):
        return None, doubtful
    return "," if votes[","] > votes["."] else ".", doubtful


def values_of(cells: Sequence[str], mark: Callable[[], Mark], is_text: bool) -> list[Any]:
    """A column's values. `mark` is asked only if it matters. In a column of text, 1.10 and 12E3 stay text."""
    if not is_text:
        text = "\n".join([*cells, ""]).encode(errors="surrogatepass")
        if (values := mostly_numbers(text, len(cells), mark)) is not None:
            return values
    changed = {cell: _value(cell, mark, is_text) for cell in filterfalse(_PLAIN_TEXT.fullmatch, set(cells))}
    return list(map(changed.get, cells, cells))


def mostly_numbers(
    text: bytes, count: int, mark: Callable[[], Mark], as_floats: bool = False
) -> list[Any] | None:
    """What `_value` gives for cells that each end a line, from a JSON parser, which rounds as float() does.

    None if too many cells are words, or if a number is spelt as JSON does not allow. With `as_floats`, what
    is no number becomes NaN, and a whole number past 64 bits loses its last digits.
    """
    shape = text.translate(_SHAPES)
    if not as_floats and b"0" * 19 in shape and _TOO_LONG.search(b"\n" + shape):
        return None
    words: dict[int, bytes] = {}
    kept, done, index = [], 0, -1
    while (found := shape.find(b"x", done)) >= 0:
        if len(words) > count // 4:
            return None
        start, end = shape.rfind(b"\n", 0, found) + 1, shape.index(b"\n", found)
        index += shape.count(b"\n", done, end) + (not words)
        words[index] = text[start:end]
        kept.append(text[done:start])
        done = end
    text = b"null".join([*kept, text[done:]])
    if b"," in text:
        if b"." in text or mark() != ",":
            return None
        text = text.replace(b",", b".")
    elif b"." in text and mark() != ".":
        return None
    values = _parse_list(text, math.nan if as_floats else None)
    if values is None or len(values) != count:
        return None
    read = {word: _value(word.decode(errors="surrogatepass"), mark, False) for word in set(words.values())}
    if as_floats:
        read = {word: number_of(value) for word, value in read.items()}
    for index, word in words.items():
        values[index] = read[word]
    return values


def _parse_list(text: bytes, blank: float | None) -> list[Any] | None:
    data = np.frombuffer(b"\n" + text, np.uint8).copy()
    ends = np.flatnonzero(data == ord("\n"))
    data[ends] = ord(",")
    data[0], data[-1] = b"[]"
    # An empty cell is parsed as 0, and then replaced.
    empty = np.flatnonzero(np.diff(ends) == 1)
    if len(empty):
        data = np.insert(data, ends[empty + 1], ord("0"))
    try:
        values: list[Any] = orjson.loads(data.data)
    except orjson.JSONDecodeError:
        return None
    for index in empty.tolist():
        values[index] = blank
    return values


def _value(cell: str, mark: Callable[[], Mark], is_text: bool) -> Any:
    text = trimmed(cell)
    if not text:
        return None
    if is_text and text.endswith(("-", ")")):
        return text_of(text)
    spelt = _as_typed(text)
    by_point, by_comma = _NUMBERS["."].fullmatch(spelt), _NUMBERS[","].fullmatch(spelt)
    if not (by_point or by_comma):
        return _TRUTHS.get(text.lower(), text_of(text) if text[0] == "'" else text)
    plain = spelt
    if by_comma and ("," in spelt or (by_point and "." in spelt)) and mark() == ",":
        plain = plain.replace(".", "").replace(",", ".")
    elif by_point:
        plain = plain.replace(",", "")
    elif "," in spelt or mark() != ",":
        return text
    else:
        plain = plain.replace(".", "")
    plain = plain.replace(" ", "").replace("'", "")
    # A batch number keeps its zeros and all its digits. As text, it is still read where a number is needed.
    if _CODE.fullmatch(plain) or (is_text and plain == text):
        return text if plain == text else plain
    if plain.lstrip("+-").isdigit():
        return int(plain) if -(2**63) <= int(plain) < 2**64 else plain
    return float(plain) if math.isfinite(float(plain)) else text
