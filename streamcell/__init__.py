"""A stream engine that learns while it runs."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command line starts without NumPy and numba.
_MODULES = {
    "streamcell.connectors.codecs": ["encode_batch"],
    "streamcell.connectors.files.sink": ["FileSink"],
    "streamcell.connectors.files.source": ["FileSource"],
    "streamcell.connectors.formats.influx": ["Influx"],
    "streamcell.connectors.formats.registered": ["Avro", "JsonSchema", "Protobuf"],
    "streamcell.connectors.kafka.settings": ["Kafka", "SASL", "SchemaRegistry", "TLS"],
    "streamcell.connectors.kafka.sink": ["KafkaSink"],
    "streamcell.connectors.kafka.source": ["KafkaSource"],
    "streamcell.connectors.memory": ["MemorySink", "MemorySource"],
    "streamcell.connectors.video.sink": ["VideoSink"],
    "streamcell.connectors.video.source": ["VideoSource"],
    "streamcell.operators.cellular.model": ["SOCeNN"],
    "streamcell.operators.cellular.network": ["CellularNetwork"],
    "streamcell.operators.cellular.operator": ["EdgeStep"],
    "streamcell.operators.cellular.video": ["VideoEdges"],
    "streamcell.operators.fuzzy.model": ["FuzzyApproximator"],
    "streamcell.operators.measure.area_tools": ["CircleTool", "CounterTool", "ObjectsTool"],
    "streamcell.operators.measure.line_tools": ["EdgeTool", "WidthTool"],
    "streamcell.operators.measure.step": ["MeasureStep"],
    "streamcell.operators.preparation.assemble": ["AssembleStep"],
    "streamcell.operators.rbf.model": ["LocalRBF"],
    "streamcell.operators.shaping.steps": ["ComputeStep", "FilterStep"],
    "streamcell.operators.soft_sensor.fuzzy": ["FuzzyStep"],
    "streamcell.operators.soft_sensor.rbf": ["RBFStep"],
    "streamcell.operators.soft_sensor.own_model": ["ModelStep"],
    "streamcell.backtesting.tables": ["backtest"],
    "streamcell.stream.batch": ["Batch"],
    "streamcell.stream.codec": ["Codec", "CodecSetting", "Message", "codec_of"],
    "streamcell.stream.contracts": [
        "Chunk",
        "Operator",
        "Sink",
        "Sinks",
        "Source",
        "SourcePartition",
        "TaskContext",
        "Writer",
    ],
    "streamcell.stream.durations": ["Duration"],
    "streamcell.stream.settings": ["LocalPath", "settings"],
    "streamcell.pictures.edge_maps": ["read_edges"],
    "streamcell.stream.errors": ["InputError", "SimulatedCrash", "StreamcellError", "UnreadableRecord"],
    "streamcell.operators.preparation.flags": ["QualityFlags"],
    "streamcell.stream.flow": ["FlowInput", "Flow", "Step"],
    "streamcell.stream.state": ["KeyedState"],
    "streamcell.stream.times": ["TimeField"],
    "streamcell.config": ["load_pipeline"],
    "streamcell.monitoring.settings": ["Http", "Logging"],
    "streamcell.pipeline": ["Pipeline"],
    "streamcell.testing.connectors": ["check_codec", "check_sink", "check_source"],
    "streamcell.testing.rig": ["ContractBroken"],
    "streamcell.testing.steps": ["check_step"],
    "streamcell.service": ["monitored"],
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'streamcell' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
