"""Protobuf, on Google's library. A payload starts with the place of its message type in the schema."""

from collections.abc import Callable
from datetime import UTC
from decimal import Decimal
from functools import cache
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from streamcell.connectors.formats.descriptors import DECIMAL, ProtoFile
from streamcell.connectors.formats.protobuf_schema import FIRST_MESSAGE, grown, is_own, own_writer
from streamcell.connectors.formats.registry import Schema
from streamcell.connectors.formats.shapes import as_moment, by_identifier, plain
from streamcell.stream.batch import Record

__all__ = ["grown", "is_own", "own_writer", "reader", "writer"]

Convert = Callable[[Any], Any]

_TIMESTAMP = "google.protobuf.Timestamp"
_WELL_KNOWN: dict[str, Convert] = {
    _TIMESTAMP: lambda message: message.ToDatetime(UTC),
    "google.protobuf.Duration": lambda message: message.seconds + message.nanos / 1e9,
    "google.protobuf.Struct": json_format.MessageToDict,
    "google.protobuf.Value": json_format.MessageToDict,
    "google.protobuf.ListValue": json_format.MessageToDict,
    "google.type.Date": lambda message: f"{message.year:04}-{message.month:02}-{message.day:02}",
    DECIMAL: lambda m: plain(Decimal(f"{int.from_bytes(m.value, signed=True)}e{-m.scale}")),
}


def reader(schema: Schema, wanted: Schema | None) -> Callable[[bytes], Record]:
    file, readings = ProtoFile(schema.text, schema.references), _Readings()

    @cache
    def reading(indexes: tuple[int, ...]) -> tuple[Any, Convert]:
        descriptor = file.message(list(indexes))
        return GetMessageClass(descriptor).FromString, readings.of_message(descriptor)

    def decode(payload: bytes) -> Record:
        indexes, start = ((0,), 1) if payload.startswith(FIRST_MESSAGE) else _indexes(payload)
        parse, convert = reading(indexes)
        record: Record = convert(parse(payload[start:]))
        return record

    return decode


def writer(schema: Schema) -> Callable[[Record], bytes]:
    """In the schema's first message type."""
    descriptor = ProtoFile(schema.text, schema.references).message([0])
    message = GetMessageClass(descriptor)
    return lambda record: FIRST_MESSAGE + message(**_keywords(descriptor, plain(record))).SerializeToString()


class _Readings:
    """Protobuf's own conversion quotes long numbers, and takes several times as long."""

    def __init__(self) -> None:
        self._known: dict[str, Convert] = {}

    def of_message(self, descriptor: Descriptor) -> Convert:
        if descriptor.full_name in self._known:
            return self._known[descriptor.full_name]
        fields: list[tuple[str, bool, Convert | None]] = []

        def convert(message: Any) -> Record:
            """A plain field of proto3 that is not sent is zero. An optional one is null."""
            record: Record = {}
            for name, is_optional, inner in fields:
                if is_optional and not message.HasField(name):
                    record[name] = None
                else:
                    record[name] = inner(getattr(message, name)) if inner else getattr(message, name)
            return record

        self._known[descriptor.full_name] = convert  # a message may hold its own type
        fields += [(field.name, field.has_presence, self._of_field(field)) for field in descriptor.fields]
        return convert

    def _of_field(self, field: FieldDescriptor) -> Convert | None:
        if _is_map(field):
            inner = self._of_value(field.message_type.fields_by_name["value"]) or (lambda value: value)
            return lambda entries: {str(key): inner(entries[key]) for key in sorted(entries)}
        each = self._of_value(field)
        if field.is_repeated:
            return (lambda values: list(map(each, values))) if each else list
        return each

    def _of_value(self, field: FieldDescriptor) -> Convert | None:
        if field.enum_type:
            names = {value.number: value.name for value in field.enum_type.values}
            return lambda number: names.get(number, number)
        if not (kind := field.message_type):
            return None
        if _is_wrapper(kind):
            return lambda message: message.value
        return _WELL_KNOWN.get(kind.full_name) or self.of_message(kind)


def _keywords(descriptor: Descriptor, record: Record) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    record = by_identifier(record, descriptor.fields_by_name)
    for field in descriptor.fields:
        if (value := record.get(field.name)) is None:
            if field.name in record and not (
                field.has_presence or field.is_repeated or field.default_value == ""
            ):
                raise ValueError(
                    f"{field.name} is null, which readers would take for 0; make the field optional"
                )
        elif _is_map(field):
            inner = field.message_type.fields_by_name["value"]
            keywords[field.name] = {key: _fitted(inner, item) for key, item in value.items()}
        elif field.is_repeated:
            keywords[field.name] = [
                _fitted(field, item) for item in (value if type(value) is list else [value])
            ]
        else:
            keywords[field.name] = _fitted(field, value)
    return keywords


def _fitted(field: FieldDescriptor, value: Any) -> Any:
    if not (kind := field.message_type):
        is_whole = type(value) is float and value.is_integer()
        return int(value) if is_whole and field.type not in (field.TYPE_DOUBLE, field.TYPE_FLOAT) else value
    if kind.full_name == _TIMESTAMP:
        return as_moment(value)
    if _is_wrapper(kind):
        return {"value": _fitted(kind.fields[0], value)}
    if type(value) is not dict:
        raise ValueError(f"{field.name} must hold the fields of {kind.name}")
    return value if kind.full_name in _WELL_KNOWN else _keywords(kind, value)


def _is_map(field: FieldDescriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _is_wrapper(kind: Descriptor) -> bool:
    return bool(kind.file.name == "google/protobuf/wrappers.proto")


def _indexes(payload: bytes) -> tuple[tuple[int, ...], int]:
    """A count and then the indexes, all as zigzag varints; and where the message starts."""
    numbers: list[int] = []
    number = shift = 0
    for place, byte in enumerate(payload[:100], 1):
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            numbers.append(number >> 1 ^ -(number & 1))
            number = shift = 0
            if len(numbers) == numbers[0] + 1:
                return tuple(numbers[1:]) or (0,), place
    raise ValueError("it does not start with the indexes of its message type")
