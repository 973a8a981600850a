"""The topics and the ACLs that a pipeline needs, worked out without a broker."""

from collections.abc import Iterable, Iterator

from streamcell.connectors.kafka.admin import NO_EXPIRY
from streamcell.connectors.kafka.backend import KafkaBackend
from streamcell.connectors.kafka.settings import OnKafka
from streamcell.connectors.kafka.stored_state import inputs_of
from streamcell.stream.worker import Backend


def describe_resources(all_backends: Iterable[Backend]) -> Iterator[str]:
    backends = [backend for backend in all_backends if isinstance(backend, KafkaBackend)]
    if not backends:
        yield "This pipeline does not use Kafka."
        return
    acls: dict[tuple[str, str, str], set[str]] = {}
    for backend in backends:
        names = backend.names
        for topic, operations in backend.rights.items():
            acls.setdefault(("topic", topic, "literal"), set()).update(operations)
        acls["group", names.group, "literal"] = {"Read"}
        acls["transactional-id", names.transactional_id(""), "prefixed"] = {"Write"}
    rows = [("RESOURCE", "NAME", "PATTERN", "OPERATIONS")]
    rows += [(*resource, ",".join(sorted(operations))) for resource, operations in acls.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    yield "\nThe commands need more, for as long as they run:"
    for backend in backends:
        names = backend.names
        if inputs := inputs_of(backend.flow):
            yield f"  replay {names.flow}: Read on {names.dead_topic} and on the group {names.replay_group};"
            yield f"    Write and DescribeConfigs on {', '.join(inputs)}, and on the topic of --to"
        if backend.flow.is_parallel:
            yield f"  state repartition {names.flow}: Alter on {names.state_topic}"
    yield "\nA topic that does not exist yet also needs Create. To make these yourself, give them"
    yield f"{', '.join(map('='.join, NO_EXPIRY.items()))} and:"
    for backend in backends:
        if backend.flow.is_parallel and isinstance(backend.flow.source, OnKafka):
            yield f"  {backend.names.state_topic}: as many partitions as {backend.flow.source.topic}"
            yield f"  {backend.names.keys_topic}: 1 partition"
        else:
            yield f"  {backend.names.state_topic}: 1 partition"
        yield f"  {backend.names.ledger_topic}: 1 partition"
