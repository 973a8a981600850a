"""A plant with a scan a minute, whose lab results come two hours after their samples."""

import time
from itertools import product

import numpy as np

from streamcell.stream.flow import FlowInput
from streamcell.stream.times import TimeField
from tests.streamcell.monitoring.flows import Tap, flow_of, rbf

MINUTE = 60_000
MINUTES, LAB_INTERVAL, LAB_DELAY, DEAD_TIME = 600, 20, 120, 8


class Plant:
    """Its last scan is now. Among its units one is noisy, one drifts, one falls silent and one loses an input."""

    def __init__(self, units=200, name="u{}".format):
        self.units = [name(number) for number in range(units)]
        self.noisy, self.drifting, self.silent, self.broken = self.units[-4:]

    def simulate(self):
        rng, shape = np.random.default_rng(0), (MINUTES, len(self.units))
        self.start = round(time.time()) * 1000 - (MINUTES - 1) * MINUTE
        feed = rng.normal(50, 5, (MINUTES // 10 + 1, shape[1])).repeat(10, axis=0)
        feed += rng.normal(0, 0.1, feed.shape)
        purity = 60 + 0.5 * feed[:MINUTES] + rng.normal(0, 0.2, shape)
        purity[:, -4] += rng.normal(0, 5, MINUTES)
        purity[:, -3] += 0.02 * np.maximum(0, np.arange(MINUTES) - 340)
        feed, reflux, purity = (
            feed[DEAD_TIME:].tolist(),
            rng.normal(10, 1, shape).tolist(),
            purity.round(3).tolist(),
        )
        self.samples, self.results = [], []
        for minute, (number, unit) in product(range(MINUTES), enumerate(self.units)):
            own = {"unit": unit, "time": self.start + minute * MINUTE}
            if unit != self.silent or minute < MINUTES - 90:
                is_bad = unit == self.broken and minute >= MINUTES - 3
                self.samples.append(
                    own
                    | {"feed": "Bad" if is_bad else feed[minute][number], "reflux": reflux[minute][number]}
                )
            if (minute + number) % LAB_INTERVAL == 0 and minute < MINUTES - LAB_DELAY:
                self.results.append(own | {"purity": purity[minute][number]})

    def flow(self, name="column", **settings):
        step = rbf(inputs=["feed", "reflux"], target="purity", **settings)
        clock = TimeField(field="time", unit="ms")
        self._lab = Tap()
        self._flow = flow_of(
            step, name=name, key="unit", time=clock, labels=FlowInput(self._lab, key="unit", time=clock)
        )
        return self._flow

    async def run(self):
        """Each hour's samples, and then the results that arrived in it."""
        self.simulate()
        for start in range(self.start, self.start + MINUTES * MINUTE, 60 * MINUTE):
            hour = range(start, start + 60 * MINUTE)
            await self._flow.source.pour([sample for sample in self.samples if sample["time"] in hour])
            if results := [result for result in self.results if result["time"] + LAB_DELAY * MINUTE in hour]:
                await self._lab.pour(results)

    def served(self, unit):
        return [record for record in self._flow.steps[0].sink.records if record["unit"] == unit]
