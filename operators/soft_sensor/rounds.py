"""One batch's round of the keys: it gives each sensor its turn, and gathers what they did."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from streamcell.operators.soft_sensor.categories import Categories
from streamcell.operators.soft_sensor.keys import Turns
from streamcell.operators.soft_sensor.layouts import CONFIRMED, Structs
from streamcell.operators.soft_sensor.scores import Decided
from streamcell.operators.soft_sensor.sensor import Samples, Sensor
from streamcell.operators.soft_sensor.stretches import Stretch

_MOST_TURNS = 512


class Round:
    """What it did reaches the meter only once the batch has passed every step."""

    def __init__(
        self, samples: Samples, names: dict[str, Any], encoding: Categories, answer_width: int
    ) -> None:
        """`names` are the samples' categories, which each key encodes in its own way."""
        self._samples, self._names, self._encoding = samples, names, encoding
        targets = range(len(samples.values))
        self.answers = [np.empty((len(samples.meta), answer_width)) for _ in targets]
        self.counts = [np.zeros(CONFIRMED + 1, np.int64) for _ in targets]
        self.decided: list[list[Decided]] = [[] for _ in targets]
        self.labelled: dict[str, Any] = {}
        """For each key that had a label decided, its drift charts."""

    def take(self, turns: Turns, fetch: Callable[[list[str]], list[Sensor]], is_last: bool = False) -> None:
        """`fetch` gives the sensors of as many of the first keys as may be in memory together."""
        done = 0
        while done < len(turns.keys):
            sensors = fetch(turns.keys[done : done + _MOST_TURNS])
            end = done + len(sensors)
            keys, edges = turns.keys[done:end], turns.edges[done : end + 1]
            if self._names:
                self._encode(sensors, edges)
            if sensors[0].join:
                self._take_late(keys, sensors, edges, turns.arrived, is_last)
            else:
                self._take_prompt(keys, sensors, edges)
            done = end

    def _encode(self, sensors: list[Sensor], edges: list[int]) -> None:
        inputs, spans = self._samples.inputs, self._encoding.spans
        for name, values in self._names.items():
            for sensor, start, end in zip(sensors, edges, edges[1:], strict=False):
                self._encoding.encode(inputs[start:end], name, values[start:end], sensor.known)
            rows = slice(edges[0], edges[-1])
            self._samples.meta["has_gap"][rows] |= np.isnan(inputs[rows, spans[name].start])

    def _stretch(self, sensors: list[Sensor], edges: list[int]) -> Stretch:
        start = edges[0]
        own = [edge - start for edge in edges] if start else edges
        return Stretch(sensors, own, self._samples.part(start, edges[-1]))

    def _take_prompt(self, keys: list[str], sensors: list[Sensor], edges: list[int]) -> None:
        stretch = self._stretch(sensors, edges)
        for target, answers in enumerate(self.answers):
            labels, turns = stretch.learn(target, answers[edges[0] : edges[-1]], self.counts[target])
            if turns:
                self.decided[target].append(Decided([keys[turn] for turn in turns], edges[0], labels))
                self.labelled |= {keys[turn]: sensors[turn].drifts for turn in dict.fromkeys(turns)}

    def _take_late(
        self, keys: list[str], sensors: list[Sensor], edges: list[int], arrived: Structs, is_last: bool
    ) -> None:
        first, labels_before = 0, self._labels_before
        places: list[int] = []
        for turn, sensor in enumerate(sensors):
            join, start, end = sensor.join, edges[turn], edges[turn + 1]
            assert join
            is_quiet = not (len(arrived) or len(join.pending)) and labels_before[start] == labels_before[end]
            is_full = join.end + end - start > len(join.samples)
            # Making room moves a join's rows, so those that it was promised must be in it first.
            if not is_quiet or (is_full and sensor in sensors[first:turn]):
                self._wait(sensors[first:turn], edges[first : turn + 1], places)
                first, places = turn + (not is_quiet), []
            if not is_quiet:
                self._join(keys[turn], sensor, start, end, arrived, is_last)
                continue
            if is_full:
                join.make_room(end - start)
                sensor.measure()
            places.append(join.end)
            join.end += end - start
        self._wait(sensors[first:], edges[first:], places)

    @cached_property
    def _labels_before(self) -> list[int]:
        return [0, *np.cumsum(~np.isnan(self._samples.values).all(axis=0)).tolist()]

    def _wait(self, sensors: list[Sensor], edges: list[int], places: list[int]) -> None:
        if sensors:
            stretch = self._stretch(sensors, edges)
            for target, answers in enumerate(self.answers):
                stretch.wait(target, answers[edges[0] : edges[-1]], places)

    def _join(self, key: str, sensor: Sensor, start: int, end: int, arrived: Structs, is_last: bool) -> None:
        results = sensor.advance(self._samples.part(start, end), arrived, self.counts, is_last)
        for target, (answers, labels) in enumerate(results):
            self.answers[target][start:end] = answers
            if len(labels):
                self.decided[target].append(Decided([key] * len(labels), start, labels))
                self.labelled[key] = sensor.drifts
