"""Quix Streams: `python -m benchmarks.kafka_peers.quix BROKER SOURCE NAME trivial|model DELIVERY`."""

import sys
import tempfile

from quixstreams import Application
from river import preprocessing, tree

broker, source, name, work, delivery = sys.argv[1:]
# The model lives in the process and is never stored, which spares Quix its state store and changelog.
model = preprocessing.StandardScaler() | tree.HoeffdingTreeRegressor()


def add_sum(record):
    record["sum"] = record["x0"] + record["x1"]


def predict_and_learn(record):
    inputs = record.copy()
    label = inputs.pop("y")
    record["prediction"] = model.predict_one(inputs)
    model.learn_one(inputs, label)


with tempfile.TemporaryDirectory() as state_dir:
    app = Application(
        broker_address=broker,
        consumer_group=name,
        auto_offset_reset="earliest",
        processing_guarantee=delivery,
        producer_extra_config={"linger.ms": 50, "batch.size": 500_000},
        state_dir=state_dir,
        loglevel="WARNING",
    )
    frame = app.dataframe(app.topic(source, value_deserializer="json"))
    frame.update(add_sum if work == "trivial" else predict_and_learn).to_topic(
        app.topic(name, value_serializer="json")
    )
    app.run()
