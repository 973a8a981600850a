"""A simulated column. It sends a scan each simulated minute, and takes its reflux from the controller.

The purity follows the reflux and the feed through dead times and a lag. The lab reports it half an hour late.
The simulation waits for the controller after each scan, but never for more than a second.
"""

import argparse
import asyncio
import json
import logging

import numpy as np
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer

START = 1_780_000_000_000
MINUTES = 2400
OPERATORS_UNTIL = 1200
"""Until then operators move the reflux by hand, which shows the sensor what it does."""
CATALYST_CHANGED, TRANSMITTER_FROZEN = 1500, range(1900, 2000)


async def run(brokers, prefix=""):
    """Returns the true purity, minute by minute."""
    rng = np.random.default_rng(0)
    refluxes, feeds, purities, results, shown_feed = [50.0] * 9, [100.0] * 4, [90.0], {}, 100.0
    async with (
        AIOKafkaProducer(bootstrap_servers=brokers) as producer,
        AIOKafkaConsumer(f"{prefix}moves", bootstrap_servers=brokers, auto_offset_reset="earliest") as moves,
    ):
        for minute in range(MINUTES):
            now = START + 60_000 * minute
            feeds.append(100 + 0.99 * (feeds[-1] - 100) + 0.7 * rng.normal())
            steady = 90 + 0.2 * (refluxes[-9] - 50) - 0.15 * (feeds[-4] - 100) - (minute >= CATALYST_CHANGED)
            purities.append(purities[-1] + (steady - purities[-1]) / 6)
            shown_feed = shown_feed if minute in TRANSMITTER_FROZEN else feeds[-1]
            scan = {
                "time": now,
                "reflux": refluxes[-1],
                "feed": shown_feed,
                "auto": minute >= OPERATORS_UNTIL,
            }
            await producer.send(f"{prefix}scans", json.dumps(scan).encode(), partition=0)
            if minute % 15 == 0:
                results[minute + 30] = {"sampled": now, "purity": purities[-1] + 0.05 * rng.normal()}
            if minute in results:
                await producer.send(
                    f"{prefix}lab-results", json.dumps(results.pop(minute)).encode(), partition=0
                )

            reflux = await move_for(moves, now)
            if minute < OPERATORS_UNTIL and minute % 40 == 0:
                reflux = rng.uniform(35, 65)
            refluxes.append(refluxes[-1] if reflux is None else reflux)
    return np.array(purities[1:])


async def move_for(moves, time):
    """None if the controller leaves the reflux as it is, or is late."""
    try:
        async with asyncio.timeout(1):
            async for message in moves:
                if (move := json.loads(message.value))["time"] == time:
                    return move["reflux"]
    except TimeoutError:
        return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", default="127.0.0.1:9092")
    logging.getLogger("aiokafka.cluster").disabled = True  # it complains until the topic is made
    errors = asyncio.run(run(parser.parse_args().brokers)) - 90
    for who, own in (("operators", errors[:OPERATORS_UNTIL]), ("controller", errors[OPERATORS_UNTIL + 60 :])):
        print(f"RMS error of the true purity under the {who}: {np.sqrt(np.mean(own**2)):.2f}")
