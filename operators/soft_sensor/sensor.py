"""One key's soft sensor, on arrays: lags, the label join, and a learner and a drift chart for each target."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamcell.operators.learning.learner import CONTEXT, Floats, Learner
from streamcell.operators.preparation.history import Features
from streamcell.operators.soft_sensor.categories import Known
from streamcell.operators.soft_sensor.drift import BLANK_DRIFT, BLANK_FLEET, follow_drift
from streamcell.operators.soft_sensor.join import Join
from streamcell.operators.soft_sensor.layouts import (
    BLANK_STATE,
    CONFIRMED,
    HELD,
    SERVED,
    Struct,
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
    track,
    track_unlabelled,
    track_waiting,
)

Result = tuple[Floats, Structs]
"""One target's answers, and its labels that were decided."""

_NOTHING_DUE = np.empty((0, SCHEDULE_WIDTH))
# What the Python objects around a key's arrays take.
_OBJECT_BYTES = 4000


class Blueprint(NamedTuple):
    """What all the sensors of a step have in common."""

    rules: Sequence[Struct]
    features: Features
    waits: bool
    """Whether labels can come after their samples."""
    forecast: tuple[int, ...] = ()

    @property
    def is_simple(self) -> bool:
        """Whether `Sensor.serve` will do for samples without labels."""
        return len(self.rules) == 1 and not (self.forecast and self.features.depth)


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


class _Rows(NamedTuple):
    """As a learner takes them."""

    features: Floats
    times: Floats
    doubts: Any
    ahead: Any

    def part(self, start: int, end: int) -> "_Rows":
        return _Rows(*(None if each is None else each[start:end] for each in self))  # type: ignore[arg-type]


class Sensor:
    __slots__ = (
        "blueprint", "drifts", "fleets", "history", "join", "known", "label_states", "learners", "nbytes", "rows",
        "size",
    )  # fmt: skip

    def __init__(self, blueprint: Blueprint, learners: list[Learner], known: Known) -> None:
        self.blueprint = blueprint
        self.learners = learners
        self.known = known
        self.history = blueprint.features.new_history()
        self.label_states: list[Struct] = list(BLANK_STATE.repeat(len(learners)))
        self.drifts: list[Struct] = list(BLANK_DRIFT.repeat(len(learners)))
        self.fleets: list[Struct] = list(BLANK_FLEET.repeat(len(learners)))
        self.join = Join([learner.context_width for learner in learners]) if blueprint.waits else None
        self.rows = 0
        self._measure()

    def advance(
        self, samples: Samples, arrived: Structs, counts: Sequence[Counts], is_last: bool = False
    ) -> list[Result]:
        """Answer samples, and learn the labels in them and those that arrived among them."""
        join, rules, meta = self.join, self.blueprint.rules, samples.meta
        cold_rows = self.history.rows_lacking if self.history else 0
        rows = self._rows(samples)
        own = [
            new_labels(state, rules[target], target, samples.values[target], meta, bool(join), counts[target])
            for target, state in enumerate(self.label_states)
        ]
        held = [learner.labels_held for learner in self.learners] if join or any(map(len, own)) else []
        if join:
            labels = joined([*own, arrived])
            if len(labels) > max(len(arrived), len(own[0])):
                labels = labels.take(labels["arrival"].argsort(kind="stable"))
            labels = join.take(meta, labels, rules[0], is_last)
            results = [
                self._advance_late(join, target, labels, rows, cold_rows) for target in range(len(own))
            ]
        else:
            results = [self._advance_prompt(*each, meta, rows, cold_rows) for each in enumerate(own)]
        self.rows += len(meta)
        has_grown = join is not None
        for target, (_, labels) in enumerate(results):
            if len(labels):
                follow_drift(self.drifts[target], self.fleets[target], labels, rules[target]["learns"])
                has_grown = True
                if held[target] or HELD in labels["outcome"]:
                    suspects = held[target] + np.count_nonzero(labels["outcome"] == HELD)
                    counts[target][CONFIRMED] += max(0, suspects - self.learners[target].labels_held)
        if has_grown:
            self._measure()
        return results

    def serve(self, inputs: Floats, times: Floats, meta: Structs) -> Floats:
        """`advance` while no label comes or waits. With many keys that is most calls, of a row each."""
        learner, state, rules = self.learners[0], self.label_states[0], self.blueprint.rules[0]
        join, count, cold_rows = self.join, len(inputs), 0
        if self.history:
            cold_rows, inputs = self.history.rows_lacking, self.history.extend(inputs)
        self.rows += count
        if not join:
            answers = learner.advance(inputs, np.empty((count, learner.context_width)), _NOTHING_DUE, times)
            track_unlabelled(state, rules, meta, answers, cold_rows)
            return answers
        if join.end + count > len(join.samples):
            self.nbytes -= join.nbytes
            join.make_room(count)
            self.nbytes += join.nbytes
        start = join.end
        join.end += count
        answers = learner.advance(inputs, join.contexts[0][: join.end], _NOTHING_DUE, times)
        join.oldest = track_waiting(
            state, rules, meta, answers, cold_rows, join.samples, join.served[0], join.blocks, join.buckets,
            join.oldest, start,
        )  # fmt: skip
        return answers

    def query(self, samples: Samples, horizons: Floats) -> list[Floats]:
        """Each target's answers if each row came next and stayed for its horizon. Changes nothing."""
        is_cold = bool(self.history and self.history.rows_lacking)
        features = self.history.suppose(samples.inputs, horizons) if self.history else samples.inputs
        answers = [learner.query(features, horizons) for learner in self.learners]
        for own, state, rules in zip(answers, self.label_states, self.blueprint.rules, strict=True):
            limit_qualities(own, state, rules, samples.meta, is_cold)
        return answers

    def state(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "labels": list(map(as_fields, self.label_states)),
            "drifts": list(map(as_fields, self.drifts)),
            "history": self.history and self.history.state(),
            "join": self.join and self.join.state(),
            **self._model_state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """All but the learners and the categories, which the constructor took."""
        self.rows = int(state["rows"])
        self.history = self.blueprint.features.restore_history(state["history"])
        for records, name in (
            (self.label_states, "labels"),
            (self.drifts, "drifts"),
            (self.fleets, "fleets"),
        ):
            for record, fields in zip(records, state[name], strict=True) if name in state else ():
                from_fields(record, fields)
        if self.join:
            self.join.first_row = self.rows
            if state["join"]:
                self.join.restore(state["join"], self.rows)
        self._measure()

    def _model_state(self) -> dict[str, Any]:
        return model_state(self.learners, self.known, self.fleets)

    def _model_size(self) -> tuple[int, int]:
        """Its bytes, and its regions or rules."""
        nbytes = parts = 0
        for learner in self.learners:
            nbytes, parts = nbytes + learner.nbytes, parts + learner.parts
        return nbytes, parts

    def _measure(self) -> None:
        nbytes, parts = self._model_size()
        self.nbytes = nbytes + _OBJECT_BYTES + (self.history.past.nbytes if self.history else 0)
        is_drifting = any([drift["is_drifting"] for drift in self.drifts])  # noqa: C419
        if join := self.join:
            self.nbytes += join.nbytes + join.pending.nbytes
            self.size = Census(parts, join.end - join.oldest, len(join.pending), is_drifting)
        else:
            self.size = Census(parts, 0, 0, is_drifting)

    def _rows(self, samples: Samples) -> _Rows:
        features, times, doubts, ahead = samples.inputs, samples.meta["time"].copy(), None, None
        if self.history and self.blueprint.forecast:
            features, ahead = self.history.extend_ahead(features, self.blueprint.forecast)
        elif self.history:
            features = self.history.extend(features)
        if samples.suspect is not None and samples.suspect.any():
            doubts = np.ascontiguousarray(samples.suspect[:, self.blueprint.features.sources], np.uint8)
        return _Rows(features, times, doubts, ahead)

    def _advance_prompt(
        self, target: int, labels: Structs, meta: Structs, rows: _Rows, cold_rows: int
    ) -> Result:
        learner, rules, served = (
            self.learners[target],
            self.blueprint.rules[target],
            np.zeros(len(meta), SERVED),
        )
        schedule = schedule_of(labels, meta, served, rules, 0) if len(labels) else _NOTHING_DUE
        answers = learner.advance(
            rows.features, np.empty((len(meta), learner.context_width)), schedule, *rows[1:]
        )
        outcomes = learner.outcomes if len(schedule) else _NOTHING_DUE
        track(
            self.label_states[target],
            rules,
            labels,
            outcomes,
            meta,
            served,
            answers,
            0,
            0,
            self.rows,
            cold_rows,
        )
        return answers, labels

    def _advance_late(self, join: Join, target: int, labels: Structs, rows: _Rows, cold_rows: int) -> Result:
        """The learner stops before each label whose samples can be chosen only once they are answered."""
        learner, rules, state = self.learners[target], self.blueprint.rules[target], self.label_states[target]
        samples, served, contexts = join.samples, join.served[target], join.contexts[target]
        count = len(rows.times)
        start = join.end - count

        def advance(labels: Structs, schedule: Floats, contexts: Floats, done: int, until: int) -> Floats:
            part = rows if until - done == count else rows.part(done, until)
            answers = learner.advance(part.features, contexts, schedule, *part[1:])
            outcomes = learner.outcomes if len(schedule) else _NOTHING_DUE
            track(
                state,
                rules,
                labels,
                outcomes,
                samples,
                served,
                answers,
                start,
                done,
                join.first_row,
                cold_rows,
            )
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
                advance(label, schedule, mean_context(label[0], samples, served, contexts, rules), done, done)
            plain, until = (
                labels[first + 1 : stop],
                int(labels[stop]["met"]) // 2 if stop < len(labels) else count,
            )
            schedule = schedule_of(plain, samples, served, rules, done)
            pieces.append(advance(plain, schedule, contexts[: start + until], done, until))
            done = until
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces), labels


def model_state(learners: Sequence[Learner], known: Known, fleets: Sequence[Struct]) -> dict[str, Any]:
    """The part of a sensor's state that the units of a fleet share."""
    return {
        "learners": [learner.state() for learner in learners],
        "categories": known,
        "fleets": list(map(as_fields, fleets)),
    }
