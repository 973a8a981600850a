"""What a tool gives."""

from collections.abc import Callable, Iterable
from typing import Any

from streamcell.pictures.marks import Mark


class Reading(dict[str, Any]):
    """A tool's values by name, also as attributes. If it found nothing they are None, and `reason` says why."""

    def __init__(
        self, values: dict[str, Any], marks: Callable[[], Iterable[Mark]], reason: str | None = None
    ) -> None:
        super().__init__(values)
        self.marks, self.reason = marks, reason

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"this reading has no {name!r}, but {', '.join(self)}")
        return self[name]

    def __repr__(self) -> str:
        return super().__repr__() + (f" ({self.reason})" if self.reason else "")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self), tuple, self.reason)
