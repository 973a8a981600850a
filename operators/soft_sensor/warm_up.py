"""Reaches the kernels that a step needs around its learners, so that none is compiled after its flow is ready."""

from typing import Any

import numpy as np

from streamcell.operators.learning.learner import ANSWER_WIDTH, Floats
from streamcell.operators.soft_sensor.categories import Categories
from streamcell.operators.soft_sensor.ids import id_numbers
from streamcell.operators.soft_sensor.keys import Turns
from streamcell.operators.soft_sensor.layouts import BLANK_LABEL, BLANK_SAMPLE, NO_LABELS, WITH_ID, filled
from streamcell.operators.soft_sensor.meter import TargetMeter
from streamcell.operators.soft_sensor.rounds import Round
from streamcell.operators.soft_sensor.sensor import Blueprint, Samples, Sensor


class _IdleLearner:
    context_width = 1
    nbytes = parts = labels_held = 0

    def advance(self, inputs: Floats, _contexts: Floats, schedule: Floats, *_: Any) -> Floats:
        self.outcomes = np.zeros((len(schedule), 2))
        return self.query(inputs)

    def query(self, inputs: Floats, *_: Any) -> Floats:
        return np.zeros((len(inputs), ANSWER_WIDTH))


def warm_up_sensor(blueprint: Blueprint, encoding: Categories, has_ids: bool) -> None:
    """Two samples without a label, then two with one and with their lot's, and a query."""
    learners: list[Any] = [_IdleLearner() for _ in blueprint.rules]
    sensor, lot = Sensor(blueprint, learners, {}), id_numbers(["1"])[0] if has_ids else 1
    values = np.tile([np.nan, np.nan, 0, 0], (len(learners), 1))
    samples = Samples(np.zeros((4, len(encoding.owners))), values, filled(BLANK_SAMPLE, 4, id=lot, time=0))
    label = filled(BLANK_LABEL, blueprint.waits, label=1, kind=WITH_ID, where=lot, arrival=2)
    done = Round(samples, {}, encoding, ANSWER_WIDTH)
    for turns in (Turns([""], [0, 2]), Turns([""], [2, 4], label)):
        done.take(turns, lambda _: [sensor])
    TargetMeter("", "").count(NO_LABELS, True)
    sensor.query(samples, np.zeros(4))
