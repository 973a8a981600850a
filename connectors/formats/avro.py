"""Avro, on fastavro."""

import re
from collections.abc import Callable
from decimal import Decimal
from io import BytesIO
from typing import Any

import orjson
from fastavro import parse_schema, schemaless_reader, schemaless_writer, validate
from fastavro.validation import ValidationError

from streamcell.connectors.formats.registry import Schema
from streamcell.connectors.formats.shapes import (
    OWN_MARK,
    Fields,
    Items,
    Kind,
    as_moment,
    check_room,
    identifier,
    identifiers,
    plain,
    usual_kind,
)
from streamcell.stream.batch import Record

_TIMESTAMP = {"type": "long", "logicalType": "timestamp-micros"}
_NOT_PLAIN = re.compile(r'"logicalType"\s*:\s*"(?!timestamp-)')


def reader(schema: Schema, wanted: Schema | None) -> Callable[[bytes], Record]:
    """With `wanted`, by Avro's schema resolution: its defaults fill the fields that older messages lack."""
    written, read = _parsed(schema), wanted and _parsed(wanted)
    texts = [text for each in (schema, wanted) if each for text in (each.text, *each.references.values())]
    is_plain = not any(map(_NOT_PLAIN.search, texts))

    def decode(payload: bytes) -> Record:
        data = BytesIO(payload)
        value = schemaless_reader(data, written, read)
        if data.tell() != len(payload):
            raise ValueError("more bytes follow its last field")
        if not is_plain:
            value = plain(value)
        return value if type(value) is dict else {"value": value}

    return decode


def writer(schema: Schema) -> Callable[[Record], bytes]:
    parsed = _parsed(schema)
    fit = _fitting(parsed)

    def encode(record: Record) -> bytes:
        fitted = fit(_renamed(plain(record)))
        try:
            # The writer itself would take any text for true.
            validate(fitted, parsed)
        except ValidationError as error:
            first = error.errors[0]
            raise ValueError(f"{first.field.rpartition('.')[2]} is {first.datum!r:.60}") from None
        return _written(parsed, fitted)

    return encode


def is_own(text: str) -> bool:
    schema = orjson.loads(text)
    return isinstance(schema, dict) and schema.get("namespace") == OWN_MARK


def grown(text: str | None, shape: Fields) -> str | None:
    """The schema with room for this shape too, or None if it has that. Every field is optional."""
    schema = (
        orjson.loads(text)
        if text
        else {"type": "record", "name": "Record", "namespace": OWN_MARK, "fields": []}
    )
    before = orjson.dumps(schema)
    _grow(schema, shape)
    return None if text and orjson.dumps(schema) == before else orjson.dumps(schema).decode()


def own_writer(schema: Schema, shape: Fields) -> Callable[[Record], bytes]:
    parsed = _parsed(schema)
    return lambda record: _written(parsed, _renamed(record))


def _written(parsed: Any, record: Record) -> bytes:
    data = BytesIO()
    schemaless_writer(data, parsed, record)
    return data.getvalue()


def _parsed(schema: Schema) -> Any:
    named: dict[str, Any] = {}
    for text in schema.references.values():
        parse_schema(orjson.loads(text), named)
    return parse_schema(orjson.loads(schema.text), named)


def _grow(record: dict[str, Any], shape: Fields) -> None:
    unions = {field["name"]: field["type"] for field in record["fields"]}
    for name, kind in identifiers(shape):
        if name not in unions:
            check_room(len(unions))
            unions[name], kind = ["null"], usual_kind(name, kind)
            record["fields"].append({"name": name, "type": unions[name], "default": None})
        _widen(unions[name], kind, f"{record['name']}_{name}_{len(name)}")


def _widen(union: list[Any], kind: Kind, name: str) -> None:
    if (branch := _branch(union, kind)) is None:
        if kind in ("long", "timestamp") and ("long" in union or _TIMESTAMP in union):
            raise ValueError("one field holds both times and long numbers")
        if isinstance(kind, Fields):
            branch = {"type": "record", "name": name, "fields": []}
        elif isinstance(kind, Items):
            branch = {"type": "array", "items": ["null"]}
        else:
            branch = _TIMESTAMP if kind == "timestamp" else kind
        # A number takes the first branch that can hold it, and a double would round a long.
        union.insert(1 if kind == "long" else len(union), branch)
    if isinstance(kind, Fields):
        _grow(branch, kind)
    elif isinstance(kind, Items):
        for item in kind.kinds:
            _widen(branch["items"], item, f"{name}_item")


def _branch(union: list[Any], kind: Kind) -> Any:
    if isinstance(kind, str):
        wanted = _TIMESTAMP if kind == "timestamp" else kind
        return wanted if wanted in union else None
    wanted = "record" if isinstance(kind, Fields) else "array"
    return next((branch for branch in union if isinstance(branch, dict) and branch["type"] == wanted), None)


def _renamed(value: Any) -> Any:
    if type(value) is dict:
        return {identifier(name): _renamed(item) for name, item in value.items()}
    return list(map(_renamed, value)) if type(value) is list else value


def _fitting(schema: Any) -> Callable[[Any], Any]:
    """Turns a record's value into what fastavro takes for this type: 3.0 for a long, milliseconds for a time."""
    if isinstance(schema, list):
        filled = [branch for branch in schema if branch != "null"]
        return _fitting(filled[0]) if len(filled) == 1 else lambda value: value
    kind = schema.get("logicalType") or schema["type"] if isinstance(schema, dict) else schema
    if kind == "record":
        fits = {field["name"]: _fitting(field["type"]) for field in schema["fields"]}
        return lambda v: {n: fit(v[n]) for n, fit in fits.items() if n in v} if type(v) is dict else v
    if kind in ("timestamp-millis", "timestamp-micros"):
        return lambda value: None if value is None else as_moment(value)
    if kind == "decimal":
        return lambda v: Decimal(f"{v:.{schema.get('scale', 0)}f}") if type(v) in (int, float) else v
    if kind in ("int", "long"):
        return lambda value: int(value) if type(value) is float and value.is_integer() else value
    return lambda value: value
