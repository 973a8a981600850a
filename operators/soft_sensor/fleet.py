"""What a task's keys have in common: the labels of keys not yet seen and, with `share`, the model."""

from collections.abc import Callable
from typing import Any

from streamcell.operators.soft_sensor.categories import Known
from streamcell.operators.soft_sensor.drift import BLANK_FLEET
from streamcell.operators.soft_sensor.keys import Strays
from streamcell.operators.soft_sensor.meter import Census
from streamcell.operators.soft_sensor.sensor import Blueprint, Sensor, model_state

_BYTES_PER_STRAY = 500
_BYTES_PER_STORED_UNIT = 20_000


class Common:
    """The state under the key None. Without `share` it has no learners."""

    def __init__(self, learners: list[Any], known: Known) -> None:
        self.strays = Strays()
        self.learners = learners
        self.known = known
        self.fleets = BLANK_FLEET.repeat(len(learners))

    @property
    def size(self) -> Census:
        return Census(sum(learner.parts for learner in self.learners))

    @property
    def nbytes(self) -> int:
        return _BYTES_PER_STRAY * self.strays.count + sum(learner.nbytes for learner in self.learners)

    def state(self) -> dict[str, Any]:
        return {"strays": self.strays.state(), **model_state(self.learners, self.known, self.fleets)}


class UnitSensor(Sensor):
    """Its learners keep its history, checks and offset, and point at the fleet's surface."""

    __slots__ = ()

    def _model_state(self) -> dict[str, Any]:
        return {"learners": [learner.unit_state() for learner in self.learners]}  # type: ignore[attr-defined]

    def _model_size(self) -> tuple[int, int]:
        return sum([learner.unit_nbytes for learner in self.learners]), 0  # type: ignore[attr-defined]


class Unit:
    """One key of a fleet. The engine loads and rolls back each key alone, so it finds the fleet when it is used."""

    __slots__ = ("_common", "_sensor", "_stored")

    def __init__(self, stored: dict[str, Any] | None = None) -> None:
        self._stored = stored
        self._sensor: Sensor | None = None
        self._common: Common | None = None

    @property
    def nbytes(self) -> int:
        return self._sensor.nbytes if self._sensor else _BYTES_PER_STORED_UNIT

    @property
    def size(self) -> Census:
        return self._sensor.size if self._sensor else Census()

    def state(self) -> dict[str, Any] | None:
        return self._sensor.state() if self._sensor else self._stored

    def within(
        self, common: Common, blueprint: Blueprint, restored: Callable[[Common, dict[str, Any]], Sensor]
    ) -> Sensor:
        if self._sensor is None or self._common is not common:
            if stored := self.state():
                sensor = restored(common, stored)
            else:
                learners = [learner.new_unit() for learner in common.learners]
                sensor = UnitSensor(blueprint, learners, common.known, common.fleets)
            self._sensor, self._common, self._stored = sensor, common, None
        return self._sensor
