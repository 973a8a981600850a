"""One key's soft sensor, on arrays: lags, labels and a learner for each target. Steps and backtests drive it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import (
    DUE,
    LABEL,
    QUALITY,
    RECEIPT,
    SCHEDULE_WIDTH,
    SERVED,
    STALE,
    WARMING_UP,
    Floats,
    Learner,
)
from streamcell.operators.preparation.history import History
from streamcell.operators.soft_sensor.join import GIVEN, HOLD, Join, new_claims
from streamcell.operators.soft_sensor.labels import (
    ANSWERED,
    DEAD_TIME,
    EVENT_WIDTH,
    FATE,
    FIRST,
    MAX_WAIT,
    SAMPLED_AT,
    TIME,
    WINDOW,
    Counts,
    follow,
    is_stale,
    new_book,
    sift,
)
from streamcell.operators.soft_sensor.matching import ARRIVAL, AT_TIME, KIND, OF_ROW, WHERE, settle
from streamcell.operators.soft_sensor.meter import HELD, LEARNED, Census

Outcome = tuple[Floats, Floats]
"""One target's answers, and the events of the labels that met their samples."""

_NO_EVENTS = np.empty((0, EVENT_WIDTH))
# What the Python objects around a key's arrays take.
_OBJECT_BYTES = 4000


class Sensor:
    __slots__ = ("books", "history", "join", "learners", "nbytes", "rows", "rules", "size")

    def __init__(
        self, learners: list[Learner], rules: Sequence[Floats], history: History | None, waits: bool
    ) -> None:
        """`waits` says whether labels can come after their samples."""
        self.learners = learners
        self.rules = rules
        self.history = history
        self.books = [new_book() for _ in learners]
        self.join = Join([learner.receipt_width for learner in learners]) if waits else None
        self.rows = 0
        self._measure()

    def advance(
        self, inputs: Floats, labels: Floats, facts: Floats, claims: Floats, counts: Sequence[Counts]
    ) -> list[Outcome]:
        """Answer samples, and learn the labels in them (a row for each target) and those that came among them."""
        cold_rows = 0
        if self.history:
            cold_rows = self.history.rows_lacking
            inputs = self.history.extend(inputs)
        join = self.join
        if join:
            claims = self._with_own_labels(inputs, labels, facts, claims, counts)
            claims = join.take(inputs, facts, claims, self.rules[0])
        outcomes, has_grown = [], join is not None
        for target, learner in enumerate(self.learners):
            book, rules, counted = self.books[target], self.rules[target], counts[target]
            if join:
                events = _NO_EVENTS
                if len(claims):
                    events = settle(claims, target, join.samples, join.notes[target, GIVEN], rules, counted)
                receipts, held_last = join.receipts[target][: join.end], join.notes[target, HOLD]
            else:
                events, schedule = sift(book, rules, labels[target], inputs, facts, counted)
                receipts, held_last = np.empty((len(inputs), learner.receipt_width)), np.empty(len(inputs))
            if len(events):
                has_grown = True
                learned, held = learner.labels_learned, learner.labels_held
            if join:
                answers = self._learn_late(join, target, inputs, events)
            else:
                answers = learner.advance(inputs, receipts, schedule)
            first_row = join.first_row if join else self.rows
            follow(book, rules, events, receipts, held_last, first_row, facts, answers, cold_rows)
            if len(events):
                counted[LEARNED] += learner.labels_learned - learned
                if learner.labels_held > held:
                    counted[HELD] += learner.labels_held - held
            outcomes.append((answers, events))
        self.rows += len(inputs)
        if has_grown:
            self._measure()
        return outcomes

    def query(self, inputs: Floats, horizons: Floats) -> list[Floats]:
        """Each target's answers if each row came next and stayed for its horizon. Changes nothing."""
        is_cold = self.history and self.history.rows_lacking
        if self.history:
            inputs = self.history.suppose(inputs, horizons)
        answers = [learner.query(inputs) for learner in self.learners]
        for own, book, rules in zip(answers, self.books, self.rules, strict=True):
            if is_cold or is_stale(book, rules):
                own[:, QUALITY] = np.maximum(own[:, QUALITY], WARMING_UP if is_cold else STALE)
        return answers

    def state(self) -> dict[str, Any]:
        return {
            "learners": [learner.state() for learner in self.learners],
            "rows": self.rows,
            "books": self.books,
            "history": self.history and self.history.state(),
            "join": self.join and self.join.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """All but the learners and the history, which the constructor took."""
        self.rows = int(state["rows"])
        for book, stored in zip(self.books, state["books"], strict=True):
            book[:] = stored
        if self.join:
            self.join.first_row = self.rows
            if state["join"]:
                self.join.restore(state["join"], self.rows)
        self._measure()

    def _measure(self) -> None:
        self.nbytes = _OBJECT_BYTES + (self.history.past.nbytes if self.history else 0)
        parts = 0
        for learner in self.learners:
            self.nbytes += learner.nbytes
            parts += learner.parts
        self.size = Census(parts)
        if join := self.join:
            self.nbytes += join.nbytes + join.early.nbytes
            self.size = Census(parts, join.end - join.oldest, len(join.early))

    def _with_own_labels(
        self, inputs: Floats, labels: Floats, facts: Floats, claims: Floats, counts: Sequence[Counts]
    ) -> Floats:
        """`claims` and those of the labels that the samples carry, in order of arrival."""
        own = []
        for target, rules in enumerate(self.rules):
            events, _ = sift(self.books[target], rules, labels[target], inputs, facts, counts[target])
            if not len(events):
                continue
            rows = events[:, RECEIPT].astype(np.intp)
            instants = facts[rows, SAMPLED_AT]
            if rules[DEAD_TIME] or rules[WINDOW]:
                instants = np.where(np.isnan(instants), facts[rows, TIME], instants) - rules[DEAD_TIME]
            found = new_claims(rows + 1, OF_ROW, rows, target, events[:, LABEL], instants + rules[MAX_WAIT])
            if (is_timed := ~np.isnan(instants)).any():
                found[is_timed, KIND], found[is_timed, WHERE] = AT_TIME, instants[is_timed]
            own.append(found)
        if not own:
            return claims
        if len(own) == 1 and not len(claims):
            return own[0]
        claims = np.concatenate([*own, claims])
        return claims[np.argsort(claims[:, ARRIVAL], kind="stable")]

    def _learn_late(self, join: Join, target: int, inputs: Floats, events: Floats) -> Floats:
        learner, receipts = self.learners[target], join.receipts[target]
        start = join.end - len(inputs)
        if not len(events):
            return learner.advance(inputs, receipts[: join.end], np.empty((0, SCHEDULE_WIDTH)))
        # A label for several samples needs their mean receipt, so the learner stops for each such label.
        pieces = []
        done = taken = 0
        for stop in [*np.flatnonzero(events[:, FIRST] != events[:, RECEIPT]).tolist(), len(events)]:
            until = int(events[stop, DUE]) if stop < len(events) else len(inputs)
            plain = events[taken:stop]
            schedule = np.ascontiguousarray(plain[plain[:, FATE] == LEARNED, :SCHEDULE_WIDTH])
            schedule[:, DUE] -= done
            pieces.append(learner.advance(inputs[done:until], receipts[: start + until], schedule))
            done, taken = until, stop + 1
            if stop < len(events):
                mean = join.mean_receipt(target, events[stop], self.rules[target])
                events[stop, ANSWERED] = mean[0, SERVED]
                if events[stop, FATE] == LEARNED:
                    schedule = events[stop : stop + 1, :SCHEDULE_WIDTH].copy()
                    schedule[0, DUE] = schedule[0, RECEIPT] = 0
                    learner.advance(inputs[:0], mean, schedule)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
