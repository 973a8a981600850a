"""Flows that a test feeds by hand, with their monitor on a free loopback port."""

import asyncio
from contextlib import asynccontextmanager

from streamcell.connectors.memory import MemorySink
from streamcell.monitoring.settings import Http
from streamcell.operators.soft_sensor.fuzzy import FuzzyStep
from streamcell.operators.soft_sensor.rbf import RBFStep
from streamcell.pipeline import Pipeline
from streamcell.service import monitored
from streamcell.stream.contracts import Chunk, Source, SourcePartition
from streamcell.stream.flow import Flow, Step
from tests.kafka.clients import eventually, running
from tests.streamcell.running import START_SECONDS, Endpoint


class Tap(Source, SourcePartition):
    """An endless source of whatever the test pours in."""

    identity, name, start, is_finite = "tap", "tap", 0, False

    def __init__(self):
        self._chunks = asyncio.Queue()
        self._count = 0

    def attach(self, flow, feed):
        self._meter = flow.meter

    @asynccontextmanager
    async def open(self, task, feed, positions):
        self._count = positions.get("tap", 0)
        self._chunks.put_nowait(Chunk("tap", (), [], self._count, 0))
        yield [self]

    async def read(self):
        return await self._chunks.get()

    def put(self, records):
        first, self._count = self._count, self._count + len(records)
        self._chunks.put_nowait(Chunk("tap", range(first, self._count), records, self._count, 0))

    async def pour(self, records):
        """Returns when the flow has taken them all."""
        expected = self._meter.records_in + len(records)
        self.put(records)
        await eventually(lambda: self._meter.records_in >= expected)


def flow_of(*operators, name="main", source=None, **settings):
    steps = [Step(operator, MemorySink()) for operator in operators]
    return Flow(name, source or Tap(), steps, dead_letters=MemorySink(), **settings)


def rbf(**settings):
    return RBFStep(**{"inputs": ["a", "b"], "target": "y"} | settings)


def fuzzy(**settings):
    return FuzzyStep(**{"inputs": ["a", "b"], "target": "y"} | settings)


@asynccontextmanager
async def watched(*flows, state_dir=None, **http):
    pipeline = Pipeline(name="plant", flows=flows, state_dir=state_dir, http=Http(**{"port": 0} | http))
    async with monitored(pipeline) as address, running(pipeline):
        endpoint = Endpoint(address)
        await endpoint.answers("/readyz", 200, START_SECONDS)
        yield endpoint
