"""Reads what a model step needs from a batch, as arrays."""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import LARGEST_NUMBER, Floats, is_finite
from streamcell.operators.soft_sensor.categories import category_of
from streamcell.operators.soft_sensor.ids import id_numbers
from streamcell.operators.soft_sensor.layouts import (
    AT_TIME,
    BLANK_LABEL,
    BLANK_SAMPLE,
    FROZEN,
    NO_LABELS,
    NOT_A_NUMBER,
    OUT_OF_RANGE,
    PENDING,
    SUSPECT_SAMPLE,
    WITH_ID,
    Structs,
    filled,
)
from streamcell.operators.soft_sensor.sensor import Samples
from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.stream.batch import Batch
from streamcell.stream.errors import InputError
from streamcell.stream.flow import FlowInput
from streamcell.stream.quality import GOOD, SUSPECT
from streamcell.stream.values import floats_of, number_of

log = logging.getLogger("streamcell")

_NEVER = -(2**62)
_FALSE = frozenset(("", "false", "no", "off", "n", "f"))
_SECONDS_BETWEEN_WARNINGS = 60.0


class BatchReader:
    def __init__(self, step: SampleSettings, title: str, labels: FlowInput | None) -> None:
        self._step = step
        self._warned: dict[str, float] = {}
        self.title = title
        self.labels_feed = labels
        self.sample_id = (labels.sample_id or labels.id) if labels else None
        self.rules = [step.rules(target, labels is not None) for target in step.targets]
        self.waits_by_time = step.is_shifted or labels is not None
        self.needs_time = step.is_shifted or step.max_label_age is not None or bool(labels and not labels.id)
        self._numeric_columns = [step.encoding.spans[name].start for name in step.numeric_inputs]

    def samples(self, batch: Batch) -> Samples:
        """The columns of categories are left at zero, for they depend on the key."""
        step, meta = self._step, BLANK_SAMPLE.repeat(len(batch))
        inputs = numbers = np.ascontiguousarray(batch.numbers(step.numeric_inputs))
        if numbers.size and not -LARGEST_NUMBER <= numbers.min() <= numbers.max() <= LARGEST_NUMBER:
            meta["has_gap"] = ~is_finite(numbers).all(axis=1)
        if step.categories:
            inputs = np.zeros((len(batch), len(step.encoding.owners)))
            inputs[:, self._numeric_columns] = numbers
        suspect = self._inherit(batch, inputs, meta)
        if batch.is_query:
            return Samples(inputs, np.empty((0, len(batch))), meta)
        meta["time"] = floats_of(batch.times)
        if self.waits_by_time and len(batch):
            meta["watermark"] = batch.watermarks
        if self.sample_id:
            meta["id"] = id_numbers(batch.raw(self.sample_id))
        if step.freeze_if:
            meta["barred"][truths(batch.raw(step.freeze_if)) > 0] = FROZEN
        if step.new_if:
            meta["marker"] = truths(batch.raw(step.new_if))
        if step.new_if_changed:
            meta["marker"] = id_numbers(batch.raw(step.new_if_changed))
        if step.sampled_at:
            meta["marker"] = meta["sampled_at"] = self._sampling_times(batch)
        return Samples(inputs, self._label_values(batch), meta, suspect)

    def categories(self, batch: Batch) -> dict[str, Any]:
        """For each, an array of its values as text, with None where there is none."""
        columns = {}
        for name in self._step.categories:
            columns[name] = np.array([*map(category_of, batch.raw(name))], object)
            columns[name][list(batch.faults(name))] = None
        return columns

    def labels(self, batch: Batch) -> tuple[Structs, list[str]]:
        """The labels that came among a batch's samples, in order, and the key of each.

        A label that cannot say which sample it is for goes to the dead letters.
        """
        if not (batch.labels and self.labels_feed):
            return NO_LABELS, []
        labels, id_field, rules = batch.labels, self.labels_feed.id, self.rules
        times = floats_of(labels.times)
        where = id_numbers(labels.raw(id_field)) if id_field else times - rules[0]["dead_time"]
        if (is_lost := np.isnan(where)).any():
            reason = (
                f"the label's id field {id_field!r} is missing or empty"
                if id_field
                else "the label has no time; set `time` or `id` in the flow's labels"
            )
            batch.reject_labels(dict.fromkeys(np.flatnonzero(is_lost).tolist(), reason))
            return self.labels(batch)
        values = self._label_values(labels, batch.is_replay).T
        is_within = (values >= [own["lowest"] for own in rules]) & (
            values <= [own["highest"] for own in rules]
        )
        outcomes = np.where(
            np.abs(values) > LARGEST_NUMBER, NOT_A_NUMBER, np.where(is_within, PENDING, OUT_OF_RANGE)
        )
        rows, targets = np.nonzero(~np.isnan(values))
        found = filled(
            BLANK_LABEL,
            len(rows),
            label=values[rows, targets],
            outcome=outcomes[rows, targets],
            target=targets,
            kind=WITH_ID if id_field else AT_TIME,
            where=where[rows],
            time=times[rows],
            deadline=(times if id_field else where)[rows] + rules[0]["max_wait"],
            arrival=batch.labels_due[rows],
            cause=rows,
        )
        return found, [labels.keys[row] for row in rows.tolist()]

    def _label_values(self, batch: Batch, is_replay: bool = False) -> Floats:
        """A row for each target: NaN where there is no label, and infinity for one that is no number."""
        values = np.ascontiguousarray(batch.numbers(self._step.targets).T)
        for own, name in zip(values, self._step.targets, strict=True):
            if self._step.has_named_labels:
                own[:] = self._step.label_numbers(batch.raw(name))
                own[list(batch.faults(name))] = np.nan
            if not (gaps := np.count_nonzero(is_gap := np.isnan(own))):
                continue
            if (given := batch.raw(name)).count(None) < gaps:
                faults = batch.faults(name)
                rows = [
                    r for r in is_gap.nonzero()[0].tolist() if given[r] not in (None, "") and r not in faults
                ]
                own[rows] = np.inf
                if rows and not (is_replay or batch.is_replay):
                    self.warn(
                        name,
                        f"ignores the label in {batch.ids[rows[0]]}: {batch.why_unusable(rows[0], name)}",
                    )
        return values

    def _inherit(self, batch: Batch, inputs: Floats, meta: Structs) -> Any:
        """Note the qualities that earlier steps gave. Returns which inputs are suspect, if any may be."""
        names = [name for name in batch.qualities if name in self._step.encoding.spans]
        if not (names or batch.suspect):
            return None
        suspect, inherited = np.zeros(inputs.shape, bool), meta["inherited"]
        for name in names:
            columns = self._step.encoding.spans[name]
            # A null is for the model to judge, which may not need it.
            given = np.where(np.isnan(inputs[:, columns.start]), GOOD, batch.qualities[name])
            np.maximum(inherited, given, out=inherited, casting="unsafe")
            suspect[:, columns] = (given == SUSPECT)[:, None]
        if rows := list(batch.suspect):
            suspect[rows], inherited[rows] = True, np.maximum(inherited[rows], SUSPECT)
        meta["barred"][suspect.any(axis=1)] = SUSPECT_SAMPLE
        return suspect

    def warn(self, topic: str, message: str) -> None:
        """At most once a minute on each topic."""
        if time.monotonic() - self._warned.get(topic, -math.inf) > _SECONDS_BETWEEN_WARNINGS:
            self._warned[topic] = time.monotonic()
            log.warning("%s %s", self.title, message)

    def _sampling_times(self, batch: Batch) -> Floats:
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
