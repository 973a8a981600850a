"""A learner that only keeps a record of what it is taught, and ways to run steps on records in memory."""

from typing import ClassVar

import numpy as np

from streamcell.connectors.memory import MemorySink, MemorySource
from streamcell.operators.learning import learner
from streamcell.operators.learning.learner import ANSWER_WIDTH, CULPRIT, QUALITY, ROW, VALUE
from streamcell.operators.soft_sensor.step import SampleStep
from streamcell.pipeline import Pipeline
from streamcell.stream.flow import Flow, FlowInput, Step
from streamcell.stream.quality import BAD_INPUT, GOOD, WARMING_UP
from streamcell.stream.settings import settings
from streamcell.stream.times import TimeField

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
INPUTS = 2
START = 1_700_000_000_000 // DAY * DAY


class Pupil:
    """Answers with the sum of its inputs plus a digest of every lesson so far, and of their order."""

    nbytes, parts, labels_held = 100, 1, 0

    def __init__(self, n_inputs, rows=0, digest=0.0, lessons=()):
        self.n_inputs, self.rows, self.digest, self.lessons = n_inputs, rows, digest, list(lessons)
        self.context_width = INPUTS + n_inputs

    def advance(self, inputs, contexts, schedule, times=None, doubts=None, ahead=None):
        assert all(array.flags.c_contiguous for array in (inputs, contexts, schedule, times))
        assert (np.diff(schedule[:, 0], prepend=0, append=len(inputs)) >= 0).all()
        first, answers, outcomes = len(contexts) - len(inputs), np.empty((len(inputs), ANSWER_WIDTH)), []
        for row in range(len(inputs) + 1):
            for _, place, label, replaces, _ in schedule[schedule[:, 0] == row].tolist():
                assert place < first + row, "a label may not come before its sample is answered"
                outcomes.append((self.learn(contexts[int(place)], label, replaces), 0.0))
            if row < len(inputs):
                answers[row] = self.query(inputs[row : row + 1])
                contexts[first + row] = self.rows, answers[row, VALUE], *inputs[row]
                self.rows += 1
        self.outcomes = np.array(outcomes).reshape(-1, 2)
        return answers

    def learn(self, context, label, replaces):
        if not learner.is_finite(context[INPUTS:]).all():
            return learner.IGNORED
        self.lessons.append([context[INPUTS:].tolist(), label, None if np.isnan(replaces) else replaces])
        self.digest = (self.digest * 3 + label + context[ROW] + context[INPUTS:].sum()) % 97
        return learner.LEARNED if np.isnan(replaces) else learner.CORRECTED

    def query(self, inputs, horizons=None):
        answers = np.zeros((len(inputs), ANSWER_WIDTH))
        is_usable = learner.is_finite(inputs).all(axis=1)
        answers[:, [VALUE, CULPRIT]] = np.nan, -1
        answers[:, QUALITY] = np.where(is_usable, GOOD if self.lessons else WARMING_UP, BAD_INPUT)
        if self.lessons:
            answers[is_usable, VALUE] = inputs[is_usable].sum(axis=1) + self.digest
        return answers

    def state(self):
        return {"n_inputs": self.n_inputs, "rows": self.rows, "digest": self.digest, "lessons": self.lessons}


@settings
class PupilStep(SampleStep):
    type_name: ClassVar[str] = "pupil"

    def new_learner(self, target):
        return self.restore_learner(target, {"n_inputs": len(self.features)})

    def restore_learner(self, target, state, columns=None):
        self.latest = Pupil(**state)
        return self.latest

    def details(self, output, answers):
        return {}

    def warm_up(self):
        pass

    @property
    def lessons(self):
        """(inputs, label, the label replaced) of the learner made last."""
        return [tuple(lesson) for lesson in self.latest.lessons]

    @property
    def outcomes(self):
        return {name: count for name, count in self.meter.targets[0].labels.items() if count}


def pupil(**options):
    return PupilStep(**{"inputs": ["x"], "target": "y"} | options)


def source(records, batch_size=1000, crash_at=None):
    """Records arrive at their "at", if they have one."""
    times = [record["at"] for record in records] if records and "at" in records[0] else None
    return MemorySource(records, batch_size, times, crash_at)


def labels(records, batch_size=1000, **options):
    """Joined by the time in "taken", unless an id is given."""
    time = None if "id" in options else TimeField(field="taken", unit="ms")
    return FlowInput(source(records, batch_size), time=time, **options)


def pipeline(steps, samples, state_dir=None, model_megabytes=1024, **options):
    steps = steps if isinstance(steps, list) else [steps]
    samples = samples if isinstance(samples, MemorySource) else source(samples)
    flow = Flow(
        "f", samples, [Step(step, MemorySink()) for step in steps], dead_letters=MemorySink(), **options
    )
    return Pipeline(name="p", flows=[flow], state_dir=state_dir, model_megabytes=model_megabytes)


def outputs(ran):
    return ran.flows[0].steps[-1].sink


async def run(steps, samples, **options):
    built = pipeline(steps, samples, **options)
    await built.run()
    return outputs(built)
