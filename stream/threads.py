"""Blocking work off the event loop, and ending work that is on it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


async def off_loop(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Run in a thread. A cancelled caller waits for it, so that what it uses is not closed under it."""
    work = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.wait([work])
        raise


async def abandonable(function: Callable[[], Result]) -> Result:
    """Run in a thread that neither a cancelled caller nor the end of the process waits for."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def unless_stopped(work: Awaitable[object], stop: asyncio.Event) -> bool:
    """Whether `work` finished before `stop` was set. If not, it is cancelled."""
    working, stopping = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        has_finished = working.done()
        await cancel_all([working, stopping])
    if not has_finished:
        return False
    working.result()
    return True


async def cancel_all(tasks: Collection[asyncio.Future[Any]]) -> list[Any]:
    """Cancel those still running and wait for them. Returns each one's result or error."""
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)


def is_being_cancelled() -> bool:
    """Users' code can also raise CancelledError for something that it awaited, which is a fault like any other."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())
