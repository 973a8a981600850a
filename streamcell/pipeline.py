"""A named set of flows, and where each keeps its state."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, InstanceOf, PositiveFloat

from streamcell.connectors.kafka.settings import FlowNames, Kafka
from streamcell.connectors.state_file import FileBackend
from streamcell.monitoring.settings import Http, Logging
from streamcell.process import collecting_rarely
from streamcell.stream.errors import InputError
from streamcell.stream.flow import Flow, check_name
from streamcell.stream.settings import LocalPath, settings
from streamcell.stream.state import MemoryBudget
from streamcell.stream.worker import Backend, run_flows


@settings
class Pipeline:
    name: str
    flows: Annotated[Sequence[InstanceOf[Flow]], Field(min_length=1)]
    kafka: Kafka | None = None
    state_dir: LocalPath | None = None
    """Where flows without Kafka keep their state. Without it they start afresh each time."""
    model_megabytes: PositiveFloat = 1024
    """Past this much model memory in one worker, idle keys' models spill to disk."""
    http: Http | None = None
    logging: Logging | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "name")
        self.folder = Path()
        self._placement: dict[str, Any] = {}
        if len({flow.name for flow in self.flows}) < len(self.flows):
            raise InputError("two flows have the same name")
        for flow in self.flows:
            if uses_kafka(flow) and not self.kafka:
                raise InputError(f"flow {flow.name} uses a topic, so kafka.brokers is required")
            read = {feed.source.identity for feed in flow.feeds}
            if loops := [sink.identity for sink in flow.sinks if sink.identity in read]:
                kind, _, name = str(loops[0]).rpartition(" ")
                raise InputError(
                    f"flow {flow.name} writes to {name}, which it reads; use another {kind or 'sink'}"
                )

    @property
    def is_finite(self) -> bool:
        return all(flow.is_finite for flow in self.flows)

    def flow(self, name: str) -> Flow:
        for flow in self.flows:
            if flow.name == name:
                return flow
        raise InputError(
            f"there is no flow {name!r}; the flows are {', '.join(flow.name for flow in self.flows)}"
        )

    def backend(self, flow: Flow) -> Backend:
        if uses_kafka(flow):
            from streamcell.connectors.kafka.backend import KafkaBackend

            assert self.kafka
            return KafkaBackend(flow, self.kafka, FlowNames(self.name, flow.name), self._placement)
        if flow.dead_letters is None:
            from streamcell.connectors.files.sink import DeadLetterFile

            flow.dead_letters = DeadLetterFile(path=self.folder / f"{self.name}.{flow.name}.dead")
        return FileBackend(flow, self.state_dir and self.state_dir / f"{self.name}.{flow.name}.state")

    async def run(self, stop: asyncio.Event | None = None, *, overwrite: bool = False) -> None:
        """Run until every source ends or `stop` is set, and checkpoint."""
        budget = MemoryBudget(int(self.model_megabytes * 2**20))
        with collecting_rarely():
            await run_flows(
                [self.backend(flow) for flow in self.flows], budget, stop or asyncio.Event(), overwrite
            )


def uses_kafka(flow: Flow) -> bool:
    return any(s.joins_transaction for s in flow.sinks) or any(f.source.joins_transaction for f in flow.feeds)
