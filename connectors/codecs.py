"""Records to and from bytes."""

import base64
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import msgpack
import msgspec
import numpy as np
import orjson

from streamcell.connectors.packed.loading import KERNELS
from streamcell.pictures.picture import JPEG_START, PNG_START, Picture
from streamcell.stream.batch import Batch, Record
from streamcell.stream.codec import Codec, Headers, Message, each_or_why_not
from streamcell.stream.errors import InputError, shown
from streamcell.stream.flow import Flow, ReadsFields
from streamcell.stream.rows import Rows
from streamcell.stream.values import column_of, has_field, is_nested_deeper

if TYPE_CHECKING:
    from streamcell.connectors.packed.rows import Reader

Format = Literal["msgpack", "json"]

LARGEST_RECORD = 64 * 2**20
_TEXT = re.compile(rb"[ -~\t\r\n]{40}|[ -~\t\r\n]*\Z")
is_line_protocol = re.compile(rb"\w(?:\\.|[^\\ \n]){0,2000}+ (?:\\.|[^\\ =\n]){1,200}+=[-0-9\"tTfF]").match
_SPACER = "~"
_SPACER_TEXT = b',"~",'
_from_msgpack = partial(msgpack.unpackb, timestamp=3, strict_map_key=False)
_from_strict_json = msgspec.json.Decoder().decode  # orjson rounds whole numbers over 64 bits
# orjson writes no deeper.
_DEEPEST_JSON = 254


class Encoded(NamedTuple):
    values: Sequence[bytes]
    """Empty for a refused row."""
    headers: list[Headers] | None
    refused: dict[int, str]


async def encode_batch(
    codec: Codec, batch: Batch, fields: Sequence[str] | None = None, rename: Mapping[str, str] | None = None
) -> Encoded:
    """What a sink with this codec, these `fields` and this `rename` sends for each row."""
    is_whole = fields is None and not rename
    if is_whole and (whole := codec.appended(batch)) is not None:
        return Encoded(whole, None, {})
    if is_whole and type(codec) is JSONCodec:
        # orjson refuses binary values, which spares looking for them.
        with suppress(TypeError):
            return Encoded(_all_to_json(batch.fields.records()), None, {})
    return await encode_records(codec, written_records(batch, fields, rename))


async def encode_records(codec: Codec, records: Sequence[Record]) -> Encoded:
    if isinstance(codec, _PlainCodec) and type(codec).encode is _PlainCodec.encode:
        values, refused = encode(records, codec.format)
        return Encoded(values, None, refused)
    items = await each_or_why_not(lambda part: codec.encode(records[part]), len(records))
    if set(map(type, items)) == {bytes}:
        return Encoded(items, None, {})
    refused = {row: str(item) for row, item in enumerate(items) if isinstance(item, InputError)}
    messages = [
        item if isinstance(item, Message) else Message(b"" if row in refused else item)
        for row, item in enumerate(items)
    ]
    headers = [message.headers for message in messages]
    return Encoded([message.value for message in messages], headers if any(headers) else None, refused)


class _PlainCodec(Codec):
    format: ClassVar[Format]
    _takes_pictures = False

    @cached_property
    def _reader(self) -> "Reader":
        from streamcell.connectors.packed.rows import Reader

        return Reader(self.format)

    def rows(self, values: Sequence[Any]) -> Rows | None:
        is_usable = type(self).decode is _PlainCodec.decode and KERNELS.pay_for(len(values))
        return self._reader.rows(values) if is_usable else None

    def appended(self, batch: Batch) -> Sequence[bytes] | None:
        is_usable = type(self).encode is _PlainCodec.encode and KERNELS.is_loaded
        return self._reader.appended(batch) if is_usable else None

    def attach(self, flow: Flow) -> None:
        self._takes_pictures = not any(isinstance(step.operator, ReadsFields) for step in flow.steps[:1])

    async def decode(
        self, values: Sequence[bytes], headers: Sequence[Headers] | None
    ) -> list[Record | InputError]:
        return decode(values, self.format, self._takes_pictures)

    async def encode(self, records: Sequence[Record]) -> list[bytes | InputError]:
        values, refused = encode(records, self.format)
        return [InputError(refused[row]) if row in refused else value for row, value in enumerate(values)]


class JSONCodec(_PlainCodec):
    format = "json"


class MsgpackCodec(_PlainCodec):
    format = "msgpack"


def decode(values: Sequence[bytes | None], form: Format, pictures: bool = False) -> list[Record | InputError]:
    """A record for each value, or why there is none. With `pictures`, a JPEG or PNG is `{"image": bytes}`."""
    with suppress(ValueError, TypeError, OverflowError, RecursionError):
        present: Any = values  # a null value raises TypeError
        longest = max(map(len, present))
        if longest <= 2 * _DEEPEST_JSON or (
            longest <= LARGEST_RECORD and not (form == "json" and any(map(_may_be_deep, present)))
        ):
            records: list[Any] = list(map(_from_strict_json if form == "json" else _from_msgpack, present))
            if set(map(type, records)) == {dict}:
                return records
    return [_decode_one(value, form, pictures) for value in values]


def encode(records: Sequence[Record], form: Format) -> tuple[list[bytes], dict[int, str]]:
    """The bytes of each record, and the reasons of those that have none (their bytes are empty)."""
    write = to_json if form == "json" else msgpack.Packer(default=_plain, datetime=True).pack
    try:
        return _all_to_json(records) if form == "json" else list(map(write, records)), {}
    except (ValueError, TypeError, OverflowError):
        pass
    values, reasons = [], {}
    for row, record in enumerate(records):
        try:
            values.append(write(record))
        except (ValueError, TypeError, OverflowError) as error:
            values.append(b"")
            reasons[row] = f"the result cannot be written as {form}: {error}"
    return values, reasons


def decode_either(value: bytes | None) -> Record | InputError:
    """For looking at a topic whose format is not known."""
    return _decode_one(value, "json" if value and value.lstrip().startswith(b"{") else "msgpack", True)


def as_text(record: Record | InputError, binary: bool) -> str:
    """One line of JSON for a person to read."""

    def plain(value: object) -> object:
        if not binary and isinstance(value, bytes | Picture):
            return f"<{len(value):,} bytes>" if isinstance(value, bytes) else "<picture>"
        try:
            return _json_text(value)
        except TypeError:
            return repr(value)

    try:
        shown = record if isinstance(record, dict) else {"unreadable": str(record)}
        return orjson.dumps(shown, default=plain, option=orjson.OPT_NON_STR_KEYS).decode()
    except orjson.JSONEncodeError as error:
        return as_text(InputError(f"the record cannot be shown as JSON: {error}"), binary)


def written_records(
    batch: Batch, fields: Sequence[str] | None, rename: Mapping[str, str] | None = None
) -> list[Record]:
    """As a sink writes them. A field whose name another is given stays, as `input_<name>`."""
    if fields and all(len(batch.rows_with(name)) == len(batch) for name in fields):
        names = list(map((rename or {}).get, fields, fields))
        return [
            dict(zip(names, row, strict=True)) for row in zip(*map(batch.fields.column, fields), strict=True)
        ]
    records = narrow(batch.fields.records(), fields)
    if not rename:
        return records
    new = {name: f"input_{name}" for name in rename.values()} | dict(rename)
    return [dict(zip(map(new.get, record, record), record.values(), strict=True)) for record in records]


def narrow(records: list[Record], fields: Sequence[str] | None) -> list[Record]:
    """What a sink writes: the listed fields, or else all but pictures and other binary input."""
    if fields is not None and any("." in name for name in fields):
        rows = zip(records, *(column_of(records, name) for name in fields), strict=True)
        return [
            {name: value for name, value in zip(fields, values, strict=True) if has_field(record, name)}
            for record, *values in rows
        ]
    if fields is not None:
        return [{name: record[name] for name in fields if name in record} for record in records]
    types = set(map(type, chain.from_iterable(map(dict.values, records))))
    if not (binary := {kind for kind in types if kind is bytes or issubclass(kind, Picture)}):
        return records
    return [
        {name: value for name, value in record.items() if type(value) not in binary} for record in records
    ]


def _all_to_json(records: Sequence[Record]) -> list[bytes]:
    """One call and a split take half the time of a call each, for which orjson allocates kilobytes."""
    spaced: list[object] = [_SPACER] * (2 * len(records) - 1)
    spaced[::2] = records
    values = orjson.dumps(spaced)[1:-1].split(_SPACER_TEXT)
    # There are more pieces if a record holds the spacer itself.
    return values if len(values) == len(records) > 0 else list(map(orjson.dumps, records))


def _may_be_deep(text: bytes) -> bool:
    return text.count(b"[") + text.count(b"{") > _DEEPEST_JSON


def from_json(value: bytes) -> Any:
    try:
        record = _from_strict_json(value)
    except msgspec.DecodeError:
        # Python's own writer gives NaN and Infinity for a missing number, and the rest of the record is good.
        record = _from_strict_json(msgspec.json.encode(json.loads(value)))
    # The decoders' own limit is Python's stack, which differs from one call to the next.
    if _may_be_deep(value) and is_nested_deeper(record, _DEEPEST_JSON):
        raise RecursionError
    return record


def to_json(record: Record) -> bytes:
    try:
        return orjson.dumps(record, default=_json_text, option=orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError as error:
        if "64-bit" not in str(error):
            raise
        return orjson.dumps(_spelt_out(record), default=_json_text, option=orjson.OPT_NON_STR_KEYS)


def _spelt_out(value: Any, depth: int = 0) -> Any:
    """With whole numbers as their digits, for orjson writes none over 64 bits."""
    if isinstance(value, dict) and depth <= _DEEPEST_JSON:
        return {name: _spelt_out(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple) and depth <= _DEEPEST_JSON:
        return [_spelt_out(item, depth + 1) for item in value]
    return orjson.Fragment(str(value)) if type(value) is int else value


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Picture):
        return value.encoded()
    if type(value) is int:  # msgpack has none over 64 bits, and a float would round it
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _json_text(value: object) -> object:
    plain = value if isinstance(value, bytes) else _plain(value)
    return base64.b64encode(plain).decode() if isinstance(plain, bytes) else plain


_READERS: dict[Format, Callable[[bytes], Any]] = {"json": from_json, "msgpack": _from_msgpack}


def _decode_one(value: bytes | None, form: Format, pictures: bool) -> Record | InputError:
    if not value:
        return InputError("the message has no value")
    if len(value) > LARGEST_RECORD:
        return InputError(f"the message has {len(value):,} bytes; the limit is {LARGEST_RECORD:,}")
    if value.startswith((JPEG_START, PNG_START)):
        return {"image": value} if pictures else InputError(f"the message is a picture, not a {form} record")
    record, problem = _try(value, form)
    if record is not None:
        return record
    start = f"; it starts {shown(value[:40].decode())}" if _TEXT.match(value) else ""
    return InputError(format_hint(value, form) or f"the message is not a {form} record: {problem}{start}")


def format_hint(value: bytes, expected: str) -> str | None:
    """The format that an unreadable message seems to have, and the setting for it."""
    for form in _READERS:
        if _try(value, form)[0] is not None:
            return f'the message is {form}, not {expected}; set the source\'s format = "{form}"'
    if value.startswith(b"Obj\x01"):
        return (
            "the message is a whole Avro file; Avro is read one record to a message, with a Schema Registry"
        )
    if value[0] == 0 and len(value) > 5:
        forms = '"json-schema"' if value[5:6] == b"{" else '"avro" or "protobuf"'
        return f"the message looks like Schema Registry data; set the source's format = {forms}"
    if expected != "influx" and is_line_protocol(value):
        return (
            'the message is InfluxDB line protocol, as Telegraf sends it; set the source\'s format = "influx"'
        )
    return None


def _try(value: bytes, form: Format) -> tuple[Record | None, str]:
    try:
        record = _READERS[form](value)
    except (RecursionError, msgpack.StackError):
        return None, "it is nested too deeply"
    except msgpack.ExtraData:
        return None, "more bytes follow its first value"
    except (ValueError, TypeError, OverflowError) as error:
        return None, str(error) or "it is malformed"
    if isinstance(record, dict):
        return record, ""
    return None, f"it holds a bare {type(record).__name__}, not named fields"
