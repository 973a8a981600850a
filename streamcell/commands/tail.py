"""`streamcell tail`."""

from typing import Annotated

import typer

from streamcell.commands.options import Brokers, KafkaConfig, kafka_from, run_async


def tail(
    topic: Annotated[str, typer.Argument(help="A topic of msgpack or JSON records.")],
    brokers: Brokers = None,
    config: KafkaConfig = None,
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

    from streamcell.connectors.codecs import as_text, decode_either
    from streamcell.connectors.kafka.reading import read_topic

    async def show() -> None:
        shown = 0
        reading = read_topic(kafka_from(brokers, config), topic, None if from_start else last, follow)
        async with aclosing(reading):
            async for messages in reading:
                messages = messages[: count and count - shown]
                print(
                    "\n".join(as_text(decode_either(message.value), binary) for message in messages),
                    flush=True,
                )
                shown += len(messages)
                if shown == count:
                    return

    run_async(show())
