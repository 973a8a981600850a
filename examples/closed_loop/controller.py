"""A PI controller that keeps the sensor's purity at its set point, and acts only on values that are good."""

import argparse
import asyncio
import json
import logging
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

SET_POINT = 90.0
PROPORTIONAL, INTEGRAL = 3.0, 0.5
SILENCE_SECONDS = 5.0


class Controller:
    """In velocity form: each move starts from the present reflux, so holding and resuming make no bump."""

    def __init__(self):
        self.last_time, self.last_error, self.hold_reason = 0, None, None

    def move(self, record):
        """The new reflux, or None to leave it."""
        self.last_time = record["_time"]
        if not record["auto"]:
            return self.hold("the loop is in manual")
        if record["estimate_quality"] != "good":
            return self.hold(f"{record['estimate_reason']} ({record['estimate_quality']})")
        # The forecast looks past the dead time, as a Smith predictor does.
        error = SET_POINT - record["estimate_ahead_8"]
        change = INTEGRAL * error + PROPORTIONAL * (0 if self.last_error is None else error - self.last_error)
        if self.hold_reason:
            print("controlling")
        self.last_error, self.hold_reason = error, None
        return min(max(record["reflux"] + change, 20.0), 80.0)

    def hold(self, reason):
        if reason != self.hold_reason:
            print(f"holding, because {reason}")
        self.last_error, self.hold_reason = None, reason


async def run(brokers, prefix=""):
    controller = Controller()
    async with (
        AIOKafkaProducer(bootstrap_servers=brokers) as producer,
        AIOKafkaConsumer(f"{prefix}estimates", bootstrap_servers=brokers) as estimates,
    ):
        while True:
            try:
                record = json.loads((await asyncio.wait_for(estimates.getone(), SILENCE_SECONDS)).value)
            except TimeoutError:
                controller.hold("the sensor is silent")
                continue
            # After a crash some records come again.
            if record["_time"] > controller.last_time:
                move = {"time": record["_time"], "reflux": controller.move(record)}
                await producer.send(f"{prefix}moves", json.dumps(move).encode(), partition=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", default="127.0.0.1:9092")
    logging.getLogger("aiokafka.cluster").disabled = True  # it complains until the topic is made
    with suppress(KeyboardInterrupt):
        asyncio.run(run(parser.parse_args().brokers))
