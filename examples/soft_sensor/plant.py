"""A simulated distillation column, and the three things that its engineer has.

    python plant.py history    writes historian.csv and lab.csv: three weeks of the past
    python plant.py live       sends the next two days to Kafka, as Telegraf, the lab and a controller would

The lab measures the butane left in the product. It follows the column's state of 20 minutes before, and creeps
up as the trays foul.
"""

import argparse
import asyncio
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
from aiokafka import AIOKafkaProducer

START = datetime(2026, 5, 4, tzinfo=UTC)
ZONE = ZoneInfo("Europe/Berlin")
DAY = 24 * 60
PAST, MINUTES = 21 * DAY, 23 * DAY
DEAD_TIME = 20
# Each tag's usual value, how far it swings, its noise, and the seconds between Telegraf's readings.
TAGS = {
    "TI101": (78, 1.5, 0.05, 30),
    "PI102": (11.2, 0.25, 0.01, 60),
    "FI103": (42, 3, 0.1, 30),
    "FI104": (120, 8, 0.3, 120),
}
GOOD, BAD = "The operation succeeded. StatusGood (0x0)", "StatusBadNotConnected (0x808A0000)"


def simulate():
    """Each tag's readings and the true butane, minute by minute, and the lab's (sampled, reported, result)."""
    rng = np.random.default_rng(1)
    smoothing = np.hanning(6 * 60) / np.sqrt(np.sum(np.hanning(6 * 60) ** 2))
    swings = [np.convolve(rng.normal(size=MINUTES), smoothing, "same") for _ in TAGS]
    readings = {
        tag: np.round(usual + swing * swings[number] + noise * rng.normal(size=MINUTES), 3)
        for number, (tag, (usual, swing, noise, _)) in enumerate(TAGS.items())
    }
    heat, pressure, reflux, feed = (np.roll(swing, DEAD_TIME) for swing in swings)
    butane = 1.2 * np.exp(-0.25 * heat + 0.12 * pressure) + 0.1 * np.tanh(feed - reflux)
    butane += np.linspace(0, 0.25, MINUTES)
    lab = []
    for shift in range(60, MINUTES - 6 * 60, 2 * 60):
        sampled = shift + int(rng.integers(-15, 16))
        result = round(butane[sampled] + 0.015 * rng.normal(), 2)
        lab.append((sampled, sampled + int(rng.integers(90, 300)), result))
    return readings, butane, lab


def moment(minute):
    return START + timedelta(minutes=minute)


def write_history(folder):
    """With a German historian's semicolons, decimal commas and local times, and a lab sheet with a typing error."""
    readings, _, lab = simulate()
    readings["FI104"][5 * DAY : 5 * DAY + 90] = -9999
    lines = ["Export column K-101", "", ";".join(["Time", *TAGS])]
    for minute in range(PAST):
        values = (f"{column[minute]:g}".replace(".", ",") for column in readings.values())
        lines.append(";".join([f"{moment(minute).astimezone(ZONE):%d.%m.%Y %H:%M}", *values]))
    (folder / "historian.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    lines = ["Sample,Sampled,Reported,Butane"]
    for number, (sampled, reported, result) in enumerate(lab):
        if reported < PAST:
            times = (f"{moment(minute).astimezone(ZONE):%Y-%m-%d %H:%M}" for minute in (sampled, reported))
            lines.append(",".join([f"L-{number}", *times, f"{result * (100 if number == 90 else 1):g}"]))
    (folder / "lab.csv").write_text("\n".join(lines), encoding="utf-8")


def live_messages():
    """(second, topic, message) in order. A transmitter fails for ten minutes, and sends its last value again."""
    readings, _, lab = simulate()
    messages = []
    for tag, (*_, period) in TAGS.items():
        for second in range(60 * PAST, 60 * MINUTES, period):
            minute = second // 60
            has_failed = tag == "TI101" and 0 <= minute - (PAST + DAY) < 10
            fields = {
                tag: readings[tag][PAST + DAY if has_failed else minute],
                "Quality": BAD if has_failed else GOOD,
            }
            stamp = int(START.timestamp()) + second
            message = {"fields": fields, "name": "opcua", "tags": {"id": f"ns=2;s={tag}"}, "timestamp": stamp}
            messages.append((second, "telegraf", message))
    for sampled, reported, result in lab:
        if sampled >= PAST + DEAD_TIME:
            messages.append(
                (60 * reported, "lab", {"Sampled": moment(sampled).isoformat(), "Butane": result})
            )
    query = {"request": "r1", "TI101": 78.0, "PI102": 11.2, "FI103": 42, "FI104": 120, "horizon": 120}
    messages.append((60 * MINUTES, "what-if", query))
    return sorted(messages, key=lambda message: message[0])


async def send_live(brokers, prefix):
    """At once, but with Kafka timestamps that keep the topics in their true order."""
    messages = live_messages()
    first = round(datetime.now(UTC).timestamp() * 1000) - (messages[-1][0] - messages[0][0])
    async with AIOKafkaProducer(bootstrap_servers=brokers) as producer:
        for second, topic, message in messages:
            stamp = first + second - messages[0][0]
            await producer.send(prefix + topic, json.dumps(message).encode(), partition=0, timestamp_ms=stamp)
        await producer.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["history", "live"])
    parser.add_argument("--brokers", default="127.0.0.1:9092")
    parser.add_argument("--prefix", default="", help="of the topics' names")
    arguments = parser.parse_args()
    if arguments.what == "history":
        write_history(Path())
    else:
        asyncio.run(send_live(arguments.brokers, arguments.prefix))
