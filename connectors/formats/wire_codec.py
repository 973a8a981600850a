"""One task's use of a Schema Registry."""

from collections.abc import Sequence
from typing import Any

from streamcell.connectors.formats.wire import Subject, split
from streamcell.connectors.formats.wire_reader import WireReader
from streamcell.connectors.formats.wire_writer import WireWriter
from streamcell.stream.batch import Record
from streamcell.stream.codec import Codec


class WireCodec(Codec):
    uses_headers = True

    def __init__(self, subject: Subject) -> None:
        self._reader, self._writer = WireReader(subject), WireWriter(subject)

    async def decode(self, values: Sequence[Any], headers: Any) -> list[Any]:
        return await self._reader.decode(self.self_contained(list(values), headers or ()))

    async def encode(self, records: Sequence[Record]) -> list[Any]:
        return await self._writer.encode(records)

    async def check(self) -> None:
        await self._writer.check()

    def self_contained(self, values: list[Any], headers: Any) -> list[Any]:
        if not any(headers):
            return values
        return [
            None if v is None else b"".join(split(v, own)) for v, own in zip(values, headers, strict=True)
        ]
