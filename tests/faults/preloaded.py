"""Importing this does what every worker would do at its start."""

import streamcell.connectors.kafka.backend  # noqa: F401
from streamcell.connectors.packed.loading import KERNELS
from tests.faults import plant

KERNELS.load()
for operator in plant.on_kafka("any", ["127.0.0.1:1"]).flows[0].operators:
    operator.warm_up()
