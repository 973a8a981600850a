"""The text of a cell as a value: a number, a truth value, text or None."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import orjson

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
_CODE = re.compile(r"[+-]?0[0-9]+|[+-]?[0-9]{21,}")
_TRUTHS = {"true": True, "false": False}
# Digits all become 0, and whatever cannot be in a list of numbers becomes x.
_SHAPES = bytes(48 if 48 <= byte < 58 else byte if byte in b"+-.,eE \n" else 120 for byte in range(256))
_TOO_LONG = re.compile(rb"[\n ]0{20}|-0{19}")


def trimmed(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip("\0\ufeff").strip())


def text_of(cell: str) -> str:
    text = trimmed(cell)
    return text[1:] if text.startswith("'") and FORMULA.match(text, 1) else text


def marks_of(cell: str) -> str:
    """The decimal marks with which a cell is a number: none, one or both."""
    text = trimmed(cell).translate(_TYPED_AS_ASCII)
    return "".join(mark for mark, number in _NUMBERS.items() if number.fullmatch(text))


def decimal_votes(cells: Iterable[object]) -> tuple[Mark | None, str | None]:
    """The mark that most cells prove, and a cell such as 1,234 whose value depends on it."""
    votes = {".": 0, ",": 0}
    doubtful = None
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell) and (marks := marks_of(cell)):
            if marks in votes:
                votes[marks] += 1
            elif not doubtful or "," in cell:
                doubtful = cell.strip()
    if not any(votes.values()):
        return None, doubtful
    return "," if votes[","] > votes["."] else ".", doubtful


def values_of(cells: Sequence[str], mark: Callable[[], Mark], is_text: bool) -> list[Any]:
    """A column's values. `mark` is asked only if it matters. In a column of text, 1.10 and 12E3 stay text."""
    if not is_text and (numbers := _plain_numbers(cells, mark)) is not None:
        return numbers
    distinct = {cell: _value(cell, mark, is_text) for cell in set(cells)}
    return list(map(distinct.__getitem__, cells))


def _plain_numbers(cells: Sequence[str], mark: Callable[[], Mark]) -> list[Any] | None:
    """What `_value` gives, at the speed of a JSON parser, if every cell is empty or spelt as in JSON."""
    text = "\n".join(["", *cells, ""]).encode(errors="replace")
    shape = text.translate(_SHAPES)
    if b"x" in shape or (b"0" * 19 in shape and _TOO_LONG.search(shape)):
        return None
    if b"," in text:
        if b"." in text or mark() != ",":
            return None
        text = text.replace(b",", b".")
    elif b"." in text and mark() != ".":
        return None
    # The parser would drop this zero's sign.
    if b"-0\n" in text or b"-0 " in text:
        return None
    if b"\n\n" in text:
        text = text.replace(b"\n\n", b"\nnull\n").replace(b"\n\n", b"\nnull\n")
    try:
        numbers: list[Any] = orjson.loads(b"[%b]" % text[1:-1].replace(b"\n", b","))
    except orjson.JSONDecodeError:
        return None
    return numbers if len(numbers) == len(cells) else None


def _value(cell: str, mark: Callable[[], Mark], is_text: bool) -> Any:
    text = trimmed(cell)
    if not text:
        return None
    spelt = text if text.isascii() else text.translate(_TYPED_AS_ASCII)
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
    if plain.lstrip("+-").isdigit() and plain != "-0":
        return int(plain) if -(2**63) <= int(plain) < 2**64 else plain
    return float(plain) if math.isfinite(float(plain)) else text
