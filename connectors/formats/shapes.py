"""What a record holds, from which a sink derives its schema."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np

from streamcell.stream.batch import Record
from streamcell.stream.errors import InputError, shown
from streamcell.stream.times import TimeField

OWN_MARK = "streamcell"
"""The namespace, package or title by which a derived schema is known again."""
MOST_FIELDS = 4096
_DEEPEST = 32
_ANY_TIME = TimeField(field="time")
_KINDS = {float: "double", str: "string", bool: "boolean", bytes: "bytes", type(None): "null"}


@dataclass(frozen=True)
class Fields:
    fields: tuple[tuple[str, "Kind"], ...]


@dataclass(frozen=True)
class Items:
    kinds: tuple["Kind", ...]


Kind = str | Fields | Items


def kind_of(value: Any, name: str = "") -> Kind:
    """A whole number is a double, for its field may hold 3.5 next; unless a double would round it."""
    if kind := _KINDS.get(type(value)):
        return kind
    if type(value) is int:
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{name} has a whole number of over 64 bits")
        return "long" if name == "_time" or abs(value) > 2**53 else "double"
    if type(value) is dict:
        return Fields(tuple((name, kind_of(item, name)) for name, item in value.items()))
    return Items(tuple(dict.fromkeys(map(kind_of, value)))) if type(value) is list else "timestamp"


def usual_kind(name: str, kind: Kind) -> Kind:
    """A field that is null still needs a type."""
    if kind != "null":
        return kind
    return "long" if name == "_time" else "string" if name.endswith(("_reason", "_quality")) else "double"


def plain(value: Any, depth: int = 0) -> Any:
    """With only the values that a record holds. A time without a zone becomes ISO 8601 text, as in a table."""
    if type(value) in _KINDS or type(value) is int:
        return value
    if depth > _DEEPEST:
        raise ValueError(f"it is nested over {_DEEPEST} deep")
    if isinstance(value, dict):
        return {str(name): plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, date | time):
        return value if isinstance(value, datetime) and value.tzinfo else value.isoformat()
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist(), depth + 1)
    if hasattr(value, "encoded"):  # a picture
        return value.encoded()
    raise TypeError(f"it holds a {type(value).__name__}")


def as_moment(value: Any) -> datetime:
    """For a schema's field of times, from any form that a flow's `time` reads without settings."""
    if isinstance(value, datetime):
        return value
    if isinstance(instant := _ANY_TIME.milliseconds([value])[0], InputError):
        raise ValueError(f"{shown(value)} is no time")
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=instant)


class Shapes:
    """Nearly all of a stream's records are alike, so each is recognised by its names and Python types."""

    def __init__(self) -> None:
        self._open: dict[tuple[Any, ...], list[str] | None] = {}
        """The fields of whole numbers, whose type does not tell their kind. None if the record is not flat."""

    def of(self, record: Record) -> tuple[Record, Any]:
        """The record in plain values, and what only records of its shape share."""
        types = (*record, *map(type, record.values()))
        if types not in self._open:
            if len(self._open) > MOST_FIELDS:
                self._open.clear()
            is_flat = all(type(n) is str and (type(v) in _KINDS or type(v) is int) for n, v in record.items())
            self._open[types] = [n for n, v in record.items() if type(v) is int] if is_flat else None
        if (whole := self._open[types]) is not None:
            for name in whole:
                if not -(2**53) <= record[name] <= 2**53:
                    break
            else:
                return record, types
        record = plain(record)
        return record, kind_of(record)


@lru_cache(maxsize=4 * MOST_FIELDS)
def identifier(name: str) -> str:
    """As Avro and Protobuf allow: FIC101.PV becomes FIC101_PV."""
    text = re.sub(r"[^A-Za-z0-9_]", lambda m: f"u{ord(m[0]):04x}" if m[0].isalnum() else "_", name)
    return text if re.match("[A-Za-z_]", text) else f"_{text}"


def identifiers(shape: Fields) -> list[tuple[str, Kind]]:
    _refuse_clashes(name for name, _ in shape.fields)
    return [(identifier(name), kind) for name, kind in shape.fields]


def by_identifier(record: Record, wanted: Container[str]) -> Record:
    """The values that a given schema has fields for, under its names."""
    names = [name for name in record if identifier(name) in wanted]
    if len(found := {identifier(name): record[name] for name in names}) < len(names):
        _refuse_clashes(names)
    return found


def _refuse_clashes(names: Iterable[str]) -> None:
    taken: dict[str, str] = {}
    for name in names:
        if (other := taken.setdefault(identifier(name), name)) != name:
            raise ValueError(
                f"the fields {other!r} and {name!r} would both be named {identifier(name)}; "
                "give one another name in the sink's `rename`"
            )


def check_room(count: int) -> None:
    if count >= MOST_FIELDS:
        raise ValueError(f"the schema would have over {MOST_FIELDS:,} fields; list the sink's `fields`")
