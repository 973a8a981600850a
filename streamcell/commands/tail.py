"""`streamcell tail`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from streamcell.commands.format_options import Registry, with_registry
from streamcell.commands.options import Brokers, KafkaConfig, kafka_from, run_async
from streamcell.stream.errors import InputError


def tail(
    topic: Annotated[str, typer.Argument(help="The topic.")],
    brokers: Brokers = None,
    config: KafkaConfig = None,
    format: Annotated[
        str | None, typer.Option(help="As a source's `format`. Default: what each message seems to be.")
    ] = None,
    registry: Registry = None,
    last: Annotated[
        int, typer.Option(min=0, help="Start this many records before each partition's end.")
    ] = 10,
    from_start: Annotated[bool, typer.Option("--from-start", help="Start at the first record.")] = False,
    follow: Annotated[bool, typer.Option(help="Wait for new records.")] = True,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    binary: Annotated[
        bool, typer.Option("--binary", help="Print binary fields as base64, not their size.")
    ] = False,
) -> None:
    """Print a topic's committed records as JSON Lines."""
    from contextlib import aclosing
    from types import SimpleNamespace

    from streamcell.connectors.codecs import as_text
    from streamcell.connectors.formats.any_format import AnyFormat
    from streamcell.connectors.formats.registered import opened_briefly
    from streamcell.connectors.kafka.topic_reader import read_topic
    from streamcell.stream.codec import codec_of

    kafka = with_registry(kafka_from(brokers, config), registry, format)
    try:
        given = codec_of(format, config.parent if config else Path()) if format else AnyFormat()
    except InputError as error:
        raise InputError(f"--format: {error}") from None

    async def show() -> None:
        shown = 0
        reading = read_topic(kafka, topic, None if from_start else last, follow)
        async with (
            opened_briefly(given, SimpleNamespace(topic=topic, kafka=kafka)) as codec,
            aclosing(reading),
        ):
            async for messages in reading:
                items = await codec.decode([m.value for m in messages], [m.headers for m in messages])
                records: list[Any] = [
                    own for item in items for own in (item if isinstance(item, list) else [item])
                ]
                records = records[: count and count - shown]
                print("\n".join(as_text(record, binary) for record in records), flush=True)
                shown += len(records)
                if shown == count:
                    return

    run_async(show())
