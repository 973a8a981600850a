"""The settings of the formats whose schemas a Schema Registry holds. Their libraries load when they are opened."""

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

from streamcell.connectors.kafka.settings import SchemaRegistry
from streamcell.stream.codec import Codec
from streamcell.stream.errors import InputError
from streamcell.stream.settings import FieldName, LocalPath, settings

PATIENCE = 10.0
"""How many seconds a command waits for a registry that is away."""


@settings
class RegistryCodec(Codec):
    subject: FieldName | None = None
    """By default the topic's name and "-value"."""
    schema: Literal["latest"] | LocalPath | None = None
    """A file, or the subject's latest version. Without it, a sink derives its own from the records."""
    id_in: Literal["prefix", "header"] = "prefix"
    """Where a sink puts the schema's id. A source looks in both places."""

    uses_headers = True
    name: ClassVar[str]
    library: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        if self.library and not find_spec(self.library):
            raise InputError(f"this format needs an extra: pip install 'streamcell[{self.name}]'")
        if isinstance(self.schema, Path) and not self.schema.is_file():
            raise InputError(f'schema must be "latest" or a file, and {self.schema} is none')

    @asynccontextmanager
    async def open(self, connector: Any, patience: float = math.inf) -> AsyncIterator[Any]:
        from streamcell.connectors.formats.registry import open_registry
        from streamcell.connectors.formats.wire import Subject
        from streamcell.connectors.formats.wire_codec import WireCodec

        async with open_registry(self.registry_of(connector), patience) as registry:
            yield WireCodec(Subject(self, registry, self.subject or f"{connector.topic}-value"))

    async def check(self, sink: Any) -> None:
        async with self.open(sink, PATIENCE) as codec:
            await codec.check()

    def registry_of(self, connector: Any) -> SchemaRegistry:
        registry: SchemaRegistry | None = getattr(getattr(connector, "kafka", None), "schema_registry", None)
        if not registry:
            raise InputError(
                f'the format "{self.name}" needs a Schema Registry: schema_registry = {{ url = "..." }} in [kafka]'
            )
        return registry


@settings
class Avro(RegistryCodec):
    name = "avro"
    library = "fastavro"


@settings
class Protobuf(RegistryCodec):
    name = "protobuf"
    library = "grpc_tools"


@settings
class JsonSchema(RegistryCodec):
    name = "json-schema"

    def __post_init__(self) -> None:
        if self.schema and not find_spec("jsonschema_rs"):
            raise InputError("`schema` needs an extra: pip install 'streamcell[json-schema]'")
        super().__post_init__()


@settings
class AnyRegistered(RegistryCodec):
    """Reads each message in the format of its schema, for a look at a topic."""

    name = "any"


def opened_briefly(codec: Codec, connector: Any) -> AbstractAsyncContextManager[Codec]:
    """For a command, which someone is waiting for."""
    return codec.open(connector, PATIENCE) if isinstance(codec, RegistryCodec) else codec.open(connector)
