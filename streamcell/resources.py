"""The topics and the ACLs that a pipeline needs, worked out without a broker."""

from collections.abc import Iterator

from streamcell.connectors.kafka.admin import NO_EXPIRY
from streamcell.connectors.kafka.backend import KafkaBackend
from streamcell.connectors.kafka.settings import OnKafka
from streamcell.pipeline import Pipeline

_READ: tuple[str, ...] = ("Read",)
_WRITE: tuple[str, ...] = ("Write", "DescribeConfigs")


def describe_resources(pipeline: Pipeline) -> Iterator[str]:
    backends = [
        backend for backend in map(pipeline.home, pipeline.flows) if isinstance(backend, KafkaBackend)
    ]
    if not backends:
        yield "This pipeline does not use Kafka."
        return
    acls: dict[tuple[str, str, str], set[str]] = {}
    for backend in backends:
        flow, names = backend.flow, backend.names
        ends: list[tuple[object, tuple[str, ...]]] = [(flow_input.source, _READ) for flow_input in flow.feeds]
        ends += [(sink, _WRITE) for sink in (*flow.sinks, flow.dead_letters)]
        needs = [(end.topic, operations) for end, operations in ends if isinstance(end, OnKafka)]
        needs.append((names.state_topic, (*_READ, *_WRITE, "Delete")))
        if backend.splits:
            needs.append((names.keys_topic, (*_READ, *_WRITE, "Delete")))
        for topic, operations in needs:
            acls.setdefault(("topic", topic, "literal"), set()).update(operations)
        acls["group", names.group, "literal"] = {"Read"}
        acls["transactional-id", names.transactional_id(""), "prefixed"] = {"Write"}
    rows = [("RESOURCE", "NAME", "PATTERN", "OPERATIONS")]
    rows += [(*resource, ",".join(sorted(operations))) for resource, operations in acls.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield "\nA topic that does not exist yet also needs Create. To make these yourself, give them"
    yield f"{', '.join(map('='.join, NO_EXPIRY.items()))} and:"
    for backend in backends:
        if backend.splits and isinstance(backend.flow.source, OnKafka):
            yield f"  {backend.names.state_topic}: as many partitions as {backend.flow.source.topic}"
            yield f"  {backend.names.keys_topic}: 1 partition"
        else:
            yield f"  {backend.names.state_topic}: 1 partition"
