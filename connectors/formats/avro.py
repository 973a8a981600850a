"""Avro, on fastavro."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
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
    by_identifier,
    check_room,
    identifier,
    identifiers,
    plain,
    usual_kind,
)
from streamcell.stream.batch import Record

_TIMESTAMP = {"type": "long", "logicalType": "timestamp-micros"}
_TICKS_A_SECOND = {"timestamp-millis": 10**3, "timestamp-micros": 10**6, "timestamp-nanos": 10**9}
_NOT_PLAIN = re.compile(r'"logicalType"\s*:\s*"(?!timestamp-)')

_Fit = Callable[[Any], Any]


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
    fit = _Fittings(parsed["__named_schemas"] if isinstance(parsed, dict) else {}).of(parsed)

    def encode(record: Record) -> bytes:
        fitted = fit(plain(record))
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


class _Fittings:
    """Turn a record's value into what fastavro takes for a type: 3.0 for a long, any time for a timestamp."""

    def __init__(self, named: dict[str, Any]) -> None:
        self._named = named
        self._records: dict[str, _Fit] = {}

    def of(self, schema: Any) -> _Fit:
        if isinstance(schema, list):
            filled = [branch for branch in schema if branch != "null"]
            return self.of(filled[0]) if len(filled) == 1 else _renamed
        if isinstance(schema, str) and schema in self._named:
            return self.of(self._named[schema])
        kind, logical = (
            (schema["type"], schema.get("logicalType", "")) if isinstance(schema, dict) else (schema, "")
        )
        if kind == "record":
            return self._records.get(schema["name"]) or self._of_record(schema)
        if kind in ("array", "map"):
            fit = self.of(schema["items" if kind == "array" else "values"])
            if kind == "array":
                return lambda value: list(map(fit, value)) if type(value) is list else value
            return lambda value: (
                {name: fit(item) for name, item in value.items()} if type(value) is dict else value
            )
        if unit := _TICKS_A_SECOND.get(logical.removeprefix("local-")):
            return lambda value: None if value is None else _ticks(value, unit)
        if logical == "decimal":
            return lambda v: Decimal(f"{v:.{schema.get('scale', 0)}f}") if type(v) in (int, float) else v
        if kind in ("int", "long"):
            return lambda value: int(value) if type(value) is float and value.is_integer() else value
        return lambda value: value

    def _of_record(self, schema: Any) -> _Fit:
        fits: dict[str, _Fit] = {}

        def fit(value: Any) -> Any:
            if type(value) is not dict:
                return value
            return {name: fits[name](item) for name, item in by_identifier(value, fits).items()}

        self._records[schema["name"]] = fit  # a record may hold its own type
        fits |= {field["name"]: self.of(field["type"]) for field in schema["fields"]}
        return fit


def _ticks(value: Any, in_a_second: int) -> int:
    since = as_moment(value) - datetime.fromtimestamp(0, UTC)
    return since // timedelta(microseconds=1) * in_a_second // 10**6
