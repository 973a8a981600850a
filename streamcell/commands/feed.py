"""`streamcell feed`: a table or a video into a topic."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from stream.errors import InputError, StreamcellError
from streamcell.commands.options import Brokers, KafkaConfig, kafka_from, naming_options
from streamcell.commands.table_options import Decimal, Encoding, HeaderRow, Separator, Sheet

if TYPE_CHECKING:
    from connectors.codecs import Format
    from connectors.kafka.settings import Kafka
    from connectors.tables import Table

_TABLE_SUFFIXES = {
    ".csv",
    ".tsv",
    ".tab",
    ".txt",
    ".dat",
    ".xlsx",
    ".xlsm",
    ".xls",
    ".json",
    ".jsonl",
    ".ndjson",
}


class _Messages(NamedTuple):
    keys: list[bytes | None]
    values: list[bytes]
    problems: list[str]
    progress: float | None


@dataclass
class _Tally:
    sent: int = 0
    left_out: int = 0
    first_problem: str = ""

    def leave_out(self, problems: list[str]) -> None:
        self.left_out += len(problems)
        self.first_problem = self.first_problem or next(iter(problems), "")


@naming_options()
def feed(
    file: Annotated[Path, typer.Argument(help="A table; or a video, an image or a folder of images.")],
    topic: Annotated[str, typer.Option(help="It is created if it is missing.")],
    brokers: Brokers = None,
    config: KafkaConfig = None,
    format: Annotated[Literal["msgpack", "json"], typer.Option(help="How rows are encoded.")] = "msgpack",
    key: Annotated[str | None, typer.Option(help="The column whose value is each message's key.")] = None,
    rate: Annotated[
        float | None, typer.Option(help="Messages a second. Default: as fast as they go.")
    ] = None,
    loop: Annotated[bool, typer.Option("--loop", help="Start again at the end, until Ctrl-C.")] = False,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    separator: Separator = None,
    header_row: HeaderRow = None,
) -> None:
    """Send a table's rows, or a video's frames as JPEG, to a topic."""
    import asyncio
    from functools import partial

    from connectors.tables import Table

    if rate is not None and not rate > 0:
        raise InputError("--rate must be above 0")
    kafka = kafka_from(brokers, config)
    if _holds_pictures(file):
        if key:
            raise InputError(f"--key names a table's column, and {file.name} holds pictures")
        read, noun = partial(_frames, file), "frame"
    else:
        table = Table(
            file, decimal=decimal, encoding=encoding, sheet=sheet, separator=separator, header_row=header_row
        )
        read, noun = partial(_rows, table, format, key and table.find(key)), "row"
    # A file that cannot be read is refused before the topic is made.
    if next(read(), None) is None:
        raise InputError(f"{file} has no {noun}s")
    tally = asyncio.run(_send(read, kafka, topic, rate, loop))
    print(f"Sent {_counted(tally.sent, noun)} to {topic}.")
    if tally.left_out:
        raise StreamcellError(
            f"{_counted(tally.left_out, noun)} could not be sent; the first: {tally.first_problem}"
        )


def _holds_pictures(file: Path) -> bool:
    if file.is_dir():
        return True
    if file.suffix.lower() in _TABLE_SUFFIXES or not file.is_file():
        return False
    with file.open("rb") as opened:
        return b"\0" in opened.read(4096)


def _rows(table: Table, form: Format, key: str | None) -> Iterator[_Messages]:
    from connectors.codecs import encode

    for piece in table.pieces():
        problems = {row: str(problem) for row, problem in piece.problems.items()}
        values, refused = encode([row if isinstance(row, dict) else {} for row in piece.records()], form)
        problems |= {row: f"row {piece.first + row + 1}: {reason}" for row, reason in refused.items()}
        keys = list(map(_message_key, piece.column(key) if key else [None] * len(piece)))
        if problems:
            keys = [item for row, item in enumerate(keys) if row not in problems]
            values = [item for row, item in enumerate(values) if row not in problems]
        yield _Messages(keys, values, [problems[row] for row in sorted(problems)], piece.progress)


def _message_key(value: object) -> bytes | None:
    """As a flow spells its key: 7 and 7.0 are one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).encode()


def _frames(file: Path) -> Iterator[_Messages]:
    from connectors.video.reading import frames_as_jpeg, open_recording

    count = open_recording(file).count
    for number, frame in enumerate(frames_as_jpeg(file), 1):
        yield _Messages([None], [frame], [], number / count if count else None)


async def _send(
    read: Callable[[], Iterator[_Messages]], kafka: Kafka, topic: str, rate: float | None, loop: bool
) -> _Tally:
    """Returns when all is acknowledged. The first Ctrl-C or SIGTERM ends it early, with a true count."""
    import asyncio
    import signal
    import time
    from contextlib import suppress

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from connectors.kafka.publish import publish
    from stream.threads import off_loop

    tally, stop, events = _Tally(), asyncio.Event(), asyncio.get_running_loop()
    signals = (signal.SIGINT, signal.SIGTERM)

    def stop_once() -> None:
        stop.set()
        for number in signals:
            events.remove_signal_handler(number)

    def passes() -> Iterator[_Messages]:
        yield from read()
        # Each row's problem is counted once.
        while loop and tally.sent:
            yield from (messages._replace(problems=[]) for messages in read())

    columns = (TextColumn("{task.fields[sent]:,} sent"), BarColumn(), TimeElapsedColumn())
    display = Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )
    async with publish(kafka, topic) as publisher:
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
                    refused = await publisher.send(block.keys[done : done + due], values)
                    tally.leave_out(list(refused.values()))
                    tally.sent += len(values) - len(refused)
                    done, offered = done + len(values), offered + len(values)
                    display.update(bar, sent=tally.sent)
                if block.progress is not None and not loop:
                    display.update(bar, total=1.0, completed=block.progress)
    return tally


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
