"""Writes flat records of one shape as Avro, a column at a time. It gives the bytes that fastavro gives, sooner."""

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from streamcell.connectors.formats.shapes import identifier
from streamcell.stream.batch import Record

Part = tuple[bytes, str, str]
"""A field's constant bytes, such as its union's branch; then the type and the name of its value, if it has one."""

_TYPES = {
    float: ["double"],
    int: ["double", "long"],
    bool: ["boolean"],
    str: ["string"],
    type(None): ["null"],
}
_CODES = {"double": "d", "boolean": "?", "null": ""}
_MILLISECONDS = {"type": "long", "logicalType": "timestamp-millis"}


def column_writer(schema: Any, example: Record) -> Callable[[Sequence[Record]], list[bytes]] | None:
    """For records with the example's fields and types. None if they need more than primitive types."""
    names = {identifier(name): name for name in example}
    fields = schema.get("fields") if isinstance(schema, dict) else None
    parts = [part for field in fields or () if (part := _part(field, names.get(field["name"]), example))]
    if not fields or len(parts) < len(fields) or len(names) < len(example):
        return None
    runs = [(is_fixed, list(run)) for is_fixed, run in groupby(parts, lambda part: part[1] in _CODES)]

    def encode(records: Sequence[Record]) -> list[bytes]:
        columns: list[Iterable[bytes]] = []
        for is_fixed, run in runs:
            columns += [_fixed(run, records)] if is_fixed else [_varying(part, records) for part in run]
        return list(map(b"".join, zip(*columns, strict=True)))

    return encode


def _part(field: dict[str, Any], name: str | None, example: Record) -> Part | None:
    if name is None and field.get("default", "none") is not None:
        return None
    value = example[name] if name else None
    is_union = isinstance(field["type"], list)
    branches = field["type"] if is_union else [field["type"]]
    kinds = _TYPES.get(type(value), [])
    if type(value) is int and (name == "_time" or abs(value) > 2**53):
        branches = ["long" if name == "_time" and branch == _MILLISECONDS else branch for branch in branches]
        kinds = ["long"]
    kind = next((kind for kind in kinds if kind in branches), None)
    return (_long(branches.index(kind)) if is_union else b"", kind, name or "") if kind else None


def _fixed(run: list[Part], records: Sequence[Record]) -> Iterable[bytes]:
    columns: list[Iterable[Any]] = []
    for constant, kind, name in run:
        columns.append(repeat(constant, len(records)))
        if kind != "null":
            columns.append(map(itemgetter(name), records))
    layout = "".join(f"{len(constant)}s{_CODES[kind]}" for constant, kind, _ in run)
    return map(struct.Struct(f"<{layout}").pack, *columns)


def _varying(part: Part, records: Sequence[Record]) -> Iterable[bytes]:
    constant, kind, name = part
    values = list(map(itemgetter(name), records))
    if kind == "long":
        known = {value: constant + _long(value) for value in set(values)}
        return map(known.__getitem__, values)
    texts = list(map(str.encode, values))
    starts = {size: constant + _long(size) for size in set(map(len, texts))}
    return [starts[len(text)] + text for text in texts]


def _long(number: int) -> bytes:
    """A zigzag varint."""
    number, data = number << 1 ^ number >> 63, bytearray()
    while number > 127:
        data.append(number & 127 | 128)
        number >>= 7
    data.append(number)
    return bytes(data)
