"""Where a table lies among a file's or a sheet's rows: its header, its columns and its first data row."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, compress, zip_longest
from operator import not_
from statistics import median_high
from typing import Any, NamedTuple

from streamcell.connectors.tables.cells import marks_of, split_unit, text_of, trimmed, without_unit
from streamcell.stream.errors import InputError
from streamcell.stream.values import number_of

MOST_COLUMNS = 4096
HEAD_ROWS = 200
"""How many rows are looked at."""

_TIME = re.compile(
    r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}(?![0-9]).*|[0-9]{1,2}:[0-9]{2}[0-9:., APM]*"
    r"|(?:[0-9]{1,2}[- ][A-Za-z]{3,9}|[A-Za-z]{3,9} [0-9]{1,2},)[- ][0-9]{2,4}\b.*"
)
_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?![0-9])[ -~]*$")
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:[.,][0-9]+)?")
_NO_VALUE = re.compile(
    r"[+-]?(?:nan|inf|infinity)|n/?a|null|none|bad(?: input)?|#[A-Z/0]+[!?]|#N/A|[<>] ?[0-9.,]+|[?*]+", re.I
)
_MOST_NOTE_ROWS = 3
_ANNOTATIONS = {"#group", "#datatype", "#default"}


class Kind(IntEnum):
    NUMBER = 1
    TIME = 2
    NO_VALUE = 3
    TEXT = 4


class Row(NamedTuple):
    line: int
    """Its first line in the file, or its row in the sheet, counted from 1."""
    cells: list[Any]
    """Text; in a sheet, numbers and dates too."""
    original: str | None = None
    problem: str | None = None


@dataclass
class Layout:
    places: dict[str, int]
    """Each column's name and its place in a row."""
    header: list[str]
    first_line: int
    width: int
    has_short_rows: bool
    """Whether the file's writer leaves out a row's last cells when they are empty."""
    kinds: dict[int, Kind]
    """What most of a column's first cells hold. A column is missing here if they hold nothing."""
    head: list[Row]
    """The first data rows."""
    units: dict[int, str]
    """The unit that all of a column's first cells carry, as in "60.5 °C"."""
    annotations: set[str]
    """The first cells of the rows that InfluxDB writes above each of a file's tables."""


def find_layout(rows: Sequence[Row], header_row: int | None) -> Layout:
    if not rows:
        raise InputError("it is empty")
    if (widest := median_high(len(row.cells) for row in rows)) > MOST_COLUMNS:
        raise InputError(f"it has {widest:,} columns; the limit is {MOST_COLUMNS:,}")
    annotations = _ANNOTATIONS if any(row.cells[0] == "#datatype" for row in rows[:3]) else set()
    rows = [row for row in rows if row.cells[0] not in annotations] or rows
    comments = next((count for count, row in enumerate(rows) if not row.cells[0].startswith("#")), 0)
    units = _units(rows[len(rows) // 2 :])
    kinds = [_kinds(row.cells, units) for row in rows]
    valued = {
        place for place, kind in _usual(kinds[len(rows) // 2 :]).items() if kind in (Kind.NUMBER, Kind.TIME)
    }
    if header_row is None:
        start, is_header = _find_start(rows, kinds, valued, comments)
    elif header_row == 0:
        start, is_header = 0, False
    elif header_row in (lines := [row.line for row in rows]):
        start, is_header = lines.index(header_row), True
    else:
        raise InputError(
            f"`header_row` is {header_row}, and that row is empty or not among the first {HEAD_ROWS}"
        )
    first = start + is_header
    while (
        is_header
        and first <= start + _MOST_NOTE_ROWS
        and first < len(rows)
        and _is_note(kinds[first], valued)
    ):
        first += 1
    if problem := next((row.problem for row in rows[start : start + is_header]), None):
        raise InputError(f"its header {problem}")

    header = [" ".join(text_of(cell).split()) for cell in rows[start].cells] if is_header else []
    if header and re.match(r"#\s", header[0]):
        # NumPy writes its header as a comment.
        header[0] = header[0][1:].lstrip()
    elif len(header) > 1 and header[0] == "#" and all(len(row.cells) < len(header) for row in rows[first:]):
        del header[0]
    head = list(rows[first:])
    width = len(header) or median_high(len(row.cells) for row in head)
    if width > MOST_COLUMNS:
        raise InputError(f"it has {width:,} columns; the limit is {MOST_COLUMNS:,}")
    filled = {place for row in kinds[first:] for place in row}
    named = dict(enumerate(header))
    places = [place for place in range(width) if named.get(place) or place in filled]
    names = _distinct([named.get(place) or f"column_{number}" for number, place in enumerate(places, 1)])
    short = sum(len(row.cells) <= places[-1] for row in head)
    return Layout(
        places=dict(zip(names, places, strict=True)),
        header=header,
        first_line=head[0].line if head else rows[-1].line + len((rows[-1].original or "-").splitlines()),
        width=width,
        has_short_rows=short >= max(3, len(head) / 4),
        kinds=_usual(kinds[first:]),
        head=head,
        units=units,
        annotations=annotations,
    )


def kind_of(cell: str) -> Kind | None:
    if _ISO_DATE.match(cell):
        return Kind.TIME
    if marks_of(cell):
        return Kind.NUMBER
    if not (text := trimmed(cell)):
        return None
    if text.lower() in ("true", "false"):
        return Kind.NUMBER
    return Kind.TIME if _TIME.fullmatch(text) else Kind.NO_VALUE if _NO_VALUE.fullmatch(text) else Kind.TEXT


def _kinds(cells: list[str], units: dict[int, str]) -> dict[int, Kind]:
    if units:
        cells = [without_unit([cell], units[p])[0] if p in units else cell for p, cell in enumerate(cells)]
    kinds = dict.fromkeys(range(len(cells)), Kind.NUMBER)
    for place in compress(range(len(cells)), map(not_, map(_PLAIN_NUMBER.fullmatch, cells))):
        if kind := kind_of(cells[place]):
            kinds[place] = kind
        else:
            del kinds[place]
    return kinds


def _units(rows: Sequence[Row]) -> dict[int, str]:
    units = {}
    for place, cells in enumerate(zip_longest(*(row.cells for row in rows), fillvalue="")):
        texts = list(filter(None, map(str.strip, cells)))
        if any(split_unit(text)[1] for text in texts[:: len(texts) // 8 + 1]):
            measured = [(text, *parts) for text in texts if (parts := split_unit(text))[1]]
            names = {unit for _, _, unit in measured}
            # 1A and 2A are more likely two units of a plant than two currents.
            are_codes = all(number.isdigit() and text.isalnum() for text, number, _ in measured)
            if len(names) == 1 and 2 * len(measured) > len(texts) and not are_codes:
                units[place] = names.pop()
    return units


def _usual(rows: Sequence[dict[int, Kind]]) -> dict[int, Kind]:
    counts = Counter(chain.from_iterable(map(dict.items, rows)))
    rising = sorted(counts, key=lambda cell: (counts[cell], -cell[1]))
    return {place: kind for place, kind in rising if kind is not Kind.NO_VALUE}


def _find_start(
    rows: Sequence[Row], kinds: Sequence[dict[int, Kind]], valued: set[int], comments: int
) -> tuple[int, bool]:
    """The table's first row, below any titles, and whether it is a header. The first rows are `comments`."""
    half = median_high(map(len, kinds[len(rows) // 2 :])) / 2
    header, to_beat = None, half
    for index, (row, cells) in enumerate(zip(rows, kinds, strict=True)):
        if Kind.TEXT not in cells.values() or {Kind.NUMBER, Kind.TIME} & set(cells.values()):
            if Kind.TEXT not in map(cells.get, valued) and not (
                index < comments and row.cells[0][1:2].isalpha()
            ):
                if header is not None and len(cells) > 2:
                    break
                # Below a row of data, only a wider row of names starts the table.
                to_beat = max(to_beat, len(cells))
            continue
        # Groups above the names, and units below them, are fewer or repeat themselves.
        names = len({trimmed(row.cells[place]) for place in cells})
        is_remark = row.cells[min(cells)].strip().endswith(":") or row.cells[0].startswith("#")
        is_set_apart = index + 1 < len(rows) and rows[index + 1].line > row.line + 1
        score = names - 0.25 * (is_remark + is_set_apart)
        # A data frame's index has no name.
        if score > to_beat or (index == 0 and len(cells) + (not row.cells[0]) > max(half, 2 * half - 1)):
            header, to_beat = index, score
            if not valued and len(cells) >= 2 * half:
                break
    if header is not None:
        return header, True
    start = next(index for index, cells in enumerate(kinds) if len(cells) > half)
    # Names may be numbers too: wavelengths beside "time", or the 0, 1, 2 of an unnamed data frame.
    texts = [trimmed(rows[start].cells[place]) for place in kinds[start]]
    is_counting = len(texts) > 2 and texts == list(map(str, range(len(texts))))
    return start, is_counting or _has_names(rows[start], kinds[start], valued)


def _has_names(row: Row, cells: dict[int, Kind], valued: set[int]) -> bool:
    """Whether a row of words and numbers is a header, and not data in which a word stands for a value."""
    texts = {kind: [trimmed(row.cells[p]) for p in sorted(valued) if cells.get(p) is kind] for kind in Kind}
    words = [word for word in texts[Kind.TEXT] if any(map(str.isalpha, word))]
    numbers = [number_of(text.replace(",", ".")) for text in texts[Kind.NUMBER]]
    are_measured = numbers not in (sorted(numbers), sorted(numbers)[::-1]) and any(n % 1 > 0 for n in numbers)
    return bool(words) and not (are_measured and len(numbers) > len(words))


def _is_note(cells: dict[int, Kind], valued: set[int]) -> bool:
    """Whether a row just below the header holds units or descriptions."""
    below = [cells[place] for place in valued & cells.keys()]
    return Kind.TEXT in below and not {Kind.NUMBER, Kind.TIME} & set(below)


def _distinct(names: list[str]) -> list[str]:
    """Columns that share a name are all numbered, so that the bare name picks none of them in silence."""
    counts, taken = Counter(names), set(names)
    last: Counter[str] = Counter()
    distinct = []
    for name in names:
        numbered = name
        while counts[name] > 1 and numbered in taken:
            last[name] += 1
            numbered = f"{name}_{last[name]}"
        taken.add(numbered)
        distinct.append(numbered)
    return distinct
