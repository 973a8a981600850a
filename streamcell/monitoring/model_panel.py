"""A model step on the live page: each unit's values and labels, what its inputs do, and its rules or regions."""

import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, chain
from typing import Any, cast

import numpy as np

from streamcell.monitoring import history
from streamcell.monitoring.backlog import Backlog
from streamcell.monitoring.history import History
from streamcell.monitoring.panel import Panel
from streamcell.monitoring.query import Query
from streamcell.monitoring.region_map import region_map
from streamcell.monitoring.units import newest_of, past_of
from streamcell.operators.learning.learner import DEVIATION, REASONS, RULE, VALUE, Floats
from streamcell.operators.soft_sensor.layered import LayeredStep
from streamcell.operators.soft_sensor.layouts import joined
from streamcell.operators.soft_sensor.meter import Served
from streamcell.operators.soft_sensor.sensor import Sensor
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.stream.flow import Flow
from streamcell.stream.state import KeyedState

# The backlog counts the numbers that it holds, and so many for each batch and label.
_BACKLOG_NUMBERS, _BATCH_NUMBERS, _LABEL_NUMBERS = 2**17, 256, 24
_DESCRIBE_SECONDS = 1.0
# Describing a model holds up the engine, which gives it no more than this share of its time.
_DESCRIBE_SHARE = 0.01
_MOST_INPUTS = 50

_Taken = tuple[History, float, Served]


class ModelPanel(Panel):
    def __init__(self, step: SampleStep, is_keyed: bool) -> None:
        self._step, self.name, self._is_keyed = step, step.state_name, is_keyed
        self._has_rules = step.type_name == "fuzzy"
        self.histories = {output: History(len(step.encoding.owners)) for output in step.outputs}
        self.backlog = Backlog(self._write, _BACKLOG_NUMBERS * (1 if is_keyed else 8))
        self._descriptions: dict[str, tuple[float, list[dict[str, Any]]]] = {}
        """For each followed key, until when they will do."""

    @contextmanager
    def watching(self, flow: Flow, after_batch: Callable[[], None]) -> Iterator[None]:
        def take(own: History, served: Served) -> None:
            size = served.answers.size + served.inputs.size + _LABEL_NUMBERS * len(served.label_keys)
            self.backlog.add((own, time.time(), served), _BATCH_NUMBERS + size)
            after_batch()

        with ExitStack() as stack:
            for meter in self._step.meter.targets:
                meter.watchers.append(watch := partial(take, self.histories[meter.output]))
                stack.callback(meter.watchers.remove, watch)
            yield

    def follow(self, keys: Collection[str]) -> None:
        for key in self._descriptions.copy().keys() - keys:
            self._descriptions.pop(key, None)

    def listed(self) -> Iterator[tuple[str, str | None]]:
        return zip(self._step.outputs, self._step.targets, strict=True)

    def describe(self, key: str, state: KeyedState) -> None:
        start = time.monotonic()
        if start < self._descriptions.get(key, (0.0,))[0]:
            return
        if (sensor := self._step.sensor_at_hand(state, key)) is not None:
            with self.backlog.written():
                inputs = self._newest_inputs(key)
            start = time.monotonic()
            models = [self._description(sensor, place, inputs) for place in range(len(sensor.learners))]
            pause = max(_DESCRIBE_SECONDS, (time.monotonic() - start) / _DESCRIBE_SHARE)
            self._descriptions[key] = start + pause, models

    def unit(self, key: str, query: Query, now: float) -> dict[str, Any]:
        step, (_, models) = self._step, self._descriptions.get(key, (0.0, []))
        with self.backlog.written():
            inputs = self._newest_inputs(key)
            targets = [
                {
                    "target": target,
                    "output": output,
                    "newest": (newest := newest_of(self.histories[output], key, now)),
                    "past": past_of(self.histories[output], key),
                    "model": models[place] if models else None,
                    "inputs": self._inputs(inputs, (newest or {}).get("reason"), models and models[place]),
                }
                for place, (output, target) in enumerate(self.listed())
            ]
        return {
            "type": step.type_name,
            "name": self.name,
            "input_count": len(step.inputs),
            "outputs": targets,
        }

    def _write(self, taken: list[_Taken]) -> None:
        for own in self.histories.values():
            with_rows = [(seen, served) for whose, seen, served in taken if whose is own and served.keys]
            with_labels = [served for whose, _, served in taken if whose is own and served.label_keys]
            if not self._is_keyed:
                # Most of a fast stream would be overwritten at once.
                sizes = [len(served.keys) for _, served in with_rows]
                first = _first_kept(sizes, history.MOST_VALUES)
                own.skip("", sum(sizes[:first]))
                with_rows = with_rows[first:]
                del with_labels[
                    : _first_kept([len(each.labels) for each in with_labels], history.MOST_LABELS)
                ]
            if with_rows:
                self._write_values(own, *zip(*with_rows, strict=True))
            if with_labels:
                keys = list(chain.from_iterable(served.label_keys for served in with_labels))
                own.add_labels(keys, joined([served.labels for served in with_labels]))

    def _write_values(self, own: History, seen: tuple[float, ...], parts: tuple[Served, ...]) -> None:
        keys: list[str] = []
        reasons: dict[int, str] = {}
        for part in parts:
            if part.reasons:
                reasons |= {len(keys) + row: reason for row, reason in part.reasons.items()}
            keys += part.keys
        times, inputs, answers, qualities = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("times", "inputs", "answers", "qualities")
        )
        values = np.zeros(len(keys), history.VALUE)
        values["time"], values["quality"] = times, qualities
        values["value"], values["deviation"] = answers[:, VALUE], answers[:, DEVIATION]
        values["rule"] = np.fmax(answers[:, RULE], -1) if self._has_rules else -1
        arrivals = (1000 * np.array(seen)).repeat([len(part.keys) for part in parts])
        own.add_values(keys, arrivals, values, reasons, inputs)

    def _newest_inputs(self, key: str) -> Floats:
        """The numeric ones, as a table of one row or none."""
        inputs, spans = next(iter(self.histories.values())).newest_inputs(key), self._step.encoding.spans
        columns = [spans[name].start for name in self._step.numeric_inputs]
        return np.empty((0, len(columns))) if inputs is None else inputs[None, columns]

    def _inputs(self, inputs: Floats, reason: str | None, model: Any) -> list[dict[str, Any]]:
        """Those that are in doubt first, then those that the model uses."""
        values = dict(zip(self._step.numeric_inputs, inputs[0].tolist(), strict=True)) if len(inputs) else {}
        effects = (model and model.get("effects")) or dict.fromkeys(self._step.inputs)
        rows = []
        for name, effect in effects.items():
            value = values.get(name)
            doubt = next((reason for text in REASONS if reason == text.format(input=name) != text), None)
            if value is not None and not np.isfinite(value):
                doubt = "it has no usable number"
            rows.append({"name": name, "value": value, "doubt": doubt, "effect": effect})
        return sorted(rows, key=lambda row: (not row["doubt"], not row["effect"]))[:_MOST_INPUTS]

    def _description(self, sensor: Sensor, place: int, inputs: Floats) -> dict[str, Any]:
        step, learner, drift = self._step, cast(Any, sensor.learners[place]), sensor.drifts[place]
        described = {
            "bytes": learner.nbytes,
            "drift": float(drift["score"]),
            "is_drifting": bool(drift["is_drifting"]),
        }
        if not isinstance(step, LayeredStep):
            return described
        effects = {each.name: each.effect.is_used and each.words() for each in step.effects(sensor, place)}
        described |= {"effects": effects, "offset": float(learner.offset)}
        if not self._has_rules:
            return described | {"map": region_map(learner, step, inputs)}
        names = step.features_with(sensor.known).names if step.categories else step.features
        return described | {"rules": list(map(str, learner.rules(names, step.targets[place])))}


def _first_kept(sizes: list[int], room: int) -> int:
    """The first of some batches that has a row among the last `room`."""
    ends = list(accumulate(sizes))
    return bisect_right(ends, ends[-1] - room) if ends else 0
