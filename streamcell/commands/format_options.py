"""Options of the commands that read or write a topic in some format."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from streamcell.stream.errors import InputError

if TYPE_CHECKING:
    from streamcell.connectors.kafka.settings import Kafka

Registry = Annotated[
    str | None,
    typer.Option(help="The Schema Registry's URL. One with a login goes in --config.", metavar="URL"),
]


def with_registry(kafka: Kafka, url: str | None, format: str | None) -> Kafka:
    from streamcell.connectors.formats import FORMATS
    from streamcell.connectors.kafka.settings import SchemaRegistry

    if url:
        try:
            return replace(kafka, schema_registry=SchemaRegistry(url=url))
        except InputError as error:
            raise InputError(f"--registry: {error}") from None
    if format in FORMATS.values() and not kafka.schema_registry:
        raise InputError(f"--format {format} needs --registry URL, or --config with kafka.schema_registry")
    return kafka
