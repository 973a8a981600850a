"""Writes messages in a given schema, or in one that it derives and registers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

import orjson

from streamcell.connectors.formats.avro_columns import column_writer
from streamcell.connectors.formats.registry import INCOMPATIBLE, Refusal, Schema
from streamcell.connectors.formats.shapes import MOST_FIELDS, Fields, Shapes, kind_of
from streamcell.connectors.formats.wire import HEADER, Subject, cause_of, module_of
from streamcell.stream.batch import Record
from streamcell.stream.codec import Message
from streamcell.stream.errors import InputError, StreamcellError
from streamcell.stream.rows import taken

_MOST_VERSIONS = 200
_TRIES = 5

Encode = Callable[[Record], bytes]


class WireWriter:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._shapes = Shapes()
        self._encoders: dict[Any, tuple[bytes, Encode, Callable[[Sequence[Record]], list[bytes]] | None]] = {}
        self._encode_given: Encode | None = None
        self._schema: Schema | None = None
        self._versions = 0

    async def encode(self, records: Sequence[Record]) -> list[Any]:
        messages: list[Any] = list(records)
        shapes: dict[Any, list[int]] = {}
        for row, record in enumerate(records):
            try:
                messages[row], shape = self._shapes.of(record)
                shapes.setdefault(shape, []).append(row)
            except (ValueError, TypeError) as error:
                messages[row] = self._unwritable(error)
        if len(self._encoders) > MOST_FIELDS:
            self._encoders.clear()
        new = {shape: messages[rows[0]] for shape, rows in shapes.items() if shape not in self._encoders}
        refused = await self._prepare(new) if new else {}
        for shape, rows in shapes.items():
            own = (
                [refused[shape]] * len(rows)
                if shape in refused
                else self._encode(shape, taken(messages, rows))
            )
            for row, message in zip(rows, own, strict=True):
                messages[row] = message
        return messages

    async def check(self) -> None:
        """Raises what would stop a sink, and registers nothing."""
        await (self._given_encoder() if self._subject.given.schema else self._own_latest())

    def _encode(self, shape: Any, records: list[Record]) -> list[Any]:
        prefix, encode, encode_all = self._encoders[shape]
        frame = (
            prefix.__add__ if self._subject.given.id_in == "prefix" else partial(self._with_header, prefix)
        )
        with suppress(Exception):
            return list(map(frame, encode_all(records) if encode_all else map(encode, records)))
        messages: list[Any] = []
        for record in records:
            try:
                messages.append(frame(encode(record)))
            except Exception as error:
                messages.append(self._unwritable(error))
        return messages

    async def _own_latest(self) -> Schema | None:
        schema = await self._subject.latest()
        if schema and (schema.references or not module_of(self._subject.kind).is_own(schema.text)):
            raise StreamcellError(
                f"the subject {self._subject.name} has a schema of another program's; write in it with format = "
                f'{{ type = "{self._subject.given.name}", schema = "latest" }}, or give the format another `subject`'
            )
        return schema

    async def _given_encoder(self) -> tuple[Schema, Encode]:
        schema = await self._subject.chosen()
        try:
            return schema, module_of(self._subject.kind).writer(schema)
        except Exception as error:
            raise StreamcellError(
                f"the schema {self._subject.given.schema} cannot be used: {cause_of(error)}"
            ) from None

    async def _prepare(self, examples: dict[Any, Record]) -> dict[Any, InputError]:
        """Makes an encoder for each of these shapes. Returns those that cannot have one."""
        module = module_of(self._subject.kind)
        kinds: dict[Any, Any] = {}
        refused: dict[Any, InputError] = {}
        try:
            if not self._subject.given.schema:
                kinds = {shape: kind_of(record) for shape, record in examples.items()}
                refused = await self._grow(module, kinds)
            elif not self._schema:
                schema, self._encode_given = await self._given_encoder()
                self._schema = (
                    schema
                    if schema.id
                    else await self._subject.registry.register(
                        self._subject.name, self._subject.kind, schema.text
                    )
                )
        except Refusal as refusal:
            raise StreamcellError(
                f"the Schema Registry refuses the schema for {self._subject.name}: {refusal}"
            ) from None
        for shape in examples.keys() - refused.keys():
            assert self._schema
            encode = self._encode_given or module.own_writer(self._schema, kinds[shape])
            encode_all = (
                column_writer(orjson.loads(self._schema.text), examples[shape])
                if self._subject.kind == "AVRO"
                else None
            )
            self._encoders[shape] = (self._prefix(self._schema), encode, encode_all)
        return refused

    async def _grow(self, module: Any, shapes: dict[Any, Fields]) -> dict[Any, InputError]:
        """Registers a version with room for the shapes, on top of whatever other workers have registered."""
        if self._schema and not (found := self._grown(module, shapes))[0]:
            return found[1]
        for tries_left in reversed(range(_TRIES)):
            self._schema = await self._own_latest()
            text, refused = self._grown(module, shapes)
            try:
                if text:
                    self._schema = await self._subject.registry.register(
                        self._subject.name, self._subject.kind, text
                    )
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
        if schema.guid and self._subject.given.id_in == "header":
            return b"\1" + UUID(schema.guid).bytes
        return b"\0" + (schema.id or 0).to_bytes(4)

    def _with_header(self, prefix: bytes, payload: bytes) -> Message:
        """Protobuf's message indexes go with the id. Ours are one byte."""
        size = int(self._subject.kind == "PROTOBUF")
        return Message(payload[size:], [(HEADER, prefix + payload[:size])])

    def _unwritable(self, error: Exception) -> InputError:
        return InputError(f"the result cannot be written as {self._subject.given.name}: {cause_of(error)}")
