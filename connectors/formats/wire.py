"""Confluent's wire format: a message names its schema by a prefix, or in a header."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import UUID

from streamcell.connectors.formats import FORMATS
from streamcell.connectors.formats.registry import Registry, Schema
from streamcell.stream.errors import InputError, StreamcellError

HEADER = "__value_schema_id"
# By the magic byte: an id of four bytes, or a GUID.
_PREFIX_SIZES = {0: 5, 1: 17}


class Subject:
    """A source's or a sink's place in the registry, with the settings of its format."""

    def __init__(self, given: Any, registry: Registry, name: str) -> None:
        self.given, self.registry, self.name = given, registry, name
        self.kind = next((kind for kind, form in FORMATS.items() if form == given.name), "")

    async def chosen(self) -> Schema:
        """What the setting `schema` names."""
        if isinstance(path := self.given.schema, Path):
            return Schema(self.kind, path.read_text(encoding="utf-8-sig", errors="replace"), {})
        if schema := await self.latest():
            return schema
        raise StreamcellError(f"the Schema Registry has no subject {self.name}; set the format's `subject`")

    async def latest(self) -> Schema | None:
        schema = await self.registry.latest(self.name)
        if schema and schema.kind != self.kind:
            raise StreamcellError(
                f"the subject {self.name} holds {FORMATS.get(schema.kind)}, not {self.given.name}; "
                "change the format, or its `subject`"
            )
        return schema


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


def name_of(prefix: bytes) -> int | str:
    return str(UUID(bytes=prefix[1:])) if prefix[0] else int.from_bytes(prefix[1:])


def module_of(kind: str) -> Any:
    name = FORMATS.get(kind, kind)
    try:
        return import_module(f"streamcell.connectors.formats.{FORMATS[kind].replace('-', '_')}")
    except KeyError:
        raise InputError(f"the message's schema is of the type {name}, which is not read") from None
    except ImportError:
        raise StreamcellError(f"{name} needs an extra: pip install 'streamcell[{name}]'") from None


def cause_of(error: Exception) -> str:
    if isinstance(error, EOFError | IndexError | StopIteration):
        return "it is cut short, or was written with another schema"
    if isinstance(error, KeyError):
        return f"it lacks {error!s:.300}"
    return f"{' '.join(str(error).split()) or type(error).__name__:.300}"
