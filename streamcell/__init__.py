"""A stream engine that learns while it runs."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command line starts without NumPy and numba.
_MODULES = {
    "connectors.files.sink": ["FileSink"],
    "connectors.files.source": ["FileSource"],
    "connectors.kafka.settings": ["Kafka", "SASL", "TLS"],
    "connectors.kafka.sink": ["KafkaSink"],
    "connectors.kafka.source": ["KafkaSource"],
    "connectors.memory": ["MemorySink", "MemorySource", "SimulatedCrash"],
    "connectors.video.sink": ["VideoSink"],
    "connectors.video.source": ["VideoSource"],
    "operators.cellular.model": ["SOCeNN"],
    "operators.cellular.network": ["CellularNetwork"],
    "operators.cellular.operator": ["EdgeStep"],
    "operators.fuzzy.model": ["FuzzyApproximator"],
    "operators.preparation.assemble": ["AssembleStep"],
    "operators.rbf.model": ["LocalRBF"],
    "operators.samples.fuzzy": ["FuzzyStep"],
    "operators.samples.rbf": ["RBFStep"],
    "stream.batch": ["Batch"],
    "stream.contracts": ["Operator"],
    "stream.edge_maps": ["read_edges"],
    "stream.errors": ["InputError", "StreamcellError"],
    "stream.flags": ["QualityFlags"],
    "stream.flow": ["Feed", "Flow", "Step"],
    "stream.state": ["KeyedState"],
    "stream.times": ["TimeField"],
    "streamcell.config": ["load_pipeline"],
    "streamcell.monitoring.settings": ["Http", "Logging"],
    "streamcell.pipeline": ["Pipeline"],
    "streamcell.service": ["monitored"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamcell' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
