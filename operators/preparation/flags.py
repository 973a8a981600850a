"""The quality flags that historians and OPC gateways send beside their values."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field, StrictBool, StrictInt

from streamcell.stream.errors import InputError, shown
from streamcell.stream.settings import FieldName, settings

# "Good", "Good_LocalOverride", "OK (0x0)", and Telegraf's "The operation succeeded. StatusGood (0x0)".
_GOOD_TEXT = re.compile(r"^(good|ok\b|true$)|statusgood")


@settings
class QualityFlags:
    field: FieldName | None = None
    """The flag's field. `{}` in it stands for the name of the value's field."""
    fields: dict[FieldName, FieldName] = Field(default_factory=dict)
    """Values' fields and their flags' fields, where `field` does not give them."""
    good: list[StrictBool | StrictInt | str] | None = None
    """Numbers must be listed: 0 is good in OPC UA and bad in OPC DA."""

    def __post_init__(self) -> None:
        if not (self.field or self.fields):
            raise InputError("name the flags with `field` or `fields`")
        self._good = None if self.good is None else set(map(_text, self.good))

    def flag_of(self, name: str) -> str | None:
        return self.fields.get(name) or (self.field and self.field.replace("{}", name))

    def fault(self, flag: Any) -> str | None:
        """Why a value with this flag is not to be used. A value without a flag is good."""
        if flag is None:
            return None
        text = _text(flag)
        if _GOOD_TEXT.search(text) if self._good is None else text in self._good:
            return None
        hint = " (if that is good, list it in quality.good)" if self._good is None and text.isdigit() else ""
        return f"has the quality flag {shown(flag)}{hint}"

    def bad_rows(self, flags: Sequence[Any]) -> list[int]:
        try:
            bad = {flag for flag in set(flags) if self.fault(flag)}
        except TypeError:  # a list or a table for a flag
            return [row for row, flag in enumerate(flags) if self.fault(flag)]
        return [row for row, flag in enumerate(flags) if flag in bad] if bad else []


def _text(flag: object) -> str:
    return str(int(flag) if isinstance(flag, float) and flag.is_integer() else flag).strip().casefold()
