"""Report by exception, as OPC UA's absolute deadband does it: a record is written only if it tells something new."""

from collections.abc import Mapping
from typing import Any

from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Operator
from streamcell.stream.state import KeyedState


class Deadband(Operator):
    """Values are compared with the last that were written, so a slow drift is reported too."""

    is_read_only_in_queries = True

    def __init__(self, bands: Mapping[str, float], heartbeat: int | None) -> None:
        """`heartbeat` is in milliseconds of the records' time."""
        self._bands, self._heartbeat = dict(bands), heartbeat

    @property
    def state_name(self) -> str:
        return "deadband"

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if batch.is_query or not batch:
            return batch
        # A reader that holds the last value must learn at once that it is no longer good.
        qualities = [f"{name}_quality" for name in dict.fromkeys([*self._bands, *batch.qualities])]
        bands = self._bands | {name: 0.0 for name in qualities if name not in self._bands}
        columns = [
            (name, band, _comparable(batch, name, name in self._bands)) for name, band in bands.items()
        ]
        times, kept = batch.times, []
        for key, rows in batch.rows_by_key().items():
            written = state.peek(key) if key in state else None
            for row in rows:
                if (
                    not written
                    or self._is_due(written["time"], times[row])
                    or not written["values"].keys() <= bands.keys()  # a quality is good again
                    or _has_moved(written, columns, row)
                ):
                    values = {name: column[row] for name, _, column in columns if column[row] is not None}
                    written = {"time": times[row], "values": values}
                    kept.append(row)
            if kept and kept[-1] in rows:
                state[key] = written
        if not kept or any(column.count(None) == len(batch) for _, _, column in columns[: len(self._bands)]):
            self._check_names(batch)
        return batch.select(sorted(kept))

    def _is_due(self, last: int | None, time: int | None) -> bool:
        if self._heartbeat is None:
            return False
        return last is None or time is None or abs(time - last) >= self._heartbeat

    def _check_names(self, batch: Batch) -> None:
        if not any(batch.rows_with(name) for name in self._bands):
            batch.unusable = f"a sink's deadband names {next(iter(self._bands))!r}, which the records lack"


def _comparable(batch: Batch, name: str, may_be_number: bool) -> list[Any]:
    """Numbers as floats, null as None, and anything else as text. A good quality counts as none."""
    values = batch.raw(name)
    if not may_be_number:
        return [None if value == "good" else value for value in values]
    numbers = batch.numbers([name])[:, 0].tolist()
    return [n if n == n else v if v is None else f"{v!s:.1000}" for n, v in zip(numbers, values, strict=True)]


def _has_moved(written: dict[str, Any], columns: list[tuple[str, float, list[Any]]], row: int) -> bool:
    for name, band, column in columns:
        value, last = column[row], written["values"].get(name)
        if abs(value - last) > band if type(value) is float is type(last) else value != last:
            return True
    return False
