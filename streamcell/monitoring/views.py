"""What the live page is told of a flow: its units in order, or one of them.

Histories are kept whether or not anyone looks. Only the engine's event loop may read a task's state, and only between
batches, so a request leaves chores for it and waits a moment.
"""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from streamcell.monitoring.camera_panel import CameraPanel
from streamcell.monitoring.history import MOST_UNITS
from streamcell.monitoring.model_panel import ModelPanel
from streamcell.monitoring.panel import Panel
from streamcell.monitoring.query import Query
from streamcell.monitoring.units import merged
from streamcell.operators.cellular.frame_step import FrameStep
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.flow import Flow
from streamcell.stream.meters import RECENT_LETTERS, Letter
from streamcell.stream.task import Task
from streamcell.stream.values import number_of

log = logging.getLogger("streamcell")

_MOST_FOLLOWED = 8
_CHORE_SECONDS = 0.3
_SECONDS_BETWEEN_SURVEYS = 5.0


class _Survey(NamedTuple):
    """The keys that a task held."""

    time: float
    expired_keys: int
    keys: dict[str, frozenset[str]]
    """By step."""


class FlowView:
    def __init__(self, flow: Flow, engine: asyncio.AbstractEventLoop) -> None:
        self._flow, self._engine = flow, engine
        self._panels: list[Panel] = [
            ModelPanel(each, bool(flow.key)) if isinstance(each, SampleStep) else CameraPanel(each)
            for each in (step.operator for step in flow.steps)
            if isinstance(each, SampleStep | FrameStep)
        ]
        self._followed: tuple[str, ...] = ()
        self._surveys = WeakKeyDictionary[Task, _Survey]()
        self._reconciled: list[float] | None = None
        # The tasks that have chores left, for which key, and who waits.
        self._chores: list[tuple[list[Task], str | None, Future[None]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for panel in self._panels:
                stack.enter_context(panel.watching(self._flow, self._do_chores))
            yield

    async def content(self, query: Query) -> dict[str, Any]:
        flow = self._flow
        content = {
            "key_field": flow.key,
            "is_finite": flow.is_finite,
            "tasks": len(flow.meter.tasks),
            "camera_problem": getattr(getattr(flow.source, "meter", None), "problem", None),
            "dead_letters": list(map(_letter, flow.meter.recent_dead_letters.copy())),
            "tables": [],
            "unit": None,
        }
        if query.flow not in (None, flow.name) or not self._panels:
            return content
        key = (query.unit if query.flow else None) if flow.key else ""
        if key is not None:
            self._followed = (*(each for each in self._followed if each != key), key)[-_MOST_FOLLOWED:]
            for panel in self._panels:
                panel.follow(self._followed)
        done = Future[None]()
        self._engine.call_soon_threadsafe(self._ask, key, done)
        await asyncio.wait([asyncio.wrap_future(done)], timeout=_CHORE_SECONDS)
        try:
            return content | await asyncio.to_thread(self._read, key, query)
        except Exception:
            # A worker that fails to answer its supervisor stops.
            log.exception("the live page cannot show flow %s", flow.name)
            return content | {"has_failed": True}

    def _read(self, key: str | None, query: Query) -> dict[str, Any]:
        self._reconcile()
        now = 1000 * time.time()
        if key is None:
            return {"tables": [table for panel in self._panels for table in panel.tables(query, now)]}
        steps = [panel.unit(key, query, now) for panel in self._panels]
        known = [each["newest"] for step in steps for each in step["outputs"] if each["newest"]]
        unit = {
            "key": key,
            "is_known": bool(known),
            "is_here": any(newest["is_here"] for newest in known),
            "seen": max((newest["seen"] for newest in known if newest["quality"]), default=0),
            "steps": steps,
        }
        return {"unit": unit}

    def _reconcile(self) -> None:
        """While tasks are being dealt out or wait for Kafka, or after the sources' end, the list stays as it was."""
        meter = self._flow.meter
        surveys = [self._surveys.get(task) for task in meter.tasks.copy()]
        if not (meter.is_ready and all(surveys)) or (self._flow.is_finite and not surveys):
            return
        taken = [survey for survey in surveys if survey]
        if (times := [survey.time for survey in taken]) != self._reconciled:
            self._reconciled = times
            for panel in self._panels:
                held = set[str]().union(*(survey.keys[panel.name] for survey in taken))
                panel.reconcile(held, 1000 * min(times, default=time.time()))

    # In the engine's event loop

    def _ask(self, key: str | None, done: Future[None]) -> None:
        self._chores = [*self._chores[1 - _MOST_FOLLOWED :], (self._flow.meter.tasks.copy(), key, done)]
        self._do_chores()

    def _do_chores(self) -> None:
        if not self._chores:
            return
        for tasks, key, done in self._chores:
            for task in [task for task in tasks if task.busy_since is None]:
                tasks.remove(task)
                try:
                    if task in self._flow.meter.tasks:
                        self._visit(task, key)
                except Exception:
                    # The page must never be what stops a flow.
                    log.exception("the live page cannot read the state of %s", task)
            if not tasks:
                done.set_result(None)
        self._chores = [chore for chore in self._chores if chore[0]]

    def _visit(self, task: Task, key: str | None) -> None:
        last, now, expired = self._surveys.get(task), time.time(), self._flow.meter.expired_keys
        if not last or (last.expired_keys != expired and now > last.time + _SECONDS_BETWEEN_SURVEYS):
            keys = {panel.name: _keys_of(task, panel.name) for panel in self._panels}
            self._surveys[task] = _Survey(now, expired, keys)
        for panel in self._panels if key is not None else ():
            panel.describe(key or "", task.states[panel.name])


def combined(views: Sequence[dict[str, Any] | None], parameters: Mapping[str, str]) -> dict[str, Any]:
    """One view from those of several workers. None stands for a worker that has not answered."""
    answers, query, flows = [view["flows"] for view in views if view], Query.of(parameters), {}
    for name in dict.fromkeys(name for answer in answers for name in answer):
        own = [answer[name] for answer in answers if name in answer]
        letters = sorted(
            (letter for flow in own for letter in flow["dead_letters"]), key=lambda each: each["seen"]
        )
        flows[name] = max(own, key=_claim) | {
            "tasks": sum(flow["tasks"] for flow in own),
            "tables": [
                merged(list(each), query) for each in zip(*(flow["tables"] for flow in own), strict=False)
            ],
            "dead_letters": letters[-RECENT_LETTERS:],
        }
    return {"flows": flows, "unanswered": len(views) - len(answers)}


def _claim(flow: dict[str, Any]) -> tuple[Any, ...]:
    """The worker that holds the unit speaks for it; failing that, the one that held it last."""
    unit = flow["unit"] or {}
    return *(unit.get(name, 0) for name in ("is_here", "seen", "is_known")), flow["tasks"]


def _keys_of(task: Task, step: str) -> frozenset[str]:
    return frozenset(key for key in islice(task.states[step].keys(), MOST_UNITS) if key is not None)


def _letter(letter: Letter) -> dict[str, Any]:
    """A damaged file, or a step that sets `_time`, may leave there what JSON cannot hold."""
    texts = {name: getattr(letter, name) for name in ("id", "reason", "place")}
    return {
        name: text and text.encode(errors="backslashreplace").decode() for name, text in texts.items()
    } | {
        "time": number_of(letter.time),
        "seen": letter.seen,
    }
