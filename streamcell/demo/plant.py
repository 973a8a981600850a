"""Two stirred reactors whose catalyst tires, and the source that samples them."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from streamcell.stream.batch import Record
from streamcell.stream.contracts import Chunk, Source, SourcePartition, TaskContext
from streamcell.stream.flow import FlowInput

UNITS = ("R-101", "R-102")
SAMPLES_PER_SECOND = 50
# In each unit's samples: the analyser and the scale report far less often than the sensors.
ANALYSER_INTERVAL, SCALE_INTERVAL = 8, 4
_GARBLED_INTERVAL = 2503
_LARGEST_CHUNK = 1000


def samples(first: int, end: int) -> list[Record]:
    """The plant's messages from number `first` up to `end`. The units take turns."""
    numbers = np.arange(first, end)
    tick, unit = np.divmod(numbers, len(UNITS))
    noise = np.random.default_rng(first).standard_normal((5, len(numbers)))

    def wander(*periods: float) -> np.ndarray:
        """Between -1 and 1, and never repeating."""
        waves = [np.sin(2 * np.pi * tick / period + period + 2 * unit) for period in periods]
        return np.asarray(np.average(waves, axis=0, weights=np.sqrt(periods)))

    temperature = 82 + 16 * wander(67.3, 211.7, 587.1)
    feed = 12 + 6 * wander(47.9, 157.3, 439.9)
    pressure = 4 + 1.2 * wander(101.1, 331.3)
    activity = 1 - 0.15 * unit + 0.12 * np.cos(2 * np.pi * tick / 30_000)
    # A turns into the product B, and a hotter reactor turns more of B into waste.
    forward = activity * np.exp((temperature - 82) / 9) * np.sqrt(pressure / 4) * 20 / feed
    onward = np.exp((temperature - 96) / 5.5) * 12 / feed
    conversion = 100 * forward / (1 + forward)
    product = conversion / (1 + onward)

    columns = {
        "temperature": temperature + 0.08 * noise[0],
        "feed": feed + 0.03 * noise[1],
        "pressure": pressure + 0.01 * noise[2],
        "conversion": conversion + 0.5 * noise[3],
        "yield": product + 0.7 * noise[4],
    }
    rows = np.round(list(columns.values()), 3).T.tolist()
    records: list[Record] = []
    for number, row in enumerate(rows, first):
        count, place = divmod(number, len(UNITS))
        record = {"unit": UNITS[place], **dict(zip(columns, row, strict=True))}
        if count % ANALYSER_INTERVAL:
            del record["conversion"]
        if count % SCALE_INTERVAL:
            del record["yield"]
        if number % _GARBLED_INTERVAL == _GARBLED_INTERVAL - 1:
            del record["unit"]
        records.append(record)
    return records


@dataclass
class PlantSource(Source):
    history: int
    """Samples that can be read at once."""
    goes_on: bool = False
    """After the history, new samples come as time passes."""

    @property
    def identity(self) -> str:
        return "simulated plant"

    @property
    def is_finite(self) -> bool:
        return not self.goes_on

    @asynccontextmanager
    async def open(
        self, task: TaskContext, feed: FlowInput, positions: Mapping[str, int]
    ) -> AsyncIterator[list[SourcePartition]]:
        yield [PlantPartition(self)]


class PlantPartition(SourcePartition):
    name, start = "plant", 0

    def __init__(self, source: PlantSource) -> None:
        self._source = source
        self._next = 0
        self._opened = time.monotonic()
        self._first_time = time.time() - source.history / SAMPLES_PER_SECOND

    async def read(self) -> Chunk | None:
        while (available := self._available()) <= self._next:
            if not self._source.goes_on:
                return None
            await asyncio.sleep(1 / SAMPLES_PER_SECOND)
        first, self._next = self._next, min(available, self._next + _LARGEST_CHUNK)
        numbers = range(first, self._next)
        times = [round(1000 * (self._first_time + number / SAMPLES_PER_SECOND)) for number in numbers]
        return Chunk(
            self.name, numbers, samples(first, self._next), self._next, available - self._next, times
        )

    def _available(self) -> int:
        seconds = time.monotonic() - self._opened if self._source.goes_on else 0
        return self._source.history + int(seconds * SAMPLES_PER_SECOND)
