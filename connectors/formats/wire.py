"""Confluent's wire format: a message names its schema by a prefix, or in a header."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import UUID

from streamcell.connectors.codecs import LARGEST_RECORD, format_hint
from streamcell.connectors.formats.registered import FORMATS, RegistryCodec
from streamcell.connectors.formats.registry import ABSENT, INCOMPATIBLE, Refusal, Registry, Schema
from streamcell.connectors.formats.shapes import MOST_FIELDS, Fields, Shapes, kind_of
from streamcell.stream.batch import Record
from streamcell.stream.codec import Codec, Message
from streamcell.stream.errors import InputError, StreamcellError

HEADER = "__value_schema_id"
# By the magic byte: an id of four bytes, or a GUID.
_PREFIX_SIZES = {0: 5, 1: 17}
SECONDS_TO_APPEAR = 3.0
"""A replica of the registry may lag behind the one that took a new schema."""
_SECONDS_UNKNOWN = 60.0
_MOST_VERSIONS = 200
_TRIES = 5

Decode = Callable[[bytes], Record]
Encode = Callable[[Record], bytes]


class WireCodec(Codec):
    """One task's use of a registry. What it has fetched stays, so an outage holds up only a new schema."""

    uses_headers = True

    def __init__(self, given: RegistryCodec, registry: Registry, subject: str) -> None:
        self._given, self._registry, self._subject = given, registry, subject
        self._kind = next((kind for kind, name in FORMATS.items() if name == given.name), "")
        self._decoders: dict[bytes, Decode] = {}
        self._unknown: dict[bytes, str] = {}
        self._unknown_since = -math.inf
        self._shapes = Shapes()
        self._encoders: dict[Any, tuple[bytes, Encode]] = {}
        self._schema: Schema | None = None
        self._versions = 0

    async def decode(self, values: Sequence[Any], headers: Any) -> list[Any]:
        records: list[Record | InputError] = []
        for value, own in zip(values, headers or [()] * len(values), strict=True):
            prefix, payload = split(value, own)
            decode = self._decoders.get(prefix) if prefix else None
            try:
                decode = decode or await self._decoder(prefix, value)
                if len(payload) > LARGEST_RECORD:
                    raise InputError(
                        f"the message has {len(payload):,} bytes; the limit is {LARGEST_RECORD:,}"
                    )
            except InputError as error:
                records.append(error)
                continue
            try:
                records.append(decode(payload))
            except Exception as error:  # the libraries raise all kinds at malformed bytes
                records.append(
                    InputError(f"the message does not fit schema {_name(prefix)}: {_cause(error)}")
                )
        return records

    async def encode(self, records: Sequence[Record]) -> list[Any]:
        shaped: list[tuple[Record, Any] | InputError] = []
        for record in records:
            try:
                shaped.append((record, None) if self._given.schema else self._shapes.of(record))
            except (ValueError, TypeError) as error:
                shaped.append(self._unwritable(error))
        if len(self._encoders) > MOST_FIELDS:
            self._encoders.clear()
        new = {own[1]: own[0] for own in shaped if type(own) is tuple and own[1] not in self._encoders}
        refused = await self._prepare(new) if new else {}
        is_prefixed = self._given.id_in == "prefix"
        messages: list[bytes | Message | InputError] = []
        for own in shaped:
            if isinstance(own, InputError) or (refused and own[1] in refused):
                messages.append(own if isinstance(own, InputError) else refused[own[1]])
                continue
            prefix, encode = self._encoders[own[1]]
            try:
                payload = encode(own[0])
            except Exception as error:
                messages.append(self._unwritable(error))
            else:
                messages.append(prefix + payload if is_prefixed else self._with_header(prefix, payload))
        return messages

    async def _decoder(self, prefix: bytes, value: bytes | None) -> Decode:
        if not prefix:
            hint = format_hint(value, self._given.name) if value else None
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
        name, deadline = _name(prefix), time.monotonic() + seconds
        while True:
            try:
                schema = await self._registry.schema(name, self._given.subject)
                break
            except Refusal as refusal:
                if refusal.code not in ABSENT or time.monotonic() >= deadline:
                    raise InputError(f"the Schema Registry does not give schema {name}: {refusal}") from None
            await asyncio.sleep(seconds / 10)
        if self._kind not in ("", schema.kind):
            other = FORMATS.get(schema.kind, schema.kind)
            raise InputError(
                f'the message is {other}, not {self._given.name}; set the source\'s format = "{other}"'
            )
        wanted, module = await self._chosen() if self._given.schema else None, _module(schema.kind)
        try:
            decode: Decode = module.reader(schema, wanted)
        except OSError:
            raise
        except Exception as error:
            raise InputError(f"schema {name} cannot be used: {_cause(error)}") from None
        return decode

    async def _chosen(self) -> Schema:
        """What the setting `schema` names."""
        if isinstance(path := self._given.schema, Path):
            return Schema(self._kind, path.read_text(encoding="utf-8-sig", errors="replace"), {})
        if schema := await self._latest():
            return schema
        raise StreamcellError(
            f"the Schema Registry has no subject {self._subject}; set the format's `subject`"
        )

    async def _latest(self) -> Schema | None:
        schema = await self._registry.latest(self._subject)
        if schema and schema.kind != self._kind:
            raise StreamcellError(
                f"the subject {self._subject} holds {FORMATS.get(schema.kind)}, not {self._given.name}; "
                "change the format, or its `subject`"
            )
        return schema

    async def _prepare(self, examples: dict[Any, Record]) -> dict[Any, InputError]:
        """Makes an encoder for each of these shapes. Returns those that cannot have one."""
        module = _module(self._kind)
        try:
            if self._given.schema:
                schema = await self._chosen()
                try:
                    encode = module.writer(schema)
                except Exception as error:
                    raise StreamcellError(
                        f"the schema {self._given.schema} cannot be used: {_cause(error)}"
                    ) from None
                schema = (
                    schema
                    if schema.id
                    else await self._registry.register(self._subject, self._kind, schema.text)
                )
                self._encoders[None] = (self._prefix(schema), encode)
                return {}
            shapes: dict[Any, Any] = {key: kind_of(record) for key, record in examples.items()}
            refused = await self._grow(module, shapes)
        except Refusal as refusal:
            raise StreamcellError(
                f"the Schema Registry refuses the schema for {self._subject}: {refusal}"
            ) from None
        for key in shapes.keys() - refused.keys():
            assert self._schema
            self._encoders[key] = (self._prefix(self._schema), module.own_writer(self._schema, shapes[key]))
        return refused

    async def _grow(self, module: Any, shapes: dict[Any, Fields]) -> dict[Any, InputError]:
        """Registers a version with room for the shapes, on top of whatever other workers have registered."""
        if self._schema and not (found := self._grown(module, shapes))[0]:
            return found[1]
        for tries_left in reversed(range(_TRIES)):
            self._schema = await self._latest()
            if self._schema and (self._schema.references or not module.is_own(self._schema.text)):
                raise StreamcellError(
                    f"the subject {self._subject} has a schema of another program's; write in it with format = "
                    f'{{ type = "{self._given.name}", schema = "latest" }}, or give the format another `subject`'
                )
            text, refused = self._grown(module, shapes)
            try:
                if text:
                    self._schema = await self._registry.register(self._subject, self._kind, text)
                    self._versions += 1
                break
            except Refusal as refusal:
                if refusal.code not in INCOMPATIBLE or not tries_left:
                    raise
        return refused

    def _grown(self, module: Any, shapes: dict[Any, Fields]) -> tuple[str | None, dict[Any, InputError]]:
        """The new version, if one is needed, and the shapes that none can hold."""
        text, refused = None, {}
        # A null says nothing of its field's type, so records that have a value go first.
        for key, shape in sorted(shapes.items(), key=lambda item: repr(item[1]).count("'null'")):
            try:
                wider = module.grown(text or (self._schema and self._schema.text), shape)
                if wider and self._versions >= _MOST_VERSIONS:
                    raise ValueError(
                        f"its schema has changed {_MOST_VERSIONS} times; list the sink's `fields`"
                    )
                text = wider or text
            except ValueError as error:
                refused[key] = self._unwritable(error)
        return text, refused

    def _prefix(self, schema: Schema) -> bytes:
        if schema.guid and self._given.id_in == "header":
            return b"\1" + UUID(schema.guid).bytes
        return b"\0" + (schema.id or 0).to_bytes(4)

    def _with_header(self, prefix: bytes, payload: bytes) -> Message:
        """Protobuf's message indexes go with the id. Ours are one byte."""
        size = int(self._kind == "PROTOBUF")
        return Message(payload[size:], [(HEADER, prefix + payload[:size])])

    def _unwritable(self, error: Exception) -> InputError:
        return InputError(f"the result cannot be written as {self._given.name}: {_cause(error)}")


def split(value: bytes | None, headers: Sequence[tuple[str, bytes]] | None) -> tuple[bytes, bytes]:
    """What names a message's schema, or nothing; and the rest."""
    if value is None:
        return b"", b""
    for name, given in headers or ():
        if name == HEADER and given:
            value = given + value
            break
    size = _PREFIX_SIZES.get(value[0], 0) if value else 0
    return (value[:size], value[size:]) if len(value) >= size else (b"", value)


def _name(prefix: bytes) -> int | str:
    return str(UUID(bytes=prefix[1:])) if prefix[0] else int.from_bytes(prefix[1:])


def _module(kind: str) -> Any:
    name = FORMATS.get(kind, kind)
    try:
        return import_module(f"streamcell.connectors.formats.{FORMATS[kind].replace('-', '_')}")
    except KeyError:
        raise InputError(f"the message's schema is of the type {name}, which is not read") from None
    except ImportError:
        raise StreamcellError(f"{name} needs an extra: pip install 'streamcell[{name}]'") from None


def _cause(error: Exception) -> str:
    if isinstance(error, EOFError | IndexError | StopIteration):
        return "it is cut short, or was written with another schema"
    return f"{' '.join(str(error).split()) or type(error).__name__:.300}"
