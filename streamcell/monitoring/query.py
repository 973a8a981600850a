"""What a viewer asks for. The page's address and that of /view have the same parameters."""

from collections.abc import Mapping
from typing import NamedTuple, Self

FIRST_ROWS, MOST_ROWS = 25, 1000


class Query(NamedTuple):
    flow: str | None = None
    """Without it, all flows."""
    unit: str | None = None
    search: str = ""
    sort: str = ""
    """One of error, drift, quality and age. Without it, the units that need attention come first."""
    rows: int = FIRST_ROWS
    chart: str = ""
    """The camera's measurement whose history is wanted."""

    @classmethod
    def of(cls, parameters: Mapping[str, str]) -> Self:
        texts = {name: parameters[name] for name in cls._fields if name in parameters}
        rows = texts.pop("rows", "")[:9]
        return cls(**texts, rows=min(int(rows), MOST_ROWS) if rows.isdecimal() else FIRST_ROWS)
