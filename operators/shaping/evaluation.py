"""Expressions on a batch: the fields as each reads them, with `missing` and `quality` applied."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from streamcell.operators.shaping.expression import TYPES, Expression, column_name
from streamcell.operators.shaping.functions import FIELD, NUMBER, TEXT, TIME, Kind
from streamcell.stream.batch import Batch
from streamcell.stream.errors import shown
from streamcell.stream.times import TimeField
from streamcell.stream.values import number_of

Reading = tuple[str, Kind]
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Evaluator:
    """Expressions that do not read each other's results, which Polars evaluates in one call."""

    def __init__(self, expressions: Sequence[Expression]) -> None:
        readings = dict.fromkeys(reading for expression in expressions for reading in expression.readings)
        self._numbers = [name for name, kind in readings if kind is NUMBER]
        self._others = [reading for reading in readings if reading[1] is not NUMBER]
        self._selected = [
            (own.polars.cast(pl.Int64, strict=False) if own.kind is TIME else own.polars).alias(str(place))
            for place, own in enumerate(expressions)
        ]

    def __call__(self, batch: Batch, time: TimeField | None) -> "Results":
        """`time` is the flow's, which tells the zone and form of other fields that hold times."""
        numbers = batch.numbers(self._numbers).T.copy()
        has_gaps = not (is_finite := np.isfinite(numbers)).all()
        if has_gaps:
            numbers[~is_finite] = np.nan
        inputs = {
            (name, NUMBER): pl.Series(column_name(name, NUMBER), column, nan_to_null=has_gaps)
            for name, column in zip(self._numbers, numbers, strict=True)
        }
        for name, kind in self._others:
            values = _read(batch, name, kind, time)
            inputs[name, kind] = pl.Series(column_name(name, kind), values, TYPES[kind], strict=False)
        frame = pl.DataFrame(list(inputs.values()) or [pl.Series("", np.zeros(len(batch)))])
        outputs = frame.with_columns_seq(self._selected).get_columns()[frame.width :]
        return Results(batch, inputs, outputs)


class Results:
    def __init__(self, batch: Batch, inputs: dict[Reading, pl.Series], outputs: list[pl.Series]) -> None:
        self._batch, self._inputs, self.outputs = batch, inputs, outputs
        self._floats = [output.to_numpy() if output.dtype == pl.Float64 else None for output in outputs]
        self.has_gaps = any(series.has_nulls() for series in inputs.values())

    def values(self, place: int, expression: Expression) -> Any:
        output = self.outputs[place]
        if expression.kind is FIELD:
            columns = list(map(self._batch.raw, expression.fields))
            return [
                None if field is None else columns[field][row] for row, field in enumerate(output.to_list())
            ]
        return output.to_list() if self._floats[place] is None else self._floats[place]

    def nulls(self, place: int) -> NDArray[np.bool_]:
        floats = self._floats[place]
        return _nulls(self.outputs[place]) if floats is None else ~np.isfinite(floats)

    def gaps(self, reading: Reading) -> NDArray[np.bool_]:
        return _nulls(self._inputs[reading])

    def reasons(self, reading: Reading, rows: list[int], is_added: bool) -> dict[int, str]:
        """Why these rows of a reading are null. An earlier step of the flow may have said why, if it `is_added`."""
        name, kind = reading
        faults, values = self._batch.faults(name), self._batch.raw(name)
        earlier = self._batch.raw(f"{name}_reason") if is_added else None

        def reason(row: int) -> str:
            if (value := values[row]) is None:
                return f"{name} is missing" if not (earlier and earlier[row]) else str(earlier[row])
            if isinstance(value, str) and not value.strip():
                return f"{name} is empty"
            return f"{name} is not {'a usable number' if kind is NUMBER else kind.value}: {shown(value)}"

        return {row: faults.get(row) or reason(row) for row in rows}


def _nulls(series: pl.Series) -> NDArray[np.bool_]:
    return series.is_null().to_numpy() if series.has_nulls() else np.zeros(len(series), bool)


def _read(batch: Batch, name: str, kind: Kind, time: TimeField | None) -> list[Any]:
    values = batch.raw(name)
    if faults := batch.faults(name):
        values = [None if row in faults else value for row, value in enumerate(values)]
    if kind is FIELD:
        return [None if value is None or value == "" or value != value else 0 for value in values]
    if kind is TEXT:
        return values if set(map(type, values)) == {str} and all(values) else list(map(_text, values))
    if kind is not TIME:
        return values if set(map(type, values)) == {bool} else list(map(_truth, values))
    if name == "_time":
        return values
    form = replace(time, field=name, clock=None) if time else TimeField(field=name)
    return [instant if type(instant) is int else None for instant in form.milliseconds(values)]


def _text(value: Any) -> str | None:
    """Unit 7 is '7', whether it comes as 7, 7.0 or "7". Empty text is null, as an empty cell is."""
    if isinstance(value, str):
        return value or None
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).removesuffix(".0") if isinstance(value, int | float) and value == value else None


def _truth(value: Any) -> bool | None:
    if (number := number_of(value)) == number:
        return number != 0
    return _TRUTHS.get(value.strip().lower()) if isinstance(value, str) else None
