"""The demo's two flows."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from streamcell.operators.cellular.operator import EdgeStep
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.stream.batch import Batch, Record
from streamcell.stream.contracts import Sink, Source, TaskContext, Writer
from streamcell.stream.flow import Flow, Step


class LastRecord(Sink, Writer):
    """Keeps nothing else, so that the demo can run for ever and leaves no files."""

    record: Record

    @asynccontextmanager
    async def open(self, task: TaskContext, mark: Any) -> AsyncIterator[Writer]:
        yield self

    async def write(self, batch: Batch) -> Mapping[int, str]:
        self.record = batch.records[-1]
        return {}


def reactors(source: Source) -> Flow:
    sensor = FuzzyStep(
        inputs=["temperature", "feed", "pressure"], target="conversion", output="soft_conversion"
    )
    predictor = RBFStep(inputs=["temperature", "feed", "soft_conversion"], target="yield")
    steps = [Step(sensor, LastRecord()), Step(predictor, LastRecord())]
    return Flow("reactors", source, steps, key="unit", dead_letters=LastRecord())


def conveyor(source: Source) -> Flow:
    return Flow("conveyor", source, [Step(EdgeStep(), LastRecord())], dead_letters=LastRecord())
