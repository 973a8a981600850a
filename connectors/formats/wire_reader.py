"""Reads messages by the schemas that they name. What it has fetched stays, so an outage holds up only a new one."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import repeat
from typing import Any

from streamcell.connectors.codecs import LARGEST_RECORD, format_hint
from streamcell.connectors.formats import FORMATS
from streamcell.connectors.formats.registry import ABSENT, Refusal
from streamcell.connectors.formats.wire import Subject, cause_of, module_of, name_of, split
from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, StreamcellError

SECONDS_TO_APPEAR = 3.0
"""A replica of the registry may lag behind the one that took a new schema."""
_SECONDS_UNKNOWN = 60.0
_MOST_STRANGERS = 100

Decode = Callable[[bytes], Record]


class WireReader:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._decoders: dict[bytes, Decode] = {}
        self._unknown: dict[bytes, str] = {}
        self._unknown_since = -math.inf
        self._strangers = 0
        """Messages of unknown schemas, for as long as none has been known."""

    async def decode(self, values: list[Any]) -> list[Any]:
        # As a rule, all of a batch's messages are good and have one schema.
        with suppress(Exception):
            prefix = split(values[0], ())[0]
            if all(map(bytes.startswith, values, repeat(prefix))) and max(map(len, values)) <= LARGEST_RECORD:
                return list(map(self._decoders[prefix], map(bytes.removeprefix, values, repeat(prefix))))
        records = [await self._decode_one(value) for value in values]
        if not self._decoders:
            self._strangers += sum(split(value, ())[0] in self._unknown for value in values)
            if self._strangers >= _MOST_STRANGERS and not await self._subject.registry.latest(
                self._subject.name
            ):
                raise StreamcellError(
                    f"the Schema Registry knows neither the subject {self._subject.name} nor the schemas of "
                    f"{self._strangers:,} messages; it is another one, or has lost its schemas"
                )
        return records

    async def _decode_one(self, value: bytes | None) -> Record | InputError:
        prefix, payload = split(value, ())
        if len(payload) > LARGEST_RECORD:
            return InputError(f"the message has {len(payload):,} bytes; the limit is {LARGEST_RECORD:,}")
        try:
            decode = self._decoders.get(prefix) or await self._decoder(prefix, value)
        except InputError as error:
            return error
        try:
            return decode(payload)
        except Exception as error:  # the libraries raise all kinds at malformed bytes
            return InputError(f"the message does not fit schema {name_of(prefix)}: {cause_of(error)}")

    async def _decoder(self, prefix: bytes, value: bytes | None) -> Decode:
        if not prefix:
            hint = format_hint(value, self._subject.given.name) if value else None
            raise InputError(hint or f"the message has no {'schema id' if value else 'value'}")
        if is_first := time.monotonic() - self._unknown_since > _SECONDS_UNKNOWN:
            self._unknown.clear()
        if prefix in self._unknown:
            raise InputError(self._unknown[prefix])
        try:
            self._decoders[prefix] = await self._fetch_decoder(prefix, SECONDS_TO_APPEAR * is_first)
        except InputError as error:
            self._unknown[prefix] = str(error)
            self._unknown_since = time.monotonic() if is_first else self._unknown_since
            raise
        return self._decoders[prefix]

    async def _fetch_decoder(self, prefix: bytes, seconds: float) -> Decode:
        name, deadline = name_of(prefix), time.monotonic() + seconds
        while True:
            try:
                schema = await self._subject.registry.schema(name, self._subject.given.subject)
                break
            except Refusal as refusal:
                if refusal.code not in ABSENT or time.monotonic() >= deadline:
                    raise InputError(f"the Schema Registry does not give schema {name}: {refusal}") from None
            await asyncio.sleep(seconds / 10)
        if self._subject.kind not in ("", schema.kind):
            other = FORMATS.get(schema.kind, schema.kind)
            raise InputError(
                f'the message is {other}, not {self._subject.given.name}; set the source\'s format = "{other}"'
            )
        wanted, module = (
            await self._subject.chosen() if self._subject.given.schema else None,
            module_of(schema.kind),
        )
        try:
            decode: Decode = module.reader(schema, wanted)
        except OSError:
            raise
        except Exception as error:
            raise InputError(f"schema {name} cannot be used: {cause_of(error)}") from None
        return decode
