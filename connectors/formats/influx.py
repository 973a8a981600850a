"""InfluxDB line protocol, which Telegraf sends by default. A message may hold many lines."""

import re
from collections.abc import Sequence
from typing import Any

from line_protocol_parser import LineFormatError, parse_line

from streamcell.connectors.codecs import LARGEST_RECORD, format_hint
from streamcell.stream.batch import Record
from streamcell.stream.codec import Codec
from streamcell.stream.errors import InputError, UnreadableRecord, shown
from streamcell.stream.settings import settings
from streamcell.stream.times import TimeField

# A field's text may hold a line end.
_LINE = re.compile(rb'(?:="(?:[^"\\]++|\\.)*+"|[^\n])++', re.DOTALL)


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
        if b"\0" in line or not (point := parse_line(line.strip())):
            raise LineFormatError("it is not a line of text")
    except (LineFormatError, ValueError) as error:
        cause = f"{str(error).rstrip('.')} in {shown(line.decode(errors='replace'))}"
        return UnreadableRecord(f"the line is not InfluxDB line protocol: {cause}", line)
    # The parser lists them last to first.
    record = {"measurement": point["measurement"]}
    for part in (point["tags"], point["fields"], {} if point["time"] is None else {"time": point["time"]}):
        for name in record.keys() & part.keys():
            record[f"{name}_1"] = record.pop(name)
        record.update(reversed(part.items()))
    return record
