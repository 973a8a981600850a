"""A table in a file, whatever its format."""

import difflib
import os
import re
import stat
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from streamcell.connectors.tables.cells import Mark, split_unit, trimmed
from streamcell.connectors.tables.delimited import Delimited
from streamcell.connectors.tables.json_lines import InfluxLines, JsonLines, holds_points
from streamcell.connectors.tables.layout import Kind, kind_of
from streamcell.connectors.tables.piece import LONGEST_ROW, Piece, Reader
from streamcell.connectors.tables.text import TextFile
from streamcell.connectors.tables.time_forms import with_form_of
from streamcell.stream.errors import InputError, shown
from streamcell.stream.times import TimeField
from streamcell.stream.values import floats_of

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_MOST_LISTED = 40


class Table:
    """Opening reads only the file's start. Each call of `pieces` reads it afresh, in flat memory."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        missing: Sequence[float] | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        separator: str | None = None,
        header_row: int | None = None,
    ) -> None:
        self.path = Path(path)
        self.name = self.path.name or str(self.path)
        self.missing = list(missing or ())
        separator = _SEPARATOR_NAMES.get(separator or "", separator)
        if decimal not in (None, ".", ","):
            raise InputError(f'`decimal` must be "." or ",", not {decimal!r}')
        if separator is not None and (len(separator.encode(errors="replace")) != 1 or separator in '"\r\n'):
            raise InputError(f'`separator` must be one ASCII character, "tab" or "space", not {separator!r}')
        with self._reading():
            try:
                self._reader = self._open(cast(Mark | None, decimal), encoding, sheet, separator, header_row)
            except InputError as error:
                raise InputError(f"cannot read {self.path}: {error}") from None
        self.columns = self._reader.columns

    @classmethod
    def of(cls, frame: Any, *, missing: Sequence[float] | None = None, name: str = "the data frame") -> Self:
        """A pandas or Polars frame, or a dict of columns. A named index, or one of times, is a column too."""
        from streamcell.connectors.tables.frames import DataFrame

        table = cls.__new__(cls)
        table.path, table.name, table.missing = Path(name), name, list(missing or ())
        table._reader = DataFrame(frame)
        table.columns = table._reader.columns
        return table

    def match(self, name: str) -> str | None:
        """The column that a typed name means, whatever its padding and case; None if there is none."""
        return self._match(name, self.columns) or self._match(name, self._all_columns)

    def find(self, name: str) -> str:
        if found := self.match(name):
            return found
        columns = self._all_columns
        listed = ", ".join(map(_shown, columns[:_MOST_LISTED]))
        if len(columns) > _MOST_LISTED:
            listed += f" and {len(columns) - _MOST_LISTED:,} more"
        by_plain = {_plain(column): column for column in columns}
        near = difflib.get_close_matches(_plain(name), by_plain, n=1)
        hint = f" (did you mean {by_plain[near[0]]!r}?)" if near else ""
        if not near and any(re.fullmatch(r"column_1|[-0-9.,]+", column) for column in columns[:2]):
            listed += (
                "; if the wrong row is taken for the header, set `header_row` to its line, or to 0 for none"
            )
        raise InputError(f"{self.name} has no column {name!r}{hint}; its columns are {listed}")

    def inputs(
        self, target: str, names: Sequence[str] | None, used: Collection[str | None] = (), most: int = 256
    ) -> list[str]:
        """The columns that `names` mean; for None, the named numeric ones, less the target and those used."""
        if next(self.pieces(), None) is None:
            raise InputError(f"{self.name} has no rows")
        if names is not None:
            return list(dict.fromkeys(map(self.find, names)))
        others = {self.match(target), *used, *self._reader.unnamed}
        numeric = [name for name in self.numeric_columns if name not in others]
        if len(numeric) > most:
            raise InputError(
                f"{self.name} has {len(numeric):,} other numeric columns, and a model takes {most}; "
                "choose some with `inputs`"
            )
        if not numeric:
            cause = self._text_example([name for name in self.columns if name not in others])
            raise InputError(f"{self.name} has no other numeric column to estimate {target} from{cause}")
        return numeric

    def _text_example(self, names: list[str]) -> str:
        piece = next(self.pieces())
        cells = [(name, value) for name in names for value in piece.column(name)[:20] if type(value) is str]
        for name, value in cells:
            if split_unit(value)[1]:
                return f"; {name} holds text such as {shown(value)}, and its unit is not the same in each row"
        texts = ((name, value) for name, value in cells if kind_of(value) is not Kind.TIME)
        return next((f"; {name} holds text such as {shown(value)}" for name, value in texts), "")

    @cached_property
    def numeric_columns(self) -> list[str]:
        """Those whose first values are mostly numbers, not counting empty cells and missing markers."""
        is_numeric: dict[str, bool] = {}
        for piece in self.pieces():
            for name in self.columns:
                if name in is_numeric:
                    continue
                values = piece.column(name)
                numbers = floats_of(values)
                usable = np.count_nonzero(np.isfinite(numbers) & ~np.isin(numbers, self.missing))
                rest = (values[row] for row in np.flatnonzero(np.isnan(numbers)).tolist())
                texts = sum(value is not None and kind_of(str(value)) is not Kind.NO_VALUE for value in rest)
                if usable or texts:
                    is_numeric[name] = bool(usable >= texts)
            if len(is_numeric) == len(self.columns):
                break
        return [name for name in self.columns if is_numeric.get(name)]

    def pieces(self) -> Iterator[Piece]:
        first = 0
        with self._reading():
            for piece in self._reader.pieces():
                piece.first, piece.missing = first, self.missing
                first += len(piece)
                yield piece

    def read_numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """The whole table at once, as `Piece.numbers` gives it."""
        columns = [self.find(name) for name in names]
        return np.concatenate([np.empty((0, len(names))), *(p.numbers(columns) for p in self.pieces())])

    def time_field(self, time: TimeField) -> TimeField:
        """`time` with this table's column names, and with the form of its dates settled if the rows show it."""
        time = replace(time, field=self.find(time.field), clock=time.clock and self.find(time.clock))
        pieces = self.pieces()
        if (first := next(pieces, None)) is None:
            return time
        try:
            time = with_form_of(time, (piece.column(time.field) for piece in chain([first], pieces)))
        except InputError as error:
            raise InputError(f"cannot read the times in {self.name}: {error}") from None
        times = first.times(time)
        if all(isinstance(value, InputError) for value in times):
            raise InputError(f"cannot read the times in {self.name}: {times[0]}")
        return time

    @cached_property
    def _all_columns(self) -> list[str]:
        with self._reading():
            return self._reader.all_columns()

    def _match(self, name: str, columns: list[str]) -> str | None:
        if name in columns:
            return name
        for form in (trimmed, _plain):
            alike = [column for column in columns if form(column) == form(name)]
            if len(alike) > 1:
                raise InputError(
                    f"{name!r} could be the column {alike[0]!r} or {alike[1]!r} of {self.name}; spell it as there"
                )
            if alike:
                return alike[0]
        return None

    def _open(
        self,
        decimal: Mark | None,
        encoding: str | None,
        sheet: str | None,
        separator: str | None,
        header_row: int | None,
    ) -> Reader:
        if is_parquet(self.path):
            from streamcell.connectors.tables.parquet import Parquet

            options = {"decimal": decimal, "encoding": encoding, "sheet": sheet, "separator": separator}
            for option, value in (options | {"header_row": header_row}).items():
                if value is not None:
                    raise InputError(f"`{option}` is set, but Parquet has no use for it")
            return Parquet(self.path)
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise InputError("it is a pipe, a device, or a folder without .parquet files")
        with self.path.open("rb") as file:
            start = file.read(4)
        if start == b"PK\x03\x04":
            from streamcell.connectors.tables.workbook import Workbook

            return Workbook(self.path, sheet, decimal, header_row)
        if start == b"\xd0\xcf\x11\xe0":
            raise InputError("it is an old .xls workbook, or has a password; save it as plain xlsx or as CSV")
        if sheet is not None:
            raise InputError("`sheet` is set, but it is not an xlsx workbook")
        text = TextFile(self.path, encoding)
        with text.open() as file:
            opening = file.read(1000) + file.readline(LONGEST_ROW)
        if re.match(r'\s*\[\s*\{\s*"', opening):
            raise InputError("it is a JSON array; write one JSON object on each line")
        if re.match(r'\s*\{\s*"', opening) or self.path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            return JsonLines(text)
        if holds_points(opening):
            return InfluxLines(text)
        return Delimited(text, separator, decimal, header_row)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        except UnicodeError:
            raise InputError(
                f"cannot read {self.path}: it is cut short, or its `encoding` is another"
            ) from None


def is_parquet(path: Path) -> bool:
    if path.is_dir():
        return next(path.rglob("*.parquet"), None) is not None
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(5) in (b"PAR1\x15", b"PARE\x15") or path.suffix.lower() == ".parquet"


def _plain(name: str) -> str:
    """Without padding, case, invisible characters, or differences of width and composition."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    # Turkish has two letters I, and folds their case in its own way.
    folded = folded.replace("i\u0307", "i").replace("\u0131", "i")
    return " ".join("".join(letter for letter in folded if unicodedata.category(letter) != "Cf").split())


def _shown(name: str) -> str:
    return name if name.isprintable() and len(name) <= 60 else f"{name!r:.60}"
