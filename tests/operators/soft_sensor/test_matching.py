"""The join's kernels, beside a plain reference that takes one record at a time."""

import math
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from streamcell.operators.learning.learner import QUALITY, VALUE
from streamcell.operators.preparation.history import Features
from streamcell.operators.soft_sensor import layouts
from streamcell.operators.soft_sensor.layouts import (
    AT_TIME,
    BLANK_LABEL,
    BLANK_SAMPLE,
    FROZEN,
    WITH_ID,
    filled,
)
from streamcell.operators.soft_sensor.sensor import Blueprint, Samples, Sensor
from streamcell.stream.quality import STALE
from tests.operators.soft_sensor.kit import Pupil


@dataclass(eq=False)
class Sample:
    time: float
    watermark: float
    id: int
    x: float
    is_frozen: bool
    label: float | None = None


@dataclass
class Label:
    value: float
    kind: int
    where: float
    deadline: float
    serial: int = 0
    is_tried: bool = False


@dataclass
class Reference:
    """The rules as the manual gives them."""

    rules: dict
    samples: list = field(default_factory=list)
    pending: list = field(default_factory=list)
    outcomes: dict = field(default_factory=dict)
    lessons: list = field(default_factory=list)
    labels: int = 0

    def add_sample(self, new):
        self.samples.append(new)
        self.decide_all([label for label in self.pending if label.kind == WITH_ID and label.is_tried])
        wait = self.rules["max_wait"]
        while len(self.samples) > self.rules["max_waiting"] or (
            len(self.samples) > 1
            and min(abs(new.watermark - then) for then in (self.samples[0].watermark, self.samples[0].time))
            > wait
        ):
            del self.samples[0]
        self.decide_all(self.pending)

    def decide_all(self, labels):
        # Labels that the newest sample is not for are learned before it is answered, so they go first.
        decided = [label for label in sorted(labels, key=self.may_be_for_newest) if self.decide(label)]
        self.pending = [label for label in self.pending if label not in decided]

    def may_be_for_newest(self, label):
        if not label.is_tried:
            return True
        if label.kind == WITH_ID and not self.rules["window"]:
            return False
        instant = label.where if label.kind == AT_TIME else self.samples[-2:][0].time
        nearest = min(self.samples, key=lambda sample: abs(sample.time - instant))
        return self.samples[-1] in self.around(instant) or (
            not self.rules["window"] and math.isnan(nearest.x)
        )

    def add_label(self, label):
        label.serial, self.labels = self.labels, self.labels + 1
        if not self.decide(label):
            self.pending.append(label)
        for old in [old for old in self.pending if label.serial - old.serial >= self.rules["max_waiting"]]:
            self.pending.remove(old)
            self.outcomes[old.serial] = "unmatched"

    def decide(self, label):
        samples, was_tried = self.samples, label.is_tried
        if not was_tried and samples and samples[-1].is_frozen:
            return False
        label.is_tried = True
        if label.kind == AT_TIME:
            witnesses = samples[-1:] if was_tried else samples
            if any(0 <= sample.time - label.where <= self.rules["max_wait"] for sample in witnesses):
                return self.finish(label, self.around(label.where))
        else:
            rows = [row for row, sample in enumerate(samples) if sample.id == label.where]
            if rows and not (was_tried and rows[-1] == len(samples) - 1):
                run = [
                    samples[row] for place, row in enumerate(rows) if rows[-1] - row == len(rows) - 1 - place
                ]
                return self.finish(label, self.around(run[-1].time) if self.rules["window"] else run)
        return bool(samples) and samples[-1].watermark > label.deadline and self.finish(label, [])

    def around(self, instant):
        tolerance, window = self.rules["tolerance"], self.rules["window"]
        if window:
            inside = [sample for sample in self.samples if instant - window < sample.time <= instant]
            times = [sample.time for sample in inside]
            return inside if times and max(times) - min(times) + 2 * tolerance >= window / 2 else []
        near = [sample for sample in self.samples if abs(sample.time - instant) <= tolerance]
        return sorted(near, key=lambda sample: (math.isnan(sample.x), abs(sample.time - instant)))[:1]

    def finish(self, label, members):
        outcome = "unmatched"
        if members:
            usable = [sample.x for sample in members if not math.isnan(sample.x)]
            before, members[-1].label = members[-1].label, label.value
            if before == label.value:
                outcome = "repeated"
            elif any(sample.is_frozen for sample in members):
                outcome = "frozen"
            elif usable:
                outcome = "learned" if before is None else "corrected"
                self.lessons.append((round(np.mean(usable), 6), label.value, before))
            else:
                outcome = "bad_input"
        self.outcomes[label.serial] = outcome
        return True


def stream(rng, kind):
    now, watermark, lot, is_frozen, records = 0, -1, 0, False, []
    for _ in range(300):
        now += rng.choice([0, 10, 10, 10, 30]) + 500 * (rng.random() < 0.01)
        watermark = max(watermark, now - rng.choice([0, 10, 20]))
        lot += rng.random() < 0.5
        is_frozen ^= rng.random() < (0.3 if is_frozen else 0.03)
        time = now - rng.choice([0, 0, 0, 25]) + 10**6 * (rng.random() < 0.02)
        x = math.nan if rng.random() < 0.15 else rng.random()
        records.append(Sample(time, watermark, lot % 40, x, is_frozen))
        while rng.random() < 0.35:
            taken = now + rng.randint(-250, 120)
            where = taken if kind == AT_TIME else (lot + rng.randint(-10, 5)) % 40
            records.append(Label(float(rng.randrange(3)), kind, where, taken + 200))
    return records


def joined_by_kernels(records, rules, rng):
    pupil, decided = Pupil(1), []
    own = layouts.blank(layouts.RULES, learns=True, dead_time=0, **rules)[0]
    sensor = Sensor(Blueprint(np.array([own]), Features(["x"], [], [], []), waits=True), [pupil], {})
    while records:
        size = rng.choice([1, 2, 5, 40, 400])
        part, records = records[:size], records[size:]
        samples = [each for each in part if isinstance(each, Sample)]
        labels = [each for each in part if isinstance(each, Label)]
        inputs = np.array([sample.x for sample in samples]).reshape(-1, 1)
        new = filled(
            BLANK_SAMPLE,
            len(samples),
            **{name: [getattr(sample, name) for sample in samples] for name in ("time", "watermark", "id")},
            barred=[FROZEN * sample.is_frozen for sample in samples],
            has_gap=np.isnan(inputs[:, 0]),
        )
        places = [place for place, each in enumerate(part) if isinstance(each, Label)]
        arrived = filled(
            BLANK_LABEL,
            len(labels),
            **{name: [getattr(label, name) for label in labels] for name in ("kind", "where", "deadline")},
            label=[label.value for label in labels],
            arrival=[place - number for number, place in enumerate(places)],
        )
        nothing, counts = np.full((1, len(samples)), np.nan), np.zeros((1, 20), np.int64)
        decided += sensor.advance(Samples(inputs, nothing, new), arrived, counts)[0][1][
            ["serial", "outcome"]
        ].tolist()
    return {serial: layouts.OUTCOME_NAMES[outcome] for serial, outcome in decided}, pupil.lessons


@pytest.mark.parametrize("kind", [AT_TIME, WITH_ID], ids=["time", "id"])
def test_each_label_gets_the_samples_and_the_outcome_that_the_reference_gives(kind):
    seen = set()
    for seed in range(25):
        rng = random.Random(seed)
        rules = {
            "tolerance": rng.choice([4, 30]),
            "window": rng.choice([0, 0, 60]),
            "max_wait": 200,
            "max_waiting": rng.choice([4, 15, 1000]),
        }
        records = stream(rng, kind)
        outcomes, lessons = joined_by_kernels(records, rules, rng)
        reference = Reference(rules)
        for record in records:
            (reference.add_sample if isinstance(record, Sample) else reference.add_label)(record)
        assert outcomes == reference.outcomes, seed
        learned = [(round(x, 6), label, before) for (x,), label, before in lessons]
        assert sorted(learned, key=str) == sorted(reference.lessons, key=str), seed
        seen |= set(outcomes.values())
    assert seen == {"learned", "corrected", "repeated", "frozen", "bad_input", "unmatched"}


def test_what_was_served_beside_each_label_is_what_a_plain_loop_finds():
    """Hold-last, the running mean and staleness, with labels a fixed number of rows late."""
    rng, delay, limit = np.random.default_rng(0), 4, 60
    times = np.cumsum(rng.integers(1, 10, 400)).astype(float)
    values = np.where(rng.random(400) < 0.1, rng.normal(size=400), np.nan)
    rules = {"lowest": -9, "highest": 9, "max_label_age": limit, "max_waiting": delay + 1, "delay": delay}
    own = layouts.blank(layouts.RULES, learns=True, dead_time=0, window=0, newness=layouts.ALWAYS, **rules)[0]
    sensor = Sensor(Blueprint(np.array([own]), Features(["x"], [], [], []), waits=True), [Pupil(1)], {})
    samples = Samples(rng.random((400, 1)), values[None], filled(BLANK_SAMPLE, 400, time=times))
    parts = [
        sensor.advance(samples.part(start, start + 16), layouts.NO_LABELS, np.zeros((1, 20), np.int64))[0]
        for start in range(0, 400, 16)
    ]
    answers, labels = map(np.concatenate, zip(*parts, strict=True))

    rows = np.flatnonzero(~np.isnan(values))
    assert labels["row"].tolist() == rows[rows + delay < 400].tolist()
    for label in labels[3:]:
        known = values[rows[rows + delay < label["row"]]]
        assert (label["held_last"], label["mean"]) == pytest.approx((known[-1], known.mean()))
        assert (label["value"], label["time"]) == (answers[label["row"], VALUE], times[label["row"]])
    later = range(rows[0] + delay + 1, 400)
    is_stale = [times[row] - times[rows[rows + delay < row][-1] + delay] > limit for row in later]
    assert 20 < sum(is_stale) < 300
    assert (answers[later, QUALITY] == STALE).tolist() == is_stale
