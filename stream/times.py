"""A record's time field as milliseconds since the epoch."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from stream.errors import InputError
from stream.settings import FieldName, settings


@settings
class TimeField:
    field: FieldName

    def milliseconds(self, values: Sequence[Any]) -> list[int | InputError]:
        """Each value's time, or why it has none."""
        return [self._read(value) for value in values]

    def _read(self, value: Any) -> int | InputError:
        try:
            moment = datetime.fromisoformat(value) if isinstance(value, str) else value
            return round(moment.timestamp() * 1000 if isinstance(moment, datetime) else moment)
        except (TypeError, ValueError, OverflowError):
            return InputError(f"{self.field} is not a time: {value!r:.40}")
