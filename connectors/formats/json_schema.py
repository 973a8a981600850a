"""JSON with a JSON Schema. Reading needs none; writing in a given one is checked by jsonschema-rs."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urljoin

import orjson

from streamcell.connectors.codecs import from_json, to_json
from streamcell.connectors.formats.registry import Schema
from streamcell.connectors.formats.shapes import OWN_MARK, Fields, Items, Kind, check_room, usual_kind
from streamcell.stream.batch import Record

_TYPES = {"double": "number", "long": "number", "bytes": "string", "timestamp": "string"}
_BASE = "json-schema:///"


def reader(schema: Schema, wanted: Schema | None) -> Callable[[bytes], Record]:
    def decode(payload: bytes) -> Record:
        value = from_json(payload)
        return value if type(value) is dict else {"value": value}

    return decode


def writer(schema: Schema) -> Callable[[Record], bytes]:
    import jsonschema_rs

    document = orjson.loads(schema.text)
    base = document.get("$id", _BASE)
    references = {urljoin(base, name).removeprefix(_BASE): text for name, text in schema.references.items()}

    def referred(address: str) -> Any:
        """Only what the registry holds. The library would otherwise fetch any address that a schema names."""
        return orjson.loads(references[address.removeprefix(_BASE)])

    validator = jsonschema_rs.validator_for(document, retriever=referred)
    is_closed = document.get("additionalProperties") is False and "patternProperties" not in document
    known = document.get("properties", {})

    def encode(record: Record) -> bytes:
        payload = to_json({name: v for name, v in record.items() if name in known} if is_closed else record)
        for error in validator.iter_errors(orjson.loads(payload)):
            raise ValueError(
                f"{'.'.join(map(str, error.instance_path)) or 'the record'}: {error.message:.200}"
            )
        return payload

    return encode


def is_own(text: str) -> bool:
    schema = orjson.loads(text)
    return isinstance(schema, dict) and schema.get("title") == f"{OWN_MARK}.Record"


def grown(text: str | None, shape: Fields) -> str | None:
    """The schema with room for this shape too, or None if it has that."""
    start = {"$schema": "http://json-schema.org/draft-07/schema#", "title": f"{OWN_MARK}.Record"}
    schema = orjson.loads(text) if text else start
    before = orjson.dumps(schema)
    _widen(schema, shape)
    return None if orjson.dumps(schema) == before else orjson.dumps(schema).decode()


def own_writer(schema: Schema, shape: Fields) -> Callable[[Record], bytes]:
    return to_json


def _widen(schema: dict[str, Any], kind: Kind) -> None:
    name = (
        _TYPES.get(kind, kind) if isinstance(kind, str) else "array" if isinstance(kind, Items) else "object"
    )
    types = schema.setdefault("type", name)
    if name not in ([types] if isinstance(types, str) else types):
        types.append(name)
    if isinstance(kind, Items):
        items = schema.setdefault("items", {"type": ["null"]})
        for item in kind.kinds:
            _widen(items, item)
    elif isinstance(kind, Fields):
        # The registry takes a new property for a compatible change only where no others were allowed.
        schema["additionalProperties"] = False
        properties = schema.setdefault("properties", {})
        for field, own in kind.fields:
            if field not in properties:
                check_room(len(properties))
                properties[field], own = {"type": ["null"]}, usual_kind(field, own)
            _widen(properties[field], own)
