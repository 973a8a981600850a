"""The demo that keeps going, with its page."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from streamcell.demo import conveyor, flows, plant
from streamcell.monitoring.settings import Http
from streamcell.pipeline import Pipeline
from streamcell.process import Shutdown
from streamcell.service import monitored, run_watched, start_logging

# The models learn these first, so that the page has something to show at once.
HISTORY = 8000


def run_live(port: int, shutdown: Shutdown) -> None:
    reactors = flows.reactors(plant.PlantSource(HISTORY, goes_on=True))
    pipeline = Pipeline(
        name="demo", flows=[reactors, flows.conveyor(conveyor.ConveyorSource())], http=Http(port=port)
    )
    start_logging(pipeline)

    @asynccontextmanager
    async def watched(stop: asyncio.Event) -> AsyncIterator[None]:
        async with monitored(pipeline, stop, fix="choose another with --port") as address:
            print(f"The live page is at {address}/ until Ctrl-C.", flush=True)
            yield

    run_watched(pipeline, shutdown, False, watched)
