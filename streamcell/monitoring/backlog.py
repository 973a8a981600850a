"""Hands what the engine has done to the histories, many batches at a time."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

log = logging.getLogger("streamcell")

Item = TypeVar("Item")


class Backlog(Generic[Item]):
    """The engine pays an append for each batch. Arrays are written once `limit` is reached, or for a reader."""

    def __init__(self, write: Callable[[list[Item]], None], limit: int) -> None:
        self._write, self._limit = write, limit
        self._items: deque[Item] = deque()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, item: Item, size: int) -> None:
        self._items.append(item)
        self._size += size
        if self._size >= self._limit:
            with self.written():
                pass

    @contextmanager
    def written(self) -> Iterator[None]:
        """Within it, in any thread, the histories hold all that was added before and do not change."""
        with self._lock:
            self._size = 0
            if items := [self._items.popleft() for _ in range(len(self._items))]:
                try:
                    self._write(items)
                except Exception:
                    # The page must never be what stops a flow.
                    log.exception("the live page has lost some of its history")
            yield
