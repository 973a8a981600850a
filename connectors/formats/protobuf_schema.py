"""The Protobuf schema that a sink derives from its records, and writing in it."""

import zlib
from collections.abc import Callable
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.message_factory import GetMessageClass

from streamcell.connectors.codecs import to_json
from streamcell.connectors.formats.descriptors import ProtoFile, serialized
from streamcell.connectors.formats.registry import Schema
from streamcell.connectors.formats.shapes import (
    OWN_MARK,
    Fields,
    Items,
    Kind,
    check_room,
    identifiers,
    usual_kind,
)
from streamcell.stream.batch import Record

FIRST_MESSAGE = b"\0"
_TIMESTAMP_FILE, _TIMESTAMP = "google/protobuf/timestamp.proto", ".google.protobuf.Timestamp"
_TYPES = {
    "double": Field.TYPE_DOUBLE,
    "long": Field.TYPE_INT64,
    "string": Field.TYPE_STRING,
    "boolean": Field.TYPE_BOOL,
    "bytes": Field.TYPE_BYTES,
}
# Above the numbers that Protobuf reserves, and within three bytes.
_FIRST_NUMBER, _NUMBERS = 20_000, 240_000

Convert = Callable[[Any], Any]


def is_own(text: str) -> bool:
    return bool(ProtoFile(text).proto.package == OWN_MARK)


def grown(text: str | None, shape: Fields) -> str | None:
    """The schema with room for this shape too, or None if it has that. It is proto2, where any field can be null."""
    file = ProtoFile(text).proto if text else FileDescriptorProto(package=OWN_MARK)
    file.name = "record.proto"
    before = serialized(file)
    _fit(
        file,
        file.message_type[0] if text else file.message_type.add(name="Record"),
        f".{OWN_MARK}.Record",
        shape,
    )
    return None if serialized(file) == before else serialized(file)


def own_writer(schema: Schema, shape: Fields) -> Callable[[Record], bytes]:
    file = ProtoFile(schema.text)
    message = GetMessageClass(file.message([0]))
    keywords = _fit(file.proto, file.proto.message_type[0], f".{OWN_MARK}.Record", shape)
    return lambda record: FIRST_MESSAGE + message(**keywords(record)).SerializeToString()


def _fit(file: FileDescriptorProto, message: DescriptorProto, path: str, shape: Fields) -> Convert:
    """Adds the fields that the message lacks. Returns what turns a record of this shape into its keywords."""
    plan: list[tuple[str, str, Convert | None]] = []
    taken = {name for name, _ in identifiers(shape)}
    for (given, _), (name, kind) in zip(shape.fields, identifiers(shape), strict=True):
        if kind in ("null", Items(())):
            if kind == "null" and all(field.name != name for field in message.field):
                _field(file, message, path, name, usual_kind(name, kind), False, taken)
            continue
        convert: Convert | None = None
        is_list = isinstance(kind, Items)
        if isinstance(kind, Items):
            kind = kind.kinds[0] if len(kind.kinds) == 1 else "null"
        if kind == "null" or isinstance(kind, Items):
            # Protobuf has no list of lists, of nulls, or of values that differ in type.
            kind, is_list, convert = "string", False, lambda value: to_json(value).decode()
        field = _field(file, message, path, name, kind, is_list, taken)
        if isinstance(kind, Fields):
            own = field.type_name.rpartition(".")[2]
            nested = next(nested for nested in message.nested_type if nested.name == own)
            convert = _fit(file, nested, f"{path}.{own}", kind)
            convert = _for_each(convert) if is_list else convert
        plan.append((given, field.name, convert))
    return lambda record: {to: convert(record[own]) if convert else record[own] for own, to, convert in plan}


def _for_each(convert: Convert) -> Convert:
    return lambda values: list(map(convert, values))


def _field(
    file: FileDescriptorProto,
    message: DescriptorProto,
    path: str,
    name: str,
    kind: Kind,
    is_list: bool,
    taken: set[str],
) -> Field:
    """A field never changes its type. Values of another go beside it: text in `flow` goes to `flow_string`."""
    word = kind if isinstance(kind, str) else "record"
    wanted = (_TYPES.get(word, Field.TYPE_MESSAGE), is_list, word == "timestamp")
    fields = {field.name: field for field in message.field}
    while field := fields.get(name):
        if (field.type, field.label == Field.LABEL_REPEATED, field.type_name == _TIMESTAMP) == wanted:
            return field
        name += f"_{word}{'s' * is_list}"
        while name in taken:
            name += "_"
    check_room(len(fields))
    # By the name, so that workers agree without asking each other, and so do a test's registry and the plant's.
    number, used = _FIRST_NUMBER + zlib.crc32(name.encode()) % _NUMBERS, {f.number for f in message.field}
    while number in used:
        number += 1
    label = Field.LABEL_REPEATED if is_list else Field.LABEL_OPTIONAL
    field = message.field.add(name=name, json_name=name, number=number, type=wanted[0], label=label)
    if word == "record":
        field.type_name = f"{path}.{message.nested_type.add(name=f'Fields{number}').name}"
    elif word == "timestamp":
        field.type_name = _TIMESTAMP
        file.dependency[:] = [_TIMESTAMP_FILE]
    return field
