import asyncio
from contextlib import asynccontextmanager, suppress

from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete

from streamcell.connectors.kafka.admin import open_admin
from streamcell.connectors.kafka.store import open_store
from streamcell.connectors.kafka.topic_watch import TopicWatch
from tests.kafka.clients import admin_client, records, running


def backend_of(pipeline):
    return pipeline.backend(pipeline.flows[0])


async def run_until(pipeline, brokers, name, count):
    async with running(pipeline):
        return await records(brokers, f"{name}-out", count)


async def crash_after(pipeline, brokers, name, count):
    run = asyncio.create_task(pipeline.run())
    await records(brokers, f"{name}-out", count)
    run.cancel()
    with suppress(asyncio.CancelledError):
        await run


async def delete_before(brokers, topic, offset):
    async with admin_client(brokers) as admin:
        await admin.delete_records({TopicPartition(topic, 0): RecordsToDelete(offset)})


@asynccontextmanager
async def store_of(backend):
    """Takes over task 0."""
    async with open_admin(backend.kafka) as admin:
        watch = TopicWatch(admin, await admin.describe(backend.topics), [])
        async with open_store(backend.flow, backend.kafka, backend.names, watch, 0) as store:
            yield store
