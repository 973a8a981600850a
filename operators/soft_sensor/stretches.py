"""Takes a stretch of many keys' turns in a few kernel calls. Only a label that must be joined needs its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamcell.operators.bundles import direct
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.loop import TURN
from streamcell.operators.learning.state import Call
from streamcell.operators.learning.turns import advance_in_turns
from streamcell.operators.soft_sensor.drift import follow_drift
from streamcell.operators.soft_sensor.join import Waiting
from streamcell.operators.soft_sensor.layouts import LABEL, NO_LABELS, SERVED, Structs, layout
from streamcell.operators.soft_sensor.matching import add_sample
from streamcell.operators.soft_sensor.new_labels import Counts, add_new_labels
from streamcell.operators.soft_sensor.sensor import Books, Samples, Sensor, count_confirmed, rows_of
from streamcell.operators.soft_sensor.tracking import (
    SCHEDULE_WIDTH,
    note_sample,
    note_served,
    schedule,
    track,
)

_NOTE = layout(
    first_row=int,  # the number, in its key, of the turn's first sample
    cold_rows=int,  # how many of its samples have lags that reach back past the key's first
    place=int,  # of that sample in its join
    labels=int,  # where its labels end
)
_NO_SCHEDULE, _NO_OUTCOMES = np.empty((0, SCHEDULE_WIDTH)), np.empty((0, 2))


class _Turns(NamedTuple):
    ends: Structs
    notes: Structs
    books: tuple[Books, ...]
    rules: Structs
    meta: Structs


class _Labels(NamedTuple):
    """One target's, in samples and then as records."""

    values: Floats
    labels: Structs
    served: Structs
    counts: Counts


class Stretch:
    """`edges` give each turn's place among `samples`. A sensor of a fleet may have several turns."""

    def __init__(self, sensors: Sequence[Sensor], edges: Sequence[int], samples: Samples) -> None:
        self._sensors, self._blueprint, self._values = sensors, sensors[0].blueprint, samples.values
        ends, notes = np.zeros(len(sensors), TURN), np.zeros(len(sensors), _NOTE)
        self._rows, notes["first_row"], notes["cold_rows"] = rows_of(sensors, edges, samples)
        ends["samples"] = edges[1:]
        books = tuple([sensor.books for sensor in sensors])
        self._turns = _Turns(ends, notes, books, self._blueprint.rules, samples.meta)

    def learn(self, target: int, answers: Floats, counts: Counts) -> tuple[Structs, list[int]]:
        """Where no label can wait. Fills `answers`, and returns the labels with the turn of each."""
        values, turns = self._values[target], self._turns
        most = len(values) - np.count_nonzero(np.isnan(values))
        found = _Labels(values, np.empty(most, LABEL), np.zeros(len(values), SERVED), counts)
        call = self._call(target, np.empty((most, SCHEDULE_WIDTH)), np.empty((most, 2)), answers)
        labels, own = found.labels[: _find_labels(turns, target, found, call)], []
        if len(labels):
            own = turns.notes["labels"].searchsorted(np.arange(len(labels)), "right").tolist()
        taught = {self._sensors[turn].learners[target] for turn in set(own)}
        held = sum([learner.labels_held for learner in taught])
        self._advance(target, call)
        _track_labels(turns, target, found, call)
        if not own:
            return NO_LABELS, own
        count_confirmed(counts, labels, held - sum([learner.labels_held for learner in taught]))
        return labels, own

    def wait(self, target: int, answers: Floats, places: Sequence[int]) -> None:
        """Where no label comes or waits. The joins have room for the samples, from `places` on."""
        self._turns.notes["place"] = places
        call = self._call(target, _NO_SCHEDULE, _NO_OUTCOMES, answers)
        self._advance(target, call)
        joins = tuple([sensor.join.waiting[target] for sensor in self._sensors])  # type: ignore[union-attr]
        _keep_waiting(self._turns, target, joins, call)

    def _call(self, target: int, due: Floats, outcomes: Floats, answers: Floats) -> Call:
        # Keys from before an edit of the inputs may have wider contexts than new ones.
        models = self._sensors[:1] if self._blueprint.is_shared else self._sensors
        width = max([sensor.learners[target].context_width for sensor in models])
        features, times, doubts, ahead = self._rows.filled()
        return Call(features, np.empty((len(times), width)), due, times, doubts, ahead, answers, outcomes)

    def _advance(self, target: int, call: Call) -> None:
        learners = [sensor.learners[target] for sensor in self._sensors]
        for turn in advance_in_turns(learners, self._turns.ends, call, self._blueprint.is_shared):
            self._sensors[turn].measure()


@direct
def _find_labels(turns: _Turns, target: int, found: _Labels, call: Call) -> int:
    """Writes the labels, the call's schedule, and where each turn's end in both. Returns the number of labels."""
    rules, start, count, entries = turns.rules[target], 0, 0, 0
    for turn in range(len(turns.ends)):
        end, first = turns.ends[turn].samples, count
        count += add_new_labels(
            turns.books[turn].label_states[target], rules, target, found.values, turns.meta, start, end, False,
            found.counts, found.labels[first:],
        )  # fmt: skip
        entries += schedule(
            found.labels[first:count], turns.meta, found.served, rules, 0, call.schedule[entries:]
        )
        turns.notes[turn].labels, turns.ends[turn].entries, start = count, entries, end
    return count


@direct
def _track_labels(turns: _Turns, target: int, found: _Labels, call: Call) -> None:
    rules, start, first, entry = turns.rules[target], 0, 0, 0
    for turn in range(len(turns.ends)):
        books, note, end = turns.books[turn], turns.notes[turn], turns.ends[turn].samples
        labels = found.labels[first : note.labels]
        track(
            books.label_states[target], rules, labels, call.outcomes[entry:], turns.meta, found.served,
            call.answers[start:end], 0, start, note.first_row - start, start + note.cold_rows,
        )  # fmt: skip
        follow_drift(books.drifts[target], books.fleets[target], labels, rules.learns)
        start, first, entry = end, note.labels, turns.ends[turn].entries


@direct
def _keep_waiting(turns: _Turns, target: int, joins: tuple[Waiting, ...], call: Call) -> None:
    rules, start = turns.rules[target], 0
    for turn in range(len(turns.ends)):
        state, note, join = turns.books[turn].label_states[target], turns.notes[turn], joins[turn]
        for sample in range(start, turns.ends[turn].samples):
            row, answer = note.place + sample - start, call.answers[sample]
            state.had_gap = 1
            note_sample(state, rules, turns.meta[sample], answer, sample - start < note.cold_rows)
            note_served(join.served[row], state, answer)
            for column in range(join.contexts.shape[1]):
                join.contexts[row, column] = call.contexts[sample, column]
            if target == 0:
                join.oldest[0] = add_sample(
                    join.samples, join.blocks, join.buckets, rules, join.oldest[0], row, turns.meta[sample]
                )
        start = turns.ends[turn].samples
