"""Sending a table's rows or a video's frames to a topic, with progress."""

import asyncio
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from streamcell.connectors.codecs import Encoded, encode_records
from streamcell.connectors.formats.registered import opened_briefly
from streamcell.connectors.kafka.publish import publish
from streamcell.connectors.kafka.sink import KafkaSink, send_encoded
from streamcell.connectors.tables import Table
from streamcell.connectors.tables.table import is_parquet
from streamcell.stream.codec import codec_of
from streamcell.stream.intake import key_text
from streamcell.stream.threads import off_loop

_TABLE_SUFFIXES = ".csv .tsv .tab .txt .dat .xlsx .xlsm .xls .json .jsonl .ndjson"


class Messages(NamedTuple):
    keys: list[bytes | None]
    values: list[Any]
    """Records, or frames as bytes."""
    problems: list[str]
    progress: float | None


@dataclass
class Tally:
    sent: int = 0
    left_out: int = 0
    first_problem: str = ""

    def leave_out(self, problems: list[str]) -> None:
        self.left_out += len(problems)
        self.first_problem = self.first_problem or next(iter(problems), "")


def holds_pictures(file: Path) -> bool:
    if is_parquet(file):
        return False
    if file.is_dir():
        return True
    if file.suffix.lower() in _TABLE_SUFFIXES.split() or not file.is_file():
        return False
    with file.open("rb") as opened:
        return b"\0" in opened.read(4096)


def rows(table: Table, key: str | None) -> Iterator[Messages]:
    for piece in table.pieces():
        values, problems = piece.records(), piece.problems
        keys = list(map(_message_key, piece.column(key) if key else [None] * len(piece)))
        if problems:
            keys = [item for row, item in enumerate(keys) if row not in problems]
            values = [item for row, item in enumerate(values) if row not in problems]
        yield Messages(keys, values, [str(problems[row]) for row in sorted(problems)], piece.progress)


def _message_key(value: object) -> bytes | None:
    return None if value is None else (key_text(value) or str(value)).encode()


def frames(file: Path) -> Iterator[Messages]:
    from streamcell.connectors.video.reading import frames_as_jpeg, open_recording

    count = open_recording(file).count
    for number, frame in enumerate(frames_as_jpeg(file), 1):
        yield Messages([None], [frame], [], number / count if count else None)


async def send(
    read: Callable[[], Iterator[Messages]], sink: KafkaSink, rate: float | None, loop: bool
) -> Tally:
    """Returns when all is acknowledged. The first Ctrl-C or SIGTERM ends it early, with a true count."""
    tally, stop, events = Tally(), asyncio.Event(), asyncio.get_running_loop()
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop_once() -> None:
        stop.set()
        for number in signals:
            events.remove_signal_handler(number)

    def passes() -> Iterator[Messages]:
        yield from read()
        # Each row's problem is counted once.
        while loop and tally.sent:
            yield from (messages._replace(problems=[]) for messages in read())

    columns = (TextColumn("{task.fields[sent]:,} sent"), BarColumn(), TimeElapsedColumn())
    display = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    async with (
        opened_briefly(codec_of(sink.format), sink) as codec,
        publish(sink.kafka, sink.topic) as publisher,
    ):
        for number in signals:
            events.add_signal_handler(number, stop_once)
        with display:
            bar = display.add_task("", total=None, sent=0)
            blocks, start, offered = passes(), time.monotonic(), 0
            while not stop.is_set() and (block := await off_loop(next, blocks, None)):
                tally.leave_out(block.problems)
                done = 0
                while done < len(block.values) and not stop.is_set():
                    due = len(block.values)
                    if rate and (due := int(min((time.monotonic() - start) * rate + 1 - offered, due))) < 1:
                        with suppress(TimeoutError):
                            await asyncio.wait_for(stop.wait(), start + offered / rate - time.monotonic())
                        continue
                    values = block.values[done : done + due]
                    is_encoded = isinstance(values[0], bytes)
                    encoded = Encoded(values, None, {}) if is_encoded else await encode_records(codec, values)
                    refused = await send_encoded(publisher, block.keys[done : done + due], encoded)
                    tally.leave_out(list(refused.values()))
                    tally.sent += len(values) - len(refused)
                    done, offered = done + len(values), offered + len(values)
                    display.update(bar, sent=tally.sent)
                if block.progress is not None and not loop:
                    display.update(bar, total=1.0, completed=block.progress)
    return tally
