"""When the kernels are used. As in a tiered JIT, they are loaded in the background once there is work that repays it.

Until then, and for a few messages at a time, records go through the libraries' decoders. The results are the same.
"""

import asyncio
import threading
from contextlib import suppress
from importlib import import_module

from streamcell.stream.threads import abandonable

# Loading from the cache takes as long as the kernels save on some 100,000 messages.
BACKLOG = 100_000
_CACHED_SECONDS = 2.0
_MODULES = ("streamcell.connectors.packed.rows", "streamcell.connectors.packed.record_batches")


class Kernels:
    def __init__(self) -> None:
        self.fewest = 64
        """Fewer messages are handled sooner one by one."""
        self.is_loaded = False
        self._seen = 0
        self._loader: threading.Thread | None = None

    def pay_for(self, messages: int) -> bool:
        """Whether to use them for so many."""
        if messages < self.fewest:
            return False
        self._seen += messages
        if self._seen > BACKLOG:
            self._start()
        return self.is_loaded

    async def prepare_for(self, backlog: int) -> None:
        """A long backlog waits for kernels that are in the cache, but not for the compiler."""
        if backlog > BACKLOG and not self.is_loaded:
            with suppress(TimeoutError):
                await asyncio.wait_for(abandonable(self._start().join), _CACHED_SECONDS)

    def load(self) -> None:
        for module in _MODULES:
            import_module(module)
        self.is_loaded = True

    def _start(self) -> threading.Thread:
        if not self._loader:
            # No daemon, for LLVM does not survive the interpreter's end.
            self._loader = threading.Thread(target=self.load, name="kernels")
            self._loader.start()
        return self._loader


KERNELS = Kernels()
