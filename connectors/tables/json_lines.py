"""One JSON object on each line."""

from collections.abc import Iterator
from typing import Any

from streamcell.connectors.codecs import decode
from streamcell.connectors.tables.layout import MOST_COLUMNS
from streamcell.connectors.tables.piece import LONGEST_ROW, Piece, Reader
from streamcell.connectors.tables.text import TextFile
from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, UnreadableRecord
from streamcell.stream.values import column_of

_DEEPEST_COLUMN = 8


class JsonLines(Reader):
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
            filled = list(filter(bytes.strip, lines))
            # The same reading as a Kafka message's.
            records: list[Any] = decode(filled, "json")
            problems = {}
            if set(map(type, records)) != {dict} or len(text) > LONGEST_ROW:
                numbers = [number for number, line in enumerate(lines, first_line) if line.strip()]
                for row, (record, line) in enumerate(zip(records, filled, strict=True)):
                    if problem := self._problem(record, line):
                        reason = f"line {numbers[row]} of {self._text.path.name} {problem}"
                        problems[row], records[row] = UnreadableRecord(reason, line), {}
            first_line += len(lines)
            if records:
                yield _Records(filled, records, problems, progress)

    def _problem(self, record: Record | InputError, line: bytes) -> str | None:
        if len(line) > LONGEST_ROW:
            return f"is longer than the limit of {LONGEST_ROW:,} characters"
        if not isinstance(record, InputError):
            return None
        if line.decode(errors="ignore").encode() != line:
            return self._text.wrong_encoding
        return "is not a JSON object" + "".join(str(record).partition(": ")[1:])


class _Records(Piece):
    def __init__(
        self,
        lines: list[bytes],
        records: list[Record],
        problems: dict[int, UnreadableRecord],
        progress: float,
    ) -> None:
        super().__init__(len(records), problems, progress)
        self._lines = lines
        self.objects = records

    def column(self, name: str) -> list[Any]:
        return column_of(self.objects, name)

    def records(self) -> list[Record | UnreadableRecord]:
        return [self.problems.get(row, record) for row, record in enumerate(self.objects)]

    def as_written(self) -> Iterator[bytes]:
        return iter(self._lines)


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
