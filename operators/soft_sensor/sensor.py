"""One key's soft sensor, on arrays: lags, the label join, and a learner and a drift chart for each target."""

from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.core import NO_AHEAD, NO_DOUBTS
from streamcell.operators.learning.learner import CONTEXT, Floats, Learner
from streamcell.operators.preparation.history import Features
from streamcell.operators.soft_sensor.categories import Known
from streamcell.operators.soft_sensor.drift import BLANK_DRIFT, BLANK_FLEET
from streamcell.operators.soft_sensor.join import Join
from streamcell.operators.soft_sensor.layouts import (
    BLANK_STATE,
    CONFIRMED,
    HELD,
    Structs,
    as_fields,
    from_fields,
    joined,
)
from streamcell.operators.soft_sensor.matching import choose
from streamcell.operators.soft_sensor.meter import Census
from streamcell.operators.soft_sensor.new_labels import Counts, new_labels
from streamcell.operators.soft_sensor.tracking import (
    SCHEDULE_WIDTH,
    limit_qualities,
    mean_context,
    schedule_of,
    track_joined,
)

Result = tuple[Floats, Structs]
"""One target's answers, and its labels that were decided."""

_NOTHING_DUE = np.empty((0, SCHEDULE_WIDTH))
# What the Python objects around a key's arrays take.
_OBJECT_BYTES = 4000


class Blueprint(NamedTuple):
    """What all the sensors of a step have in common."""

    rules: Structs
    features: Features
    waits: bool
    """Whether labels can come after their samples."""
    forecast: tuple[int, ...] = ()
    is_shared: bool = False


class Samples(NamedTuple):
    inputs: Floats
    values: Floats
    """A row for each target, of the labels that the samples carry."""
    meta: Structs
    suspect: NDArray[np.bool_] | None = None
    """The inputs that an earlier step has doubts of."""

    def part(self, start: int, end: int) -> "Samples":
        inputs, values, meta, suspect = self
        suspect = suspect if suspect is None else suspect[start:end]
        return Samples(inputs[start:end], values[:, start:end], meta[start:end], suspect)


class Books(NamedTuple):
    """What one key keeps beside its learners, with a record for each target."""

    label_states: Structs
    drifts: Structs
    fleets: Structs


class Rows(NamedTuple):
    """As a learner takes them."""

    features: Floats
    times: Floats
    doubts: Any
    ahead: Any

    def part(self, start: int, end: int) -> "Rows":
        return Rows(*(None if each is None else each[start:end] for each in self))  # type: ignore[arg-type]

    def filled(self) -> "Rows":
        """With empty arrays for None."""
        features, times, doubts, ahead = self
        return Rows(
            features, times, NO_DOUBTS if doubts is None else doubts, NO_AHEAD if ahead is None else ahead
        )


class Sensor:
    __slots__ = ("blueprint", "books", "history", "join", "known", "learners", "nbytes", "parts", "rows")

    def __init__(
        self, blueprint: Blueprint, learners: list[Learner], known: Known, fleets: Structs | None = None
    ) -> None:
        self.blueprint = blueprint
        self.learners = learners
        self.known = known
        self.history = blueprint.features.new_history()
        count = len(learners)
        fleets = BLANK_FLEET.repeat(count) if fleets is None else fleets
        self.books = Books(BLANK_STATE.repeat(count), BLANK_DRIFT.repeat(count), fleets)
        self.join = Join([learner.context_width for learner in learners]) if blueprint.waits else None
        self.rows = 0
        self.measure()

    @property
    def drifts(self) -> Structs:
        return self.books.drifts

    @property
    def size(self) -> Census:
        join, is_drifting = self.join, True in self.drifts["is_drifting"].tolist()
        waiting, early = (join.end - join.oldest, len(join.pending)) if join else (0, 0)
        return Census(self.parts, waiting, early, is_drifting)

    def advance(
        self, samples: Samples, arrived: Structs, counts: Sequence[Counts], is_last: bool = False
    ) -> list[Result]:
        """Where labels can wait: answer samples, and learn the labels in them and those that arrived among them."""
        join, rules, meta, states = self.join, self.blueprint.rules, samples.meta, self.books.label_states
        assert join
        rows, _, (cold_rows,) = rows_of([self], [0, len(meta)], samples)
        own = [
            new_labels(states[target], rules[target], target, values, meta, counts[target])
            for target, values in enumerate(samples.values)
        ]
        labels = joined([*own, arrived])
        if len(labels) > max(len(arrived), len(own[0])):
            labels = labels.take(labels["arrival"].argsort(kind="stable"))
        labels, results = join.take(meta, labels, rules[0], is_last), []
        for target, learner in enumerate(self.learners):
            held = learner.labels_held
            results.append(self._advance_late(join, target, labels, rows, cold_rows))
            count_confirmed(counts[target], results[-1][1], held - learner.labels_held)
        self.measure()
        return results

    def query(self, samples: Samples, horizons: Floats) -> list[Floats]:
        """Each target's answers if each row came next and stayed for its horizon. Changes nothing."""
        is_cold = bool(self.history and self.history.rows_lacking)
        features = self.history.suppose(samples.inputs, horizons) if self.history else samples.inputs
        answers = [learner.query(features, horizons) for learner in self.learners]
        for own, state, rules in zip(answers, self.books.label_states, self.blueprint.rules, strict=True):
            limit_qualities(own, state, rules, samples.meta, is_cold)
        return answers

    def state(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "labels": list(map(as_fields, self.books.label_states)),
            "drifts": list(map(as_fields, self.drifts)),
            "history": self.history and self.history.state(),
            "join": self.join and self.join.state(),
            **self._model_state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """All but the learners and the categories, which the constructor took."""
        self.rows = int(state["rows"])
        self.history = self.blueprint.features.restore_history(state["history"])
        for records, name in zip(self.books, ("labels", "drifts", "fleets"), strict=True):
            for record, fields in zip(records, state[name], strict=True) if name in state else ():
                from_fields(record, fields)
        if self.join:
            self.join.first_row = self.rows
            if state["join"]:
                self.join.restore(state["join"], self.rows)
        self.measure()

    def _model_state(self) -> dict[str, Any]:
        return model_state(self.learners, self.known, self.books.fleets)

    def _model_size(self) -> tuple[int, int]:
        """Its bytes, and its regions or rules."""
        nbytes = parts = 0
        for learner in self.learners:
            nbytes, parts = nbytes + learner.nbytes, parts + learner.parts
        return nbytes, parts

    def measure(self) -> None:
        nbytes, self.parts = self._model_size()
        self.nbytes = nbytes + _OBJECT_BYTES + (self.history.past.nbytes if self.history else 0)
        if join := self.join:
            self.nbytes += join.nbytes + join.pending.nbytes

    def _advance_late(self, join: Join, target: int, labels: Structs, rows: Rows, cold_rows: int) -> Result:
        """The learner stops before each label whose samples can be chosen only once they are answered."""
        learner, rules = self.learners[target], self.blueprint.rules[target]
        state, drift, fleet = (records[target] for records in self.books)
        samples, served, contexts = join.samples, join.served[target], join.contexts[target]
        count = len(rows.times)
        start = join.end - count

        def advance(labels: Structs, schedule: Floats, contexts: Floats, done: int, until: int) -> Floats:
            part = rows if until - done == count else rows.part(done, until)
            answers = learner.advance(part.features, contexts, schedule, *part[1:])
            outcomes = learner.outcomes if len(schedule) else _NOTHING_DUE
            track_joined(
                state, drift, fleet, rules, labels, outcomes, samples, served, answers, start, done, join.first_row,
                cold_rows,
            )  # fmt: skip
            return answers

        if not len(labels):
            return advance(labels, _NOTHING_DUE, contexts[: join.end], 0, count), labels
        if len(self.learners) > 1:
            labels = labels.compress(labels["target"] == target)
        done, pieces = 0, []
        for first, stop in pairwise([-1, *labels["needs_answers"].nonzero()[0].tolist(), len(labels)]):
            if first >= 0:
                label = labels[first : first + 1]
                choose(label[0], samples, served, join.blocks, rules)
                schedule = schedule_of(label, samples, served, rules, done)
                schedule[:, CONTEXT] = 0
                mean = np.zeros((1, contexts.shape[1]))
                mean_context(label[0], samples, served, contexts, rules, mean[0])
                advance(label, schedule, mean, done, done)
            plain, until = (
                labels[first + 1 : stop],
                int(labels[stop]["met"]) // 2 if stop < len(labels) else count,
            )
            schedule = schedule_of(plain, samples, served, rules, done)
            pieces.append(advance(plain, schedule, contexts[: start + until], done, until))
            done = until
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces), labels


def rows_of(
    sensors: Sequence[Sensor], edges: Sequence[int], samples: Samples
) -> tuple[Rows, list[int], list[int]]:
    """Enter each turn's samples in its sensor's history.

    Also returns, for each turn, its first sample's number in the key, and how many have lags without a history.
    """
    blueprint, features, doubts, ahead = sensors[0].blueprint, samples.inputs, None, None
    first_rows, cold_rows = [], [0] * len(sensors)
    for sensor, count in zip(sensors, map(sub, edges[1:], edges), strict=True):
        first_rows.append(sensor.rows)
        sensor.rows += count
    if blueprint.features.depth:
        features = np.empty((len(features), len(blueprint.features.names)))
        if blueprint.forecast:
            ahead = np.empty((len(features), len(blueprint.forecast), features.shape[1]))
        for turn, sensor in enumerate(sensors):
            history, rows = sensor.history, slice(edges[turn], edges[turn + 1])
            assert history
            cold_rows[turn] = history.rows_lacking
            if ahead is None:
                features[rows] = history.extend(samples.inputs[rows])
            else:
                features[rows], ahead[rows] = history.extend_ahead(samples.inputs[rows], blueprint.forecast)
    if samples.suspect is not None and samples.suspect.any():
        doubts = np.ascontiguousarray(samples.suspect[:, blueprint.features.sources], np.uint8)
    return Rows(features, samples.meta["time"].copy(), doubts, ahead), first_rows, cold_rows


def count_confirmed(counts: Counts, labels: Structs, released: int) -> None:
    """`released` is by how many fewer labels the learners hold than they did before these."""
    if len(labels):
        counts[CONFIRMED] += max(0, released + int(np.count_nonzero(labels["outcome"] == HELD)))


def model_state(learners: Sequence[Learner], known: Known, fleets: Structs) -> dict[str, Any]:
    """The part of a sensor's state that the units of a fleet share."""
    return {
        "learners": [learner.state() for learner in learners],
        "categories": known,
        "fleets": list(map(as_fields, fleets)),
    }
