"""Sends the demo's plant to the topic `samples`, and its camera to `frames`, until it is stopped.

python -m streamcell.demo.feeder HOST:PORT [TOPIC_PREFIX]
"""

import asyncio
import signal
import sys
from collections.abc import Callable

from streamcell.connectors.codecs import encode
from streamcell.connectors.kafka.publish import publish
from streamcell.connectors.kafka.settings import Kafka
from streamcell.demo import conveyor, plant
from streamcell.demo.live import HISTORY
from streamcell.stream.batch import Record
from streamcell.stream.contracts import SourcePartition
from streamcell.stream.errors import StreamcellError


async def feed(kafka: Kafka, prefix: str = "") -> None:
    async def send(
        topic: str, partition: SourcePartition, as_message: Callable[[Record], tuple[bytes, bytes]]
    ) -> None:
        async with publish(kafka, prefix + topic) as publisher:
            while chunk := await partition.read():
                assert isinstance(chunk.values, list)
                keys, values = zip(*map(as_message, chunk.values), strict=True)
                await publisher.send(keys, values)

    def sample(record: Record) -> tuple[bytes, bytes]:
        return record.get("unit", "").encode(), encode([record], "msgpack")[0][0]

    def frame(record: Record) -> tuple[bytes, bytes]:
        return b"conveyor", record["image"].encoded()

    await asyncio.gather(
        send("samples", plant.PlantPartition(plant.PlantSource(HISTORY, goes_on=True)), sample),
        send("frames", conveyor.ConveyorPartition(conveyor.ConveyorSource()), frame),
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        asyncio.run(feed(Kafka(brokers=sys.argv[1:2]), *sys.argv[2:3]))
    except KeyboardInterrupt:
        pass
    except StreamcellError as error:
        sys.exit(str(error))
