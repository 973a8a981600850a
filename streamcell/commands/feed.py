"""`streamcell feed`: a table or a video into a topic."""

from pathlib import Path
from typing import Annotated

import typer

from streamcell.commands.format_options import Registry, with_registry
from streamcell.commands.options import Brokers, KafkaConfig, kafka_from, naming_options, run_async
from streamcell.commands.table_options import Decimal, Encoding, HeaderRow, Separator, Sheet
from streamcell.stream.errors import InputError, StreamcellError, counted


@naming_options()
def feed(
    file: Annotated[Path, typer.Argument(help="A table; or a video, an image or a folder of images.")],
    topic: Annotated[str, typer.Option(help="It is created if it is missing.")],
    brokers: Brokers = None,
    config: KafkaConfig = None,
    format: Annotated[
        str, typer.Option(help="How rows are encoded: msgpack, json, avro, protobuf or json-schema.")
    ] = "msgpack",
    registry: Registry = None,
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
    from functools import partial

    from streamcell.connectors.kafka.sink import KafkaSink
    from streamcell.connectors.tables import Table
    from streamcell.feeding import frames, holds_pictures, rows, send

    if rate is not None and not rate > 0:
        raise InputError("--rate must be above 0")
    sink = KafkaSink(topic=topic, format=format)
    sink.kafka = with_registry(kafka_from(brokers, config), registry, format)
    if holds_pictures(file):
        if key:
            raise InputError(f"--key names a table's column, and {file.name} holds pictures")
        read, noun = partial(frames, file), "frame"
    else:
        table = Table(
            file, decimal=decimal, encoding=encoding, sheet=sheet, separator=separator, header_row=header_row
        )
        read, noun = partial(rows, table, key and table.find(key)), "row"
    # A file that cannot be read is refused before the topic is made.
    if next(read(), None) is None:
        raise InputError(f"{file} has no {noun}s")
    tally = run_async(send(read, sink, rate, loop))
    print(f"Sent {counted(tally.sent, noun)} to {topic}.")
    if tally.left_out:
        raise StreamcellError(
            f"{counted(tally.left_out, noun)} could not be sent; the first: {tally.first_problem}"
        )
