"""One of a thing for a whole worker, open while any part of the worker uses it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from streamcell.connectors.kafka.settings import Kafka

Thing = TypeVar("Thing")
Opener = Callable[[Kafka], AbstractAsyncContextManager[Thing]]


@dataclass
class _Slot:
    users: int = 0
    thing: Any = None
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)


def shared(open_one: Opener[Thing]) -> Opener[Thing]:
    slots: dict[tuple[asyncio.AbstractEventLoop, Kafka], _Slot] = {}

    @asynccontextmanager
    async def open_shared(kafka: Kafka) -> AsyncIterator[Thing]:
        name = asyncio.get_running_loop(), kafka
        slot = slots.setdefault(name, _Slot())
        slot.users += 1
        try:
            async with slot.opening:
                if slot.thing is None:
                    slot.thing = await slot.stack.enter_async_context(open_one(kafka))
            yield slot.thing
        finally:
            slot.users -= 1
            if not slot.users:
                await slots.pop(name).stack.aclose()

    return open_shared
