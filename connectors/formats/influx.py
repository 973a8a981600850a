"""InfluxDB line protocol, which Telegraf sends by default. A message may hold many lines."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from streamcell.connectors.codecs import LARGEST_RECORD, format_hint
from streamcell.stream.batch import Record
from streamcell.stream.codec import Codec
from streamcell.stream.errors import InputError, UnreadableRecord, shown
from streamcell.stream.settings import settings
from streamcell.stream.times import TimeField

# A field's text may hold a line end.
_LINE = re.compile(rb'(?:="(?:[^"\\]++|\\.)*+"|[^\n])++', re.DOTALL)
# The one library that parses these, line-protocol-parser 2.0, crashes the interpreter on some damaged lines.
_NAME = r"(?:[^\\, =\0]++|\\.)++"
_PART = r"(?:[^\\, \0]++|\\.)++"
_VALUE = (
    r"-?[0-9]{1,19}i|[0-9]{1,20}u|[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
    r'|[tT]rue|TRUE|[fF]alse|FALSE|[tTfF]|"(?:[^"\\]++|\\.)*+"'
)
_POINT = re.compile(
    rf"(?P<series>{_PART}(?:,{_NAME}={_PART})*+) ++"
    rf"(?P<fields>{_NAME}=(?:{_VALUE})(?:,{_NAME}=(?:{_VALUE}))*+)(?: ++(?P<time>-?[0-9]{{1,19}}))?",
    re.DOTALL,
)
_FIELDS = re.compile(rf"({_NAME})=({_VALUE})(?:,|$)", re.DOTALL)
_PARTS, _TAG = re.compile(_PART, re.DOTALL), re.compile(rf"({_NAME})=(.*)", re.DOTALL)


@settings
class Influx(Codec):
    time = TimeField(field="time")

    async def decode(self, values: Sequence[Any], headers: Any) -> list[Any]:
        return list(map(_decode, values))


def _decode(value: bytes | None) -> list[Record | InputError] | Record | InputError:
    if value and len(value) > LARGEST_RECORD:
        return InputError(f"the message has {len(value):,} bytes; the limit is {LARGEST_RECORD:,}")
    lines = _LINE.findall(value) if value and b'="' in value else (value or b"").split(b"\n")
    records = list(map(record_of, filter(is_point, lines)))
    if not (value and records):
        return InputError("the message has no value")
    if not any(type(record) is dict for record in records):
        return InputError(format_hint(value, "influx") or str(records[0]))
    return records if len(records) > 1 else records[0]


def is_point(line: bytes) -> bool:
    return line.lstrip()[:1] not in (b"", b"#")


def record_of(line: bytes) -> Record | InputError:
    """`measurement`, the tags, the fields and `time`, side by side. A field keeps its name before a tag."""
    try:
        if not (point := _POINT.fullmatch(line.strip().decode())):
            raise ValueError
        record = _series(point["series"]).copy()
        fields = {_unescaped(name): _value(text) for name, text in _FIELDS.findall(point["fields"])}
    except ValueError:
        reason = f"the line is not InfluxDB line protocol: {shown(line[:1000].decode(errors='replace'))}"
        return UnreadableRecord(reason, line)
    _add(record, fields)
    if point["time"]:
        _add(record, {"time": int(point["time"])})
    return record


@lru_cache(maxsize=1024)
def _series(text: str) -> Record:
    measurement, *tags = _PARTS.findall(text)
    record = {"measurement": _unescaped(measurement)}
    _add(record, {_unescaped(pair[1]): _unescaped(pair[2]) for pair in map(_TAG.match, tags) if pair})
    return record


def _add(record: Record, more: Record) -> None:
    for name in record.keys() & more.keys():
        record[f"{name}_1"] = record.pop(name)
    record |= more


def _unescaped(name: str) -> str:
    return re.sub(r"\\([, =])", r"\1", name) if "\\" in name else name


def _value(text: str) -> Any:
    if text[0] == '"':
        return re.sub(r'\\(["\\])', r"\1", text[1:-1])
    if text[0] in "tTfF":
        return text[0] in "tT"
    return int(text[:-1]) if text[-1] in "iu" else float(text)
