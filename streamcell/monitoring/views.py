"""What the live page draws of a flow.

`watch` runs in the engine's event loop, between steps. While nobody looks it keeps at most two records a second
of each model, so that a slow plant's page does not open empty, and no picture. `content` runs in the monitor's
thread, and reads only what `watch` has set aside.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

from streamcell.monitoring.camera_panel import CameraPanel
from streamcell.monitoring.model_panel import ModelPanel
from streamcell.operators.cellular.frame_step import FrameStep
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.batch import Batch
from streamcell.stream.flow import Flow

log = logging.getLogger("streamcell")

LOOK_SECONDS = 3.0
"""How long after its last request a viewer is taken to be looking."""
_MOST_FOLLOWED = 8
_MOST_LETTERS = 20


class FlowView:
    def __init__(self, flow: Flow, engine: asyncio.AbstractEventLoop) -> None:
        self._flow = flow
        self._engine = engine
        operators = [step.operator for step in flow.steps]
        self._models = {
            each.state_name: ModelPanel(each) for each in operators if isinstance(each, SampleStep)
        }
        self._cameras = {
            each.state_name: CameraPanel(each) for each in operators if isinstance(each, FrameStep)
        }
        self._looking_until = self._next_description = 0.0
        self._followed: dict[str, float] = {}
        """The keys that viewers have chosen, and until when. It is replaced whole, never changed."""

    def watch(self, step: str, batch: Batch) -> None:
        now = time.monotonic()
        is_seen = now < self._looking_until
        if panel := self._models.get(step):
            if is_seen or now >= panel.rests_until:
                panel.take(batch, self._followed if is_seen else (), now)
            if is_seen and now >= self._next_description:
                self._describe_models()
        elif (camera := self._cameras.get(step)) and batch:
            camera.record = batch.records[-1].copy() if is_seen else None

    async def content(self, key: str | None) -> dict[str, Any]:
        now = time.monotonic()
        self._looking_until = now + LOOK_SECONDS
        keys = sorted({each for panel in self._models.values() for each in panel.keys})
        if self._flow.key is None:
            key = ""
        elif key is None and keys:
            key = keys[0]
        if key is not None:
            others = [(each, until) for each, until in self._followed.items() if until > now and each != key]
            self._followed = dict([*others[1 - _MOST_FOLLOWED :], (key, self._looking_until)])
            # An idle flow calls no watcher.
            self._engine.call_soon_threadsafe(self._describe_models)
        steps = [await asyncio.to_thread(camera.content) for camera in self._cameras.values()]
        steps += [panel.content(key) for panel in self._models.values()]
        return {
            "key_field": self._flow.key if self._models else None,
            "key": key,
            "keys": keys,
            "is_finite": self._flow.is_finite,
            "tasks": len(self._flow.meter.tasks),
            "updated": max((panel.updated(key) for panel in self._models.values()), default=0.0),
            "camera_problem": getattr(getattr(self._flow.source, "meter", None), "problem", None),
            "steps": steps,
            "dead_letters": list(self._flow.meter.recent_dead_letters.copy()),
        }

    def _describe_models(self) -> None:
        # Each try misses the tasks that are in a step, so there are several for each description that is due.
        self._next_description = time.monotonic() + 0.1
        for name, panel in self._models.items():
            states = [task.states[name] for task in self._flow.meter.tasks if task.busy_since is None]
            try:
                panel.describe(self._followed, states)
            except Exception:
                # Looking at a flow must never be what stops it.
                log.exception("the live page cannot show the model of step %s", name)


def combined(views: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of several workers' views, each flow from the worker that has the key, with all keys and dead letters."""
    flows = {}
    for name in dict.fromkeys(name for view in views for name in view):
        own = [view[name] for view in views if name in view]
        flows[name] = max(own, key=lambda flow: (flow["tasks"] > 0, flow["updated"])) | {
            "keys": sorted({key for flow in own for key in flow["keys"]}),
            "dead_letters": [
                letter
                for flow in own
                for letter in flow["dead_letters"][-max(2, _MOST_LETTERS // len(own)) :]
            ],
        }
    return flows
