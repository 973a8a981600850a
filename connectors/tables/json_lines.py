"""One record on each line: a JSON object, or a point in InfluxDB line protocol."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, repeat
from operator import contains
from typing import Any

from streamcell.connectors.codecs import decode
from streamcell.connectors.formats.influx import is_point, record_of
from streamcell.connectors.tables.layout import MOST_COLUMNS
from streamcell.connectors.tables.piece import LONGEST_ROW, Piece, Reader
from streamcell.connectors.tables.text import TextFile
from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, UnreadableRecord
from streamcell.stream.values import column_of, has_field

_DEEPEST_COLUMN = 8


class JsonLines(Reader):
    form = "a JSON object"

    def __init__(self, text: TextFile) -> None:
        self._text = text
        first = next(self.pieces(), None)
        if first is None:
            raise InputError("it is empty")
        if len(first.problems) == len(first):
            raise InputError(f"it must have one JSON object on each line, but {first.problems[0]}")
        self.columns = [path for path, is_leaf in _paths(first, {}).items() if is_leaf]

    def all_columns(self) -> list[str]:
        paths: dict[str, bool] = {}
        for piece in self.pieces():
            _paths(piece, paths)
        return list(paths)

    def pieces(self) -> Iterator["_Records"]:
        first_line = 1
        for text, progress in self._text.blocks():
            lines = text.encode(errors="surrogateescape").splitlines()
            filled = list(filter(self._is_filled, lines))
            records = self._decode(filled)
            numbers: Sequence[int] = range(first_line, first_line + len(lines))
            if len(filled) < len(lines):
                numbers = list(compress(numbers, map(self._is_filled, lines)))
            problems = {}
            if set(map(type, records)) != {dict} or len(text) > LONGEST_ROW:
                for row, (record, line) in enumerate(zip(records, filled, strict=True)):
                    if problem := self._problem(record, line):
                        reason = f"line {numbers[row]} of {self._text.path.name} {problem}"
                        problems[row], records[row] = UnreadableRecord(reason, line), {}
            first_line += len(lines)
            if records:
                yield _Records(filled, numbers, records, problems, progress)

    _is_filled: Callable[[bytes], object] = staticmethod(bytes.strip)

    def _decode(self, lines: list[bytes]) -> list[Any]:
        """The same reading as a Kafka message's."""
        return decode(lines, "json")

    def _problem(self, record: Record | InputError, line: bytes) -> str | None:
        if len(line) > LONGEST_ROW:
            return f"is longer than the limit of {LONGEST_ROW:,} characters"
        if not isinstance(record, InputError):
            return None
        if line.decode(errors="ignore").encode() != line:
            return self._text.wrong_encoding
        return f"is not {self.form}" + "".join(str(record).partition(": ")[1:])


class InfluxLines(JsonLines):
    form = "InfluxDB line protocol"
    _is_filled = staticmethod(is_point)

    def _decode(self, lines: list[bytes]) -> list[Any]:
        return list(map(record_of, lines))


def holds_points(opening: str) -> bool:
    lines = list(filter(is_point, opening.encode(errors="replace").splitlines()))
    return 2 * sum(b"=" in line and type(record_of(line)) is dict for line in lines) > len(lines)


class _Records(Piece):
    def __init__(
        self,
        texts: list[bytes],
        lines: Sequence[int],
        records: list[Record],
        problems: dict[int, UnreadableRecord],
        progress: float,
    ) -> None:
        super().__init__(len(records), problems, progress)
        self._texts, self.lines = texts, lines
        self.objects = records

    def column(self, name: str) -> list[Any]:
        return column_of(self.objects, name)

    def may_have(self, name: str) -> bool:
        return "." in name or any(map(contains, self.objects, repeat(name)))

    def has(self, name: str) -> list[bool]:
        return [has_field(record, name) for record in self.objects]

    def records(self) -> list[Record | UnreadableRecord]:
        return [self.problems.get(row, record) for row, record in enumerate(self.objects)]

    def as_written(self) -> Iterator[bytes]:
        return iter(self._texts)


def _paths(piece: _Records, paths: dict[str, bool]) -> dict[str, bool]:
    """Adds the piece's fields, nested ones as "fields.temp", and whether each holds a value rather than fields."""

    def add(record: Record, prefix: str, depth: int) -> None:
        for name, value in record.items():
            is_leaf = type(value) is not dict or depth == _DEEPEST_COLUMN
            paths[prefix + name] = is_leaf
            if not is_leaf:
                add(value, f"{prefix}{name}.", depth + 1)

    for record in piece.objects:
        add(record, "", 1)
    if len(paths) > MOST_COLUMNS:
        raise InputError(f"it has over {MOST_COLUMNS:,} different fields, which is the limit")
    return paths
