"""Reads what a sample step needs from a batch, as arrays."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from streamcell.operators.learning.learner import LARGEST_NUMBER, Floats, is_finite
from streamcell.operators.soft_sensor.join import NO_CLAIMS, id_numbers, new_claims
from streamcell.operators.soft_sensor.labels import (
    DEAD_TIME,
    FACTS_WIDTH,
    FREEZE,
    HIGHEST,
    ID,
    LOWEST,
    MARK,
    MAX_WAIT,
    SAMPLED_AT,
    TIME,
    TOLERANCE,
    WINDOW,
)
from streamcell.operators.soft_sensor.matching import AT_TIME, WITH_ID
from streamcell.operators.soft_sensor.meter import NOT_A_NUMBER, OUT_OF_RANGE, SampleMeter
from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.stream.batch import Batch
from streamcell.stream.errors import InputError
from streamcell.stream.flow import FlowInput
from streamcell.stream.validity import Validity
from streamcell.stream.values import floats_of, number_of, why_no_number

log = logging.getLogger("streamcell")

_NEVER = -(2**62)
_FALSE = frozenset(("", "false", "no", "off", "n", "f"))
_SECONDS_BETWEEN_WARNINGS = 60.0


class Columns(Protocol):
    def __len__(self) -> int: ...

    def raw(self, name: str) -> list[Any]: ...


class Reader:
    def __init__(
        self,
        step: SampleSettings,
        meter: SampleMeter,
        title: str,
        labels: FlowInput | None,
        validity: Validity,
    ) -> None:
        self._step = step
        self._meter = meter
        self._warned: dict[str, float] = {}
        self.title = title
        self.labels = labels
        self._validity = validity
        self.sample_id = (self.labels.sample_id or self.labels.id) if self.labels else None
        is_shifted = bool(step.dead_time or step.window or step.sampled_at)
        self.rules = [rules.copy() for rules in step.rules]
        if not (labels or step.sampled_at):
            # Every label comes in a row, so only the rows that it can reach back to need wait.
            for rules in self.rules:
                reach = rules[DEAD_TIME] + rules[WINDOW] + rules[TOLERANCE]
                rules[MAX_WAIT] = min(rules[MAX_WAIT], 2 * reach)
        self.waits = is_shifted or self.labels is not None
        """Whether labels can come after their samples."""
        self.needs_time = (
            is_shifted or step.max_label_age is not None or bool(self.labels and not self.sample_id)
        )

    def numbers(self, batch: Batch, names: Sequence[str]) -> Floats:
        return batch.numbers(names)

    def targets(self, batch: Batch, is_replay: bool) -> Floats:
        """A row for each target. Text that is no number is counted."""
        labels = np.empty((len(self._step.targets), len(batch)))
        for target, name in enumerate(self._step.targets):
            column = batch.raw(name)
            empty = column.count(None)
            labels[target] = np.nan if empty == len(column) else self._step.label_numbers(column)
            if empty < len(column) and not is_replay and np.count_nonzero(np.isnan(labels[target])) > empty:
                rows = [
                    row
                    for row in np.flatnonzero(np.isnan(labels[target])).tolist()
                    if column[row] not in (None, "")
                ]
                self._meter.targets[target].label_counts[NOT_A_NUMBER] += len(rows)
                for record in (batch.records[row] for row in rows[:1]):
                    self.warn(name, f"ignores the label in {record['_id']}: {why_no_number(record, name)}")
        self._validity.rule_out(labels.T, batch.raw, self._step.targets)
        return labels

    def facts(self, batch: Columns) -> Floats:
        step = self._step
        facts = np.empty((len(batch), FACTS_WIDTH))
        facts.fill(np.nan)
        if self.waits or self.needs_time:
            facts[:, TIME] = floats_of(batch.raw("_time"))
        if self.sample_id:
            facts[:, ID] = id_numbers(batch.raw(self.sample_id))
        if step.freeze_if:
            facts[:, FREEZE] = truths(batch.raw(step.freeze_if))
        if step.new_if:
            facts[:, MARK] = truths(batch.raw(step.new_if))
        if step.new_if_changed:
            facts[:, MARK] = id_numbers(batch.raw(step.new_if_changed))
        if step.sampled_at:
            facts[:, MARK] = facts[:, SAMPLED_AT] = self._sampling_times(batch)
        return facts

    def claims(self, batch: Batch) -> tuple[Floats, list[str]]:
        """The claims of the labels that came among a batch's samples, in order, and the key of each.

        A label that cannot say which sample it is for goes to the dead letters.
        """
        if not (batch.labels and self.labels):
            return NO_CLAIMS, []
        labels, feed, rules = batch.labels, self.labels, self.rules
        times = floats_of(labels.raw("_time"))
        where = id_numbers(labels.raw(feed.id)) if feed.id else times - rules[0][DEAD_TIME]
        if (is_lost := np.isnan(where)).any():
            reason = (
                f"the label's id field {feed.id!r} is missing or empty"
                if feed.id
                else "the label has no time; set `time` or `id` in the flow's labels"
            )
            batch.labels = labels.reject(dict.fromkeys(np.flatnonzero(is_lost).tolist(), reason))
            batch.labels_due = batch.labels_due[~is_lost]
            return self.claims(batch)
        values = self.targets(labels, batch.is_replay)
        is_usable = is_finite(values)
        for target, meter in enumerate(self._meter.targets):
            is_within = (rules[target][LOWEST] <= values[target]) & (values[target] <= rules[target][HIGHEST])
            if not batch.is_replay:
                meter.label_counts[NOT_A_NUMBER] += np.count_nonzero(np.abs(values[target]) > LARGEST_NUMBER)
                meter.label_counts[OUT_OF_RANGE] += np.count_nonzero(is_usable[target] & ~is_within)
            is_usable[target] &= is_within
        rows, targets = np.nonzero(is_usable.T)
        claims = new_claims(
            batch.labels_due[rows],
            WITH_ID if feed.id else AT_TIME,
            where[rows],
            targets,
            values[targets, rows],
            (times if feed.id else where)[rows] + rules[0][MAX_WAIT],
        )
        return claims, [labels.keys[row] for row in rows.tolist()]

    def warn(self, topic: str, message: str) -> None:
        """At most once a minute on each topic."""
        if time.monotonic() - self._warned.get(topic, -math.inf) > _SECONDS_BETWEEN_WARNINGS:
            self._warned[topic] = time.monotonic()
            log.warning("%s %s", self.title, message)

    def _sampling_times(self, batch: Columns) -> Floats:
        """Long ago where a row gives none, so that its label is not taken for the row's own."""
        field = self._step.sampled_at
        assert field
        given = batch.raw(field.field)
        times = field.milliseconds(given, batch.raw(field.clock) if field.clock else None)
        for row, instant in enumerate(times):
            if isinstance(instant, InputError):
                times[row] = _NEVER
                if given[row] not in (None, ""):
                    self.warn("sampled_at", f"ignores a label: {instant}")
        return np.array(times, np.float64)


def truths(values: list[Any]) -> Floats:
    """1 for each value that is set: anything but null, zero, false, and text such as "", "no" or "off"."""
    try:
        known = {value: _is_set(value) for value in set(values)}
        answers: Iterator[bool] = map(known.__getitem__, values)
    except TypeError:
        answers = map(_is_set, values)
    return np.fromiter(answers, np.float64, len(values))


def _is_set(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in _FALSE and number_of(value) != 0
    return bool(value) and value == value
