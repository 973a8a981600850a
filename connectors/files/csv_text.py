"""Records as CSV that spreadsheets and our own reader take as it was meant."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import orjson

from streamcell.connectors.codecs import encode
from streamcell.connectors.tables.cells import FORMULA
from streamcell.stream.batch import Record

_NEEDS_QUOTES = re.compile('[",;|\t\r\n]')
_NEEDS_CARE = re.compile(f"{_NEEDS_QUOTES.pattern}|\0{FORMULA.pattern}")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PLAIN = {float, int, bool, type(None)}


def header_line(columns: Sequence[str]) -> bytes:
    """Without the byte-order mark, Excel reads UTF-8 as the local code page."""
    return codecs.BOM_UTF8 + b",".join(map(_cell, columns)) + b"\r\n"


def row_lines(records: Sequence[Record], columns: Sequence[str]) -> bytes:
    if not records:
        return b""
    cells = [_cells(list(map(dict.get, records, repeat(name)))) for name in columns]
    return b"\r\n".join(map(b",".join, zip(*cells, strict=True))) + b"\r\n"


def written_rows(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Our own file's rows, whose cells may hold line ends."""
    parts, quotes = [], 0
    for line in lines:
        parts.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0:
            yield b"".join(parts)
            parts.clear()


def _cells(values: list[Any]) -> list[bytes]:
    kinds = set(map(type, values))
    if kinds <= _PLAIN:
        try:
            return orjson.dumps(values)[1:-1].replace(b"null", b"").split(b",")
        except TypeError:
            pass
    elif kinds <= {str, type(None)}:
        text = "\0".join(["", *[value or "" for value in values]])
        if text.count("\0") == len(values) and not _NEEDS_CARE.search(text):
            return text.encode(errors="backslashreplace").split(b"\0")[1:]
        distinct = {value: _cell(value) for value in set(values)}
        return list(map(distinct.__getitem__, values))
    return list(map(_cell, values))


def _cell(value: object) -> bytes:
    if type(value) is int:
        return b"%d" % value
    if not isinstance(value, str):
        encoded, refused = encode([{"": value}], "json")
        plain = repr(value) if refused else orjson.loads(encoded[0])[""]
        if type(plain) in _PLAIN:
            return b"" if plain is None else orjson.dumps(plain)
        value = plain if isinstance(plain, str) else orjson.dumps(plain).decode()
    text = f"'{value}" if FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value) else value
    if _NEEDS_QUOTES.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode(errors="backslashreplace")
