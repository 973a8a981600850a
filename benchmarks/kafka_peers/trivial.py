"""Our trivial step: `python -m benchmarks.kafka_peers.trivial BROKER SOURCE NAME DELIVERY FORMAT`."""

import asyncio
import sys

from streamcell import Flow, Kafka, KafkaSink, KafkaSource, Operator, Pipeline, Step


class AddSum(Operator):
    added_fields = ("sum",)

    async def process(self, batch, state):
        batch.add("sum", batch.numbers(["x0", "x1"]).sum(axis=1))
        return batch


broker, source, name, delivery, form = sys.argv[1:]
flow = Flow("f", KafkaSource(topic=source, format=form), [Step(AddSum(), KafkaSink(topic=name, format=form))])
asyncio.run(Pipeline(name=name, flows=[flow], kafka=Kafka(brokers=[broker], delivery=delivery)).run())
