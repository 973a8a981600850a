"""Slow work that runs beside a stream and still gives the same results on every run.

A learner starts a refit at one count of labels and takes its result at a later count, waiting if it must.
So the result depends on the order of the labels, and never on how fast the thread was.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

from threadpoolctl import ThreadpoolController

from streamcell.stream.cpus import available_cpus

Result = TypeVar("Result")
Job = dict[str, Any]

_MOST_THREADS = 4


_blas_lock, _blas_users = threading.Lock(), ExitStack()
_blas_count = 0


@contextmanager
def on_one_thread() -> Iterator[None]:
    """For small matrices, on which BLAS's threads would only spin. Its limit is the whole process's."""
    global _blas_count
    with _blas_lock:
        if not _blas_count:
            _blas_users.enter_context(_blas().limit(limits=1))
        _blas_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_count -= 1
            if not _blas_count:
                _blas_users.close()


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


class Refit(Generic[Result]):
    """One call of `work(job)`, whose result is wanted once `due` labels are learned.

    `job` holds plain values and arrays that nothing changes afterwards, `work` included: a stored refit is
    its job, and is run again on restore. `work` should spend its time in kernels, which release the GIL.
    Without `background` it runs when its result is wanted, which suits work shorter than a thread hop.
    """

    def __init__(self, work: Callable[[Job], Result], job: Job, due: int, background: bool = True) -> None:
        self.job = job
        self.due = due
        self._work = on_one_thread()(work)
        self._background = background
        self._process = os.getpid()
        self._future: Future[Result] | None = (
            _pool(self._process).submit(self._work, job) if background else None
        )

    def result(self) -> Result:
        # A job that is still queued behind other keys' runs here. So does one whose thread a fork lost.
        if self._future is None or self._process != os.getpid() or self._future.cancel():
            return self._work(self.job)
        return self._future.result()

    def state(self) -> dict[str, Any]:
        return {"job": self.job, "due": self.due, "background": self._background}

    @classmethod
    def restore(cls, work: Callable[[Job], Result], state: dict[str, Any]) -> "Refit[Result]":
        """Start the stored job again. The caller validates `state["job"]` first."""
        return cls(work, state["job"], int(state["due"]), bool(state["background"]))


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One pool a process, which leaves a core to the stream where there is more than one."""
    return ThreadPoolExecutor(max(1, min(available_cpus() - 1, _MOST_THREADS)), "streamcell-refit")
