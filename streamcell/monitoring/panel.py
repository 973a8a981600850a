"""A step's part of the live page."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

from streamcell.monitoring.backlog import Backlog
from streamcell.monitoring.history import History
from streamcell.monitoring.query import Query
from streamcell.monitoring.units import Units
from streamcell.stream.flow import Flow
from streamcell.stream.state import KeyedState


class Panel(ABC):
    """`watching` and `describe` are for the engine's event loop, and the rest for any thread."""

    name: str
    histories: dict[str, History]
    """By output."""
    backlog: Backlog[Any]

    @abstractmethod
    def watching(self, flow: Flow, after_batch: Callable[[], None]) -> AbstractContextManager[None]:
        """Within it, the histories follow the step."""

    @abstractmethod
    def follow(self, keys: Collection[str]) -> None:
        """These are the units that are being looked at."""

    def describe(self, key: str, state: KeyedState) -> None:  # noqa: B027
        """Read what the key's state has to show. No step is running on it."""

    @abstractmethod
    def unit(self, key: str, query: Query, now: float) -> dict[str, Any]: ...

    @abstractmethod
    def listed(self) -> Iterator[tuple[str, str | None]]:
        """The outputs that get a table of units, each with the target whose labels score it."""

    def tables(self, query: Query, now: float) -> list[dict[str, Any]]:
        with self.backlog.written():
            return [
                {"step": self.name, "output": output, "target": target}
                | Units(self.histories[output], now).table(query)
                for output, target in self.listed()
            ]

    def reconcile(self, held: Collection[str], since: float) -> None:
        with self.backlog.written():
            for history in self.histories.values():
                history.reconcile(held, since)
