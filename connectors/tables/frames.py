"""Typed columns, from Parquet or a data frame, with the values that the same table has as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamcell.connectors.tables.layout import MOST_COLUMNS
from streamcell.connectors.tables.piece import Piece, Reader
from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, UnreadableRecord
from streamcell.stream.times import TimeField

PIECE_CELLS = 2**17
_ISO = re.compile(
    r"[0-9]{4}-..-..(?P<mark>[T ])..:..(?P<second>:..(?P<fraction>\.[0-9]+)?)?(?P<offset>Z|[+-]..:..)?"
)
_CENTURIES = 2**43
"""Milliseconds. A time further from the epoch may be none that Python has."""
_INDEX = "__index_level_0__"
"""What pandas calls an index without a name."""


class FramePiece(Piece):
    def __init__(self, frame: pl.DataFrame, progress: float) -> None:
        super().__init__(frame.height, {}, progress)
        self._frame, self._schema = frame, frame.schema

    def column(self, name: str) -> list[Any]:
        return _as_values(self._series(name)).to_list()

    def may_have(self, name: str) -> bool:
        return _path(self._schema, name) is not None

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        numbers = np.empty((len(self), len(names)))
        for place, name in enumerate(names):
            if (series := self._series(name)).dtype.is_numeric():
                numbers[:, place] = series.cast(pl.Float64).to_numpy()
            else:
                numbers[:, place] = super().numbers([name])[:, 0]
        return self._usable(numbers)

    def times(self, time: TimeField) -> list[Any]:
        return instants(self._series(time.field), time) or super().times(time)

    def records(self) -> list[Record | UnreadableRecord]:
        return list(pl.DataFrame(list(map(_as_values, self._frame))).to_dicts())

    def as_written(self) -> Iterator[bytes]:
        return map(_as_written, self._frame.iter_rows(named=True))

    def row_as_written(self, row: int) -> bytes:
        return _as_written(self._frame.row(row, named=True))

    def _series(self, name: str) -> pl.Series:
        path = _path(self._schema, name)
        if path is None:
            return pl.repeat(None, len(self), eager=True)
        series = self._frame[path[0]]
        for part in path[1:]:
            series = series.struct.field(part)
        return series


class FrameReader(Reader):
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._paths = dict(_paths(schema))
        self.columns = [path for path, is_leaf in self._paths.items() if is_leaf]
        self.unnamed = [_INDEX]
        if not 0 < len(self.columns) <= MOST_COLUMNS:
            raise InputError(f"it has {len(self.columns):,} columns; it must have 1 to {MOST_COLUMNS:,}")
        self.piece_rows = PIECE_CELLS // len(self.columns)

    def all_columns(self) -> list[str]:
        return list(self._paths)


class DataFrame(FrameReader):
    def __init__(self, frame: Any) -> None:
        self._frame = plain(frame if isinstance(frame, pl.DataFrame) else _from_columns(frame))
        super().__init__(self._frame.schema)

    def pieces(self) -> Iterator[FramePiece]:
        for start in range(0, height := self._frame.height, self.piece_rows):
            yield FramePiece(
                self._frame.slice(start, self.piece_rows), min(1, (start + self.piece_rows) / height)
            )


def plain(frame: pl.DataFrame) -> pl.DataFrame:
    """With only the types that a record can hold, and times. A duration becomes seconds, as in a sheet."""
    return frame.with_columns(
        series.dt.total_seconds(fractional=True) if series.dtype == pl.Duration else series.cast(kind)
        for series in frame
        if (kind := _plain_type(series.dtype)) != series.dtype
    )


def instants(series: pl.Series, time: TimeField) -> list[int] | None:
    """A column of times, or of ISO 8601 text in one form, at once. None if any value needs a closer look."""
    if time.clock or time.format or series.has_nulls():
        return None
    is_utc = False
    if series.dtype == pl.String and (iso := _ISO.fullmatch(series[0])):
        clock = "%H:%M" + ":%S" * bool(iso["second"]) + "%.f" * bool(iso["fraction"])
        is_utc = iso["offset"] == "Z"
        form = f"%Y-%m-%d{iso['mark']}{clock}{'Z' if is_utc else '%:z' * bool(iso['offset'])}"
        with suppress(pl.exceptions.PolarsError):
            series = series.str.to_datetime(form, time_unit="ms", cache=False)
    if not isinstance(series.dtype, pl.Datetime):
        return None
    found = series.to_physical().to_numpy() // {"ms": 1, "us": 10**3, "ns": 10**6}[series.dtype.time_unit]
    if np.abs(found).max() > _CENTURIES:
        return None
    return found.tolist() if is_utc or series.dtype.time_zone else time.of_local(found)


def _as_written(row: Record) -> bytes:
    """The same after a writer has added a column, or has widened one to floats or to text."""
    return repr(
        [(name, str(value).removesuffix(".0")) for name, value in row.items() if value is not None]
    ).encode()


def _as_values(series: pl.Series) -> pl.Series:
    if series.dtype.is_float():
        return series.set(~series.is_finite().fill_null(True), None)
    if isinstance(series.dtype, pl.Datetime):
        if series.dtype.time_zone:
            return series.dt.convert_time_zone("UTC").dt.to_string("%Y-%m-%dT%H:%M:%S%.fZ")
        return series.dt.to_string("%Y-%m-%dT%H:%M:%S%.f")
    return series


def _plain_type(kind: Any) -> Any:
    if isinstance(kind, pl.Struct):
        return pl.Struct({field.name: _plain_type(field.dtype) for field in kind.fields})
    if isinstance(kind, pl.List | pl.Array):
        return pl.List(_plain_type(kind.inner))
    if isinstance(kind, pl.Decimal) and kind.scale == 0:
        return pl.Int128  # A database's ids come so, and a float would round two to one.
    if isinstance(kind, pl.Decimal | pl.Duration):
        return pl.Float64
    return pl.String if isinstance(kind, pl.Categorical | pl.Enum | pl.Date | pl.Time) else kind


def _paths(schema: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Each field, nested ones as "fields.temp", and whether it holds a value rather than fields."""
    for name, kind in schema.items():
        yield prefix + name, not isinstance(kind, pl.Struct)
        if isinstance(kind, pl.Struct):
            yield from _paths(kind.to_schema(), f"{prefix}{name}.")


def _path(schema: Mapping[str, Any], name: str) -> list[str] | None:
    if name in schema:
        return [name]
    for outer, kind in schema.items():
        is_within = isinstance(kind, pl.Struct) and name.startswith(f"{outer}.")
        if is_within and (inner := _path(kind.to_schema(), name[len(outer) + 1 :])):
            return [outer, *inner]
    return None


def _from_columns(frame: Any) -> pl.DataFrame:
    """Polars' own reading of a pandas frame needs PyArrow, and refuses a column of numbers and words."""
    if not hasattr(frame, "items"):
        raise InputError(
            f"a table must be a path, a data frame or a dict of columns, not {type(frame).__name__}"
        )
    columns = list(frame.items())
    if (index := getattr(frame, "index", None)) is not None:
        for level, name in enumerate(index.names):
            values = index.get_level_values(level).to_series()
            if name not in frame and (name is not None or values.dtype.kind == "M"):
                columns.insert(level, (name or "index", values))
    try:
        return pl.DataFrame([_as_series(values).alias(str(name)) for name, values in columns])
    except (pl.exceptions.PolarsError, TypeError) as error:
        raise InputError(f"the data frame cannot be read: {str(error).splitlines()[0]}") from None


def _as_series(values: Any) -> pl.Series:
    kind = getattr(values, "dtype", None)
    if getattr(kind, "tz", None):
        return _as_series(values.dt.tz_convert(None)).dt.replace_time_zone("UTC")
    if isinstance(kind, np.dtype) and kind.kind in "biufmM":
        exact = kind.kind in "mM" and np.datetime_data(kind)[0] != "ns"
        return pl.Series(np.asarray(values, f"{kind.kind}8[us]" if exact else kind))
    if hasattr(values, "notna"):
        values = values.astype(object).where(values.notna(), None)
    return pl.Series(list(values), strict=False)
