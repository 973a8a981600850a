"""The type of a Parquet column, from the values that records have had in it."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import orjson
import polars as pl

from streamcell.connectors.codecs import to_json

Columns = dict[str, list[Any]]
_TYPES = {bool: pl.Boolean, int: pl.Int64, float: pl.Float64, str: pl.String, bytes: pl.Binary}


def frame_of(height: int, columns: Columns) -> pl.DataFrame:
    return pl.DataFrame(
        {name: _series(values) for name, values in (columns or {"_id": [None] * height}).items()}
    )


def _series(values: list[Any]) -> pl.Series:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {datetime}:
        return pl.Series(values, dtype=pl.Datetime("us", "UTC"))
    if kinds == {int, float}:
        return pl.Series(values, dtype=pl.Float64, strict=False)
    if len(kinds) < 2 and kinds <= _TYPES.keys():
        with suppress(OverflowError, TypeError):
            return pl.Series(values, dtype=_TYPES[kinds.pop()] if kinds else pl.Null)
    return pl.Series(list(map(_as_text, values)), dtype=pl.String)


def _as_text(value: Any) -> str | None:
    if value is None or type(value) is str:
        return value
    try:
        text = to_json({"": value})[4:-1]
    except TypeError:
        return repr(value)
    return str(orjson.loads(text)) if text.startswith(b'"') else text.decode()


def widened(schema: dict[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """A column that has held both numbers and text is text, so that no value is lost."""
    wider = dict(schema)
    for name, kind in more.items():
        kinds = {kind, schema.get(name, kind)} - {pl.Null()} or {kind}
        wider[name] = (
            kinds.pop()
            if len(kinds) == 1
            else pl.Float64()
            if all(k.is_numeric() for k in kinds)
            else pl.String()
        )
    return wider


def conformed(frame: pl.LazyFrame, schema: dict[str, Any]) -> pl.LazyFrame:
    own = frame.collect_schema()

    def column(name: str, kind: Any) -> pl.Expr:
        value = pl.nth(own.names().index(name)) if name in own else pl.lit(None)
        is_binary = own.get(name) == pl.Binary != kind
        return (value.bin.encode("base64") if is_binary else value.cast(kind)).alias(name)

    return frame.select(column(name, kind) for name, kind in schema.items())
