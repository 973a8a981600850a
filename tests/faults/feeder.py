"""Sends the campaign's samples, late labels and bad records, and remembers what it sent."""

import asyncio
import random

import msgpack
from aiokafka import AIOKafkaProducer

from tests.faults import plant

RECORDS_PER_SECOND, BURSTS_PER_SECOND = 60, 4


class Feeder:
    def __init__(self, brokers, name, seed):
        self.brokers, self.name, self.draw = brokers, name, random.Random(seed)
        self.samples, self.labels, self.unusable = {}, {}, []
        self.on_topic = 0
        """How many messages the samples' topic has."""
        self.poisons = 0
        """Records to send next on which a step raises."""
        self.late, self.number = [], 0

    def start(self):
        self.is_feeding = True
        self.task = asyncio.create_task(self.feed())

    async def stop(self):
        self.is_feeding = False
        await self.task

    async def close(self):
        """Only a later sample shows that a label was taken, so each unit gets one more."""
        async with self.producer() as producer:
            for unit in range(plant.UNITS):
                await (await self.send_sample(producer, self.next_sample()[0] | {"unit": unit}))

    def producer(self):
        return AIOKafkaProducer(
            bootstrap_servers=self.brokers, enable_idempotence=True, request_timeout_ms=300_000
        )

    def next_sample(self):
        self.number += 1
        return plant.sample(self.number, self.draw)

    async def send_sample(self, producer, record):
        data = msgpack.packb(record)
        if record.get("poison"):
            self.unusable.append(data)
        else:
            self.samples[record["sample"]] = record
        self.on_topic += 1
        return await producer.send(f"{self.name}-in", data, key=b"%d" % record["unit"])

    async def feed(self):
        async with self.producer() as producer:
            while self.is_feeding:
                sent = []
                for _ in range(RECORDS_PER_SECOND // BURSTS_PER_SECOND):
                    record, label = self.next_sample()
                    if self.poisons and not label:
                        self.poisons -= 1
                        record["poison"] = True
                    sent.append(await self.send_sample(producer, record))
                    self.late += [label] if label else []
                while len(self.late) > 20:
                    label = self.late.pop(self.draw.randrange(10))
                    self.labels[label["sample"]] = label
                    partition = label["sample"] // 4 % 2
                    sent.append(
                        await producer.send(f"{self.name}-labels", msgpack.packb(label), partition=partition)
                    )
                if self.draw.random() < 1 / BURSTS_PER_SECOND:
                    self.unusable.append(b"\xc1torn %d" % self.number)
                    self.on_topic += 1
                    sent.append(
                        await producer.send(
                            f"{self.name}-in", self.unusable[-1], partition=self.draw.randrange(3)
                        )
                    )
                await asyncio.gather(*sent, asyncio.sleep(1 / BURSTS_PER_SECOND))
