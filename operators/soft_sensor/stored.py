"""A model step's state: how it is made, stored, migrated, and carried over an edit of the settings."""

from abc import abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np

from streamcell.operators.learning.learner import Learner
from streamcell.operators.learning.states import MISFITS
from streamcell.operators.soft_sensor.batch_reader import BatchReader
from streamcell.operators.soft_sensor.categories import Known
from streamcell.operators.soft_sensor.fleet import Common, Unit, UnitSensor
from streamcell.operators.soft_sensor.join import contexts_of, pages_of
from streamcell.operators.soft_sensor.layouts import from_fields
from streamcell.operators.soft_sensor.migration import common_from_version_1, sensor_from_version_1
from streamcell.operators.soft_sensor.sensor import Blueprint, Sensor
from streamcell.operators.soft_sensor.settings import SampleSettings
from streamcell.stream.durations import milliseconds
from streamcell.stream.errors import StreamcellError
from streamcell.stream.flow import FlowInput
from streamcell.stream.settings import settings
from streamcell.stream.state import KeyedState

Columns = list[int] | None
"""After an edit of the inputs: each column's former place, or -1 for a new one."""
Value = Sensor | Unit | Common


@settings
class StoredSensors(SampleSettings):
    type_name: ClassVar[str]
    state_version = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._lay_out(f"step {self.state_name}", None)

    @abstractmethod
    def new_learner(self, target: int) -> Learner: ...

    @abstractmethod
    def restore_learner(self, target: int, state: dict[str, Any], columns: Columns = None) -> Learner: ...

    @property
    def is_shared(self) -> bool:
        """Whether all keys share one model. Its learners then make units."""
        return False

    @property
    def can_change_inputs(self) -> bool:
        return False

    @property
    def forecast_rows(self) -> tuple[int, ...]:
        return ()

    def first_categories(self) -> Known:
        return {}

    def _lay_out(self, title: str, labels: FlowInput | None) -> None:
        self._reader = reader = BatchReader(self, title, labels)
        waits = reader.waits_by_time or bool(self.delay)
        self._blueprint = Blueprint(
            np.array(reader.rules), self.derived, waits, self.forecast_rows, self.is_shared
        )

    def sensor_in(self, state: KeyedState, key: str) -> Sensor:
        """A key's sensor, for reading only."""
        return self._sensor_of(state.peek(key), state.peek(None) if self.is_shared else None)

    def sensor_at_hand(self, state: KeyedState, key: str) -> Sensor | None:
        """The same, but only if nothing need be loaded."""
        value, common = state.in_memory(key), state.in_memory(None) if self.is_shared else None
        return (
            None if value is None or (self.is_shared and common is None) else self._sensor_of(value, common)
        )

    def new_state(self, key: str | None) -> Value:
        if key is not None and self.is_shared:
            return Unit()
        has_model = self.is_shared or key is not None
        learners = [self.new_learner(target) for target in range(len(self.targets) * has_model)]
        return self._holding(learners, self.first_categories(), key is None)

    def dump_state(self, value: Value) -> Any:
        return value.state()

    def load_state(self, key: str | None, dumped: Any) -> Value:
        if key is not None and self.is_shared:
            return Unit(dumped)
        try:
            columns = dumped.get("columns")
            learners = [self.restore_learner(*each, columns) for each in enumerate(dumped["learners"])]
            value = self._holding(learners, self._known(dumped.get("categories", {})), key is None)
            if isinstance(value, Sensor):
                return self._restored(value, dumped)
            value.strays.restore(dumped["strays"], len(self.targets))
            for fleet, fields in zip(value.fleets, dumped.get("fleets", ()), strict=True):
                from_fields(fleet, fields)
        except MISFITS as error:
            raise self._not_valid(f"key {key!r}", error) from None
        return value

    def state_bytes(self, value: Value) -> int:
        return value.nbytes

    def migrate_state(self, key: str | None, dumped: Any, version: int) -> Any:
        try:
            return common_from_version_1(dumped) if key is None else sensor_from_version_1(dumped)
        except MISFITS as error:
            raise self._not_valid(f"key {key!r}", error) from None

    def _holding(self, learners: list[Learner], known: Known, is_common: bool) -> Sensor | Common:
        return Common(learners, known) if is_common else Sensor(self._blueprint, learners, known)

    def _known(self, stored: Known) -> Known:
        return {name: list(stored.get(name, ()))[:slots] for name, slots in self.encoding.slots.items()}

    def _sensor_of(self, value: Any, common: Common | None) -> Sensor:
        sensor: Sensor = value.within(common, self._blueprint, self._restored_unit) if common else value
        return sensor

    def _fetch(self, state: KeyedState, keys: list[str]) -> list[Sensor]:
        """To change: the sensors of as many of the first keys as may be in memory together."""
        if not self.is_shared:
            return state.several(keys)
        common, blueprint, restored = state[None], self._blueprint, self._restored_unit
        return [unit.within(common, blueprint, restored) for unit in state.several(keys)]

    def _restored_unit(self, common: Common, dumped: dict[str, Any]) -> Sensor:
        try:
            pairs = zip(common.learners, dumped["learners"], strict=True)
            learners = [fleet.restore_unit(state, dumped.get("columns")) for fleet, state in pairs]
            return self._restored(UnitSensor(self._blueprint, learners, common.known, common.fleets), dumped)
        except MISFITS as error:
            raise self._not_valid("one of its keys", error) from None

    def _restored(self, sensor: Sensor, dumped: dict[str, Any]) -> Sensor:
        columns, join = dumped.get("columns"), dumped["join"]
        is_old = dumped.get("has_old_contexts")
        if join and (is_old or columns is not None):
            learners: list[Any] = sensor.learners
            contexts = [
                pages and pages_of(learner.migrated_contexts(contexts_of(pages), None if is_old else columns))
                for learner, pages in zip(learners, join["contexts"], strict=True)
            ]
            dumped = dumped | {"join": join | {"contexts": contexts}}
        sensor.restore(dumped)
        return sensor

    def _not_valid(self, whose: str, error: Exception) -> StreamcellError:
        return StreamcellError(
            f"the stored state of {self._reader.title} is not valid for {whose} ({error}); "
            "replace it with `streamcell state import` or `streamcell state reset`"
        )

    # Edited settings. Any that is not refused here is read afresh as each key's state is loaded.

    @property
    def identity(self) -> dict[str, Any]:
        return {"type": self.type_name, "target": self.targets}

    def recorded_settings(self) -> dict[str, Any]:
        waits = {"dead_time_ms": milliseconds(self.dead_time), "max_wait_ms": milliseconds(self.max_wait)}
        return super().recorded_settings() | {"features": self.features, **waits}

    def check_edit(self, before: Mapping[str, Any]) -> str | None:
        if before.get("dead_time_ms", milliseconds(self.dead_time)) != milliseconds(self.dead_time):
            return "has another dead_time, and its models learned from labels that the former one placed"
        former = self._former_features(before)
        if former != self.features and not self.can_change_inputs:
            return f"had the inputs {former}, and its kind of model cannot take others"
        if not set(former) & set(self.features):
            return f"has none of its former inputs, {former}"
        return None

    def edit_state(self, key: str | None, dumped: Any, before: Mapping[str, Any]) -> Any:
        dumped, former = dict(dumped), self._former_features(before)
        if former != self.features:
            # A unit's columns are applied only when it is next used, so an earlier edit may still be waiting.
            places = dict(zip(former, dumped.get("columns") or range(len(former)), strict=True))
            dumped |= {"columns": [places.get(name, -1) for name in self.features], "history": None}
        if extra := milliseconds(self.max_wait) - before.get("max_wait_ms", milliseconds(self.max_wait)):
            dumped = deepcopy(dumped)
            waiting = (
                dumped["strays"]["labels"] if key is None else dumped["join"] and dumped["join"]["pending"]
            )
            if waiting:
                waiting["deadline"] = waiting["deadline"] + extra
        return dumped

    def _former_features(self, before: Mapping[str, Any]) -> list[str]:
        # Version 1 recorded only these, as its inputs.
        return list(before.get("features") or before.get("inputs") or self.features)
