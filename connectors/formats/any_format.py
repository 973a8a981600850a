"""Reads each message in the format that it seems to have, for a look at a topic."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from streamcell.connectors.codecs import decode_either, is_line_protocol
from streamcell.connectors.formats.influx import Influx
from streamcell.connectors.formats.registered import AnyRegistered, opened_briefly
from streamcell.connectors.formats.wire import split
from streamcell.stream.codec import Codec
from streamcell.stream.errors import InputError


class AnyFormat(Codec):
    uses_headers = True

    def __init__(self, registered: Codec | None = None) -> None:
        self._registered = registered

    @asynccontextmanager
    async def open(self, connector: Any) -> AsyncIterator[Codec]:
        if not connector.kafka.schema_registry:
            yield self
            return
        async with opened_briefly(AnyRegistered(), connector) as registered:
            yield AnyFormat(registered)

    async def decode(self, values: Sequence[bytes], headers: Any) -> list[Any]:
        return [await self._decode(value, own) for value, own in zip(values, headers, strict=True)]

    async def _decode(self, value: bytes, headers: Any) -> Any:
        if split(value, headers)[0]:
            if not self._registered:
                return InputError(
                    "the message names a schema in a Schema Registry; give --registry or --config"
                )
            return (await self._registered.decode([value], [headers]))[0]
        if value and is_line_protocol(value):
            return (await Influx().decode([value], None))[0]
        return decode_either(value)
