"""A stream engine that learns while it runs."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command line starts without NumPy and numba.
_MODULES = {
    "streamcell.connectors.files.sink": ["FileSink"],
    "streamcell.connectors.files.source": ["FileSource"],
    "streamcell.connectors.kafka.settings": ["Kafka", "SASL", "TLS"],
    "streamcell.connectors.kafka.sink": ["KafkaSink"],
    "streamcell.connectors.kafka.source": ["KafkaSource"],
    "streamcell.connectors.memory": ["MemorySink", "MemorySource", "SimulatedCrash"],
    "streamcell.connectors.video.sink": ["VideoSink"],
    "streamcell.connectors.video.source": ["VideoSource"],
    "streamcell.operators.cellular.model": ["SOCeNN"],
    "streamcell.operators.cellular.network": ["CellularNetwork"],
    "streamcell.operators.cellular.operator": ["EdgeStep"],
    "streamcell.operators.fuzzy.model": ["FuzzyApproximator"],
    "streamcell.operators.preparation.assemble": ["AssembleStep"],
    "streamcell.operators.rbf.model": ["LocalRBF"],
    "streamcell.operators.soft_sensor.fuzzy": ["FuzzyStep"],
    "streamcell.operators.soft_sensor.rbf": ["RBFStep"],
    "streamcell.stream.batch": ["Batch"],
    "streamcell.stream.contracts": ["Operator"],
    "streamcell.pictures.edge_maps": ["read_edges"],
    "streamcell.stream.errors": ["InputError", "StreamcellError"],
    "streamcell.stream.flags": ["QualityFlags"],
    "streamcell.stream.flow": ["FlowInput", "Flow", "Step"],
    "streamcell.stream.state": ["KeyedState"],
    "streamcell.stream.times": ["TimeField"],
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
