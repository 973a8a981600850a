"""What every model step does with a batch: it gives each key's soft sensor its turn, and reports on the labels."""

import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import ANSWER_WIDTH, DEVIATION, QUALITY, Floats
from streamcell.operators.soft_sensor.answers import AnswerWriter, Written
from streamcell.operators.soft_sensor.config_warnings import Watch
from streamcell.operators.soft_sensor.keys import GivenUp, KeyGroups, Turns, turns_by_key, turns_in_order
from streamcell.operators.soft_sensor.layouts import (
    BLANK_SAMPLE,
    CONFIRMED,
    NO_LABELS,
    NO_MODEL,
    UNMATCHED,
    joined,
)
from streamcell.operators.soft_sensor.meter import SampleMeter, Served, TargetMeter
from streamcell.operators.soft_sensor.rounds import Round
from streamcell.operators.soft_sensor.scores import score_records
from streamcell.operators.soft_sensor.sensor import Samples, Sensor
from streamcell.operators.soft_sensor.stored import StoredSensors
from streamcell.operators.soft_sensor.warm_up import warm_up_sensor
from streamcell.stream.batch import Batch
from streamcell.stream.contracts import Reading
from streamcell.stream.durations import spelled
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow, FlowInput
from streamcell.stream.quality import QUALITY_NAMES
from streamcell.stream.settings import settings
from streamcell.stream.state import KeyedState
from streamcell.stream.threads import off_loop

log = logging.getLogger("streamcell")

HORIZON = "horizon"
"""A query's field: for how many more rows its inputs stay as they are."""

# From about here a batch's arithmetic takes longer than the hop to a thread and back.
_OFF_LOOP_ROWS = 128
# A small batch may wait for a refit. Slow batches make the next ones smaller, and must not starve the heartbeats.
_SLOW_SECONDS, _WARY_SECONDS = 0.05, 30.0
_NOTHING = Written(np.empty((0, 1)), np.empty((0, ANSWER_WIDTH)), np.empty(0, np.intp), {})


@settings
class SampleStep(StoredSensors):
    side_outputs = ("scores",)
    is_read_only_in_queries = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.meter = SampleMeter(list(map(TargetMeter, self.targets, self.outputs)))
        self.is_silent = False
        """Adds no fields: for a model that runs only to be compared with another."""
        self._watch = Watch(self, None, ())
        self._writer = AnswerWriter(self)
        self._leap: float | None = None
        self._is_slow_until = 0.0

    @property
    def answer_width(self) -> int:
        return ANSWER_WIDTH

    @property
    def estimates_label(self) -> bool:
        """Whether the value can be compared with the label. A latent feature cannot."""
        return True

    def details(self, output: str, answers: Floats) -> dict[str, Any]:
        """The fields beside the value, its quality and the reason, as columns."""
        return {f"{output}_std": answers[:, DEVIATION]}

    def review(self, key: str, sensor: Sensor) -> None:
        """Called after a batch with labels, for one of the keys that had some."""

    # The step in its flow

    @property
    def one_task(self) -> bool:
        return self.is_shared

    @property
    def watermark_leap(self) -> float | None:
        return self._leap

    @property
    def added_fields(self) -> Sequence[str]:
        nothing = np.empty((0, self.answer_width))
        return [
            name
            for output in (() if self.is_silent else self.outputs)
            for name in (output, *self.details(output, nothing), f"{output}_quality", f"{output}_reason")
        ]

    def attach(self, flow: Flow) -> None:
        steps = [step.operator for step in flow.steps]
        place, read = steps.index(self), {*self.inputs, *self.targets}
        if early := [name for step in steps[place:] for name in step.added_fields if name in read]:
            raise InputError(
                f"step {self.state_name} reads {early[0]!r} before it is made; reorder the steps"
            )
        if self.is_shared and not flow.key:
            raise InputError(
                f"step {self.state_name} has `share`, so the flow needs a `key` that names the units"
            )
        if self.delay and flow.labels:
            raise InputError(
                f"step {self.state_name} has a `delay`, which is for labels in the samples; leave it out"
            )
        self._lay_out(f"step {self.state_name} of flow {flow.name}", flow.labels)
        # An earlier step, such as `assemble`, may need a wrong clock to be noticed much sooner. That suits this one.
        if self._reader.waits_by_time and not any(step.watermark_leap for step in steps[:place]):
            self._leap = float(self._reader.rules[0]["max_wait"])
        flags = [flag for name in self.inputs if (flag := flow.validity.flag_of(name))]
        # Only some inputs may have a flag. A pattern that fits none is a mistake.
        self._watch = Watch(self, flow, [*self._controls(), *(flags if len(set(flags)) == 1 else ())])

    def fields_read(self, flow: Flow, feed: FlowInput) -> Reading:
        required, optional = list(self.inputs), list(self.targets)
        if feed.role == "labels":
            required = [feed.id] if feed.id else []
        elif feed.role == "queries":
            optional = [HORIZON]
        else:
            required += self._controls()
            if self.learn and not flow.labels and not self.starts_trained:
                required += self.targets
        flags = [flow.quality.flag_of(name) for name in (*required, *optional)] if flow.quality else []
        return Reading(required, [*optional, *filter(None, flags)], self.added_fields)

    @property
    def has_label_source(self) -> bool:
        return self._reader.labels_feed is not None

    @property
    def joins_by_id(self) -> bool:
        return self._reader.sample_id is not None

    @property
    def starts_trained(self) -> bool:
        return False

    def _controls(self) -> list[str]:
        sampled_at = self.sampled_at.field if self.sampled_at else None
        names = (self._reader.sample_id, self.freeze_if, self.new_if, self.new_if_changed, sampled_at)
        return [name for name in names if name]

    def warm_up(self) -> None:
        warm_up_sensor(self._blueprint, self.encoding, bool(self._reader.sample_id))

    def on_expiry(self, key: str, state: KeyedState) -> None:
        self.meter.drifting.get(state, set()).discard(key)

    # Batches

    async def process(self, batch: Batch, state: KeyedState) -> Batch:
        if not (batch or batch.labels):
            return batch
        if not (self._watch.is_done or batch.is_query or batch.is_replay or self.is_silent):
            for notice in self._watch.notices(batch):
                log.warning("%s %s", self._reader.title, notice)
        work = self._query if batch.is_query else self._advance
        rows, start = len(batch) + len(batch.labels_due), time.monotonic()
        if rows < _OFF_LOOP_ROWS and start > self._is_slow_until and not batch.is_replay:
            work(batch, state)
        else:
            await off_loop(work, batch, state)
        if (now := time.monotonic()) - start > _SLOW_SECONDS:
            self._is_slow_until = now + _WARY_SECONDS
        return batch

    def finish(self, state: KeyedState) -> Batch | None:
        """The labels that waited only for further rows, of their `delay` or of their lot, need wait no longer."""
        if not (self.delay or self._reader.sample_id):
            return None
        keys = sorted(
            key for key in state if key is not None and self.sensor_in(state, key).size.early_labels
        )
        nothing = Samples(
            np.empty((0, len(self.encoding.owners))), np.empty((len(self.targets), 0)), BLANK_SAMPLE[:0]
        )
        batch, done = Batch.of([]), Round(nothing, {}, self.encoding, self.answer_width)
        done.take(Turns(keys, [0] * (len(keys) + 1)), partial(self._fetch, state), is_last=True)
        self._send_scores(batch, done, None)
        self._count(done, [], [], np.empty(0), self._note_drift(done, state))
        return batch

    def _query(self, batch: Batch, state: KeyedState) -> None:
        groups, samples = KeyGroups(batch.keys), self._reader.samples(batch)
        samples = Samples(groups.gathered(samples.inputs), samples.values, groups.gathered(samples.meta))
        names = {name: groups.gathered(values) for name, values in self._reader.categories(batch).items()}
        horizons, parts = groups.gathered(np.nan_to_num(batch.numbers([HORIZON])[:, 0]).clip(0, 1e9)), []
        for key, (start, end) in groups.spans.items():
            sensor = self.sensor_in(state, key)
            for name, values in names.items():
                for row in range(start, end):
                    known = {name: list(sensor.known.get(name, ()))}
                    self.encoding.encode(samples.inputs[row : row + 1], name, values[row : row + 1], known)
            parts.append(sensor.query(samples.part(start, end), horizons[start:end]))
        self._write(batch, groups, samples, [np.concatenate(own) for own in zip(*parts, strict=True)])

    def _advance(self, batch: Batch, state: KeyedState) -> None:
        reader, limit = self._reader, self.max_waiting
        samples, names, (labels, label_keys) = (
            reader.samples(batch),
            reader.categories(batch),
            reader.labels(batch),
        )
        if self.needs_time and batch and batch.times[-1] is None:
            batch.unusable = (
                f"step {self.state_name} works by time, and the record has none; set the flow's `time`"
            )
        groups = KeyGroups([] if self.is_shared else batch.keys)
        if groups.order is not None:
            inputs, values, meta, suspect = samples
            suspect = suspect if suspect is None else groups.gathered(suspect)
            samples = Samples(
                groups.gathered(inputs), groups.gathered(values, 1), groups.gathered(meta), suspect
            )
            names = {name: groups.gathered(values) for name, values in names.items()}
        given_up: GivenUp = []
        if self.is_shared:
            turns = turns_in_order(batch.keys, labels, label_keys, state, limit, given_up)
        else:
            turns = turns_by_key(groups, labels, label_keys, state, limit, given_up)
        done, fetch = Round(samples, names, self.encoding, self.answer_width), partial(self._fetch, state)
        for each in turns:
            done.take(each, fetch)
        for _, label in given_up:
            done.counts[label["target"][0]][NO_MODEL] += 1
        written, begin_to_drift = (
            self._write(batch, groups, samples, done.answers),
            self._note_drift(done, state),
        )
        if not batch.is_replay:
            self._send_scores(batch, done, groups)
            times = groups.scattered(samples.meta["time"])
            batch.on_success(partial(self._count, done, written, batch.keys, times, begin_to_drift))
            for keys, *_ in done.decided[0][-1:]:
                self.review(keys[-1], self.sensor_in(state, keys[-1]))

    @property
    def needs_time(self) -> bool:
        return self._reader.needs_time

    def _note_drift(self, done: Round, state: KeyedState) -> list[str]:
        """Returns the keys that have begun to drift."""
        if not done.labelled:
            return []
        known = self.meter.drifting.setdefault(state, set())
        drifting = [key for key, drifts in done.labelled.items() if True in drifts["is_drifting"].tolist()]
        new = [key for key in drifting if key not in known]
        known.difference_update(done.labelled.keys() - drifting)
        known.update(new)
        return new

    def _write(
        self, batch: Batch, groups: KeyGroups, samples: Samples, answers: list[Floats]
    ) -> list[Written]:
        if not batch:
            return []
        inputs, answers = groups.scattered(samples.inputs), list(map(groups.scattered, answers))
        if self.is_silent:
            return [Written(inputs, own, own[:, QUALITY].astype(np.intp), {}) for own in answers]
        return [
            self._writer.write(batch, output, inputs, own, self.details(output, own))
            for output, own in zip(self.outputs, answers, strict=True)
        ]

    def _send_scores(self, batch: Batch, done: Round, groups: KeyGroups | None) -> None:
        if self.scores and (decided := [each for own in done.decided for each in own]):
            batch.send(
                "scores", *score_records(batch, decided, self.targets, groups.batch_rows if groups else None)
            )

    def _count(
        self, done: Round, written: list[Written], keys: list[str], times: Floats, begin_to_drift: list[str]
    ) -> None:
        written = written or [_NOTHING] * len(done.counts)
        for meter, own, counts, decided in zip(
            self.meter.targets, written, done.counts, done.decided, strict=True
        ):
            meter.quality_counts += np.bincount(own.qualities, minlength=len(QUALITY_NAMES))
            unmatched = meter.label_counts[UNMATCHED]
            meter.label_counts += counts[:CONFIRMED]
            labels = joined([each.labels for each in decided]) if decided else NO_LABELS
            for watch in meter.watchers:
                watch(Served(keys, times, *own, [key for each in decided for key in each.keys], labels))
            if not decided:
                continue
            meter.count(labels, self.estimates_label)
            meter.confirm(int(counts[CONFIRMED]))
            if meter.label_counts[UNMATCHED] > unmatched:
                self._warn_of_unmatched(meter)
        for key in begin_to_drift:
            whose = f"the offset of {key!r}" if key else "its offset"
            self._reader.warn(f"drift {key}", f"finds that {whose} has moved by more than noise explains")

    def _warn_of_unmatched(self, meter: TargetMeter) -> None:
        how = (
            f"has their id in {self._reader.sample_id!r}"
            if self._reader.sample_id
            else f"lies within the tolerance ({spelled(self.tolerance)}) of their time; check the time zones"
        )
        self._reader.warn(
            "unmatched",
            f"could not join {meter.label_counts[UNMATCHED]:,} label(s) of {meter.target}: no waiting sample {how}. "
            f"Samples wait for max_wait ({spelled(self.max_wait)}), and at most max_waiting ({self.max_waiting:,})",
        )
