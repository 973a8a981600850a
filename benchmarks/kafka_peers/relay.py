"""A bare aiokafka relay that never decodes: `python -m benchmarks.kafka_peers.relay BROKER SOURCE NAME`."""

import asyncio
import sys

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def relay(broker, source, name):
    async with (
        AIOKafkaConsumer(
            source, bootstrap_servers=broker, group_id=name, auto_offset_reset="earliest"
        ) as consumer,
        AIOKafkaProducer(bootstrap_servers=broker, enable_idempotence=True) as producer,
    ):
        async for message in consumer:
            await producer.send(name, message.value)


asyncio.run(relay(*sys.argv[1:]))
