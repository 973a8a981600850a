"""`streamcell replay`."""

from typing import Annotated

import typer

from streamcell.commands.options import Config, FlowName, run_async
from streamcell.stream.errors import InputError


def replay(
    config: Config,
    flow: FlowName,
    to: Annotated[
        str | None, typer.Option(help="Send samples to this topic, not to where they came from.")
    ] = None,
) -> None:
    """Send a flow's dead letters back as they first came. Each is sent once, however often this is run."""
    from streamcell.config import load_pipeline
    from streamcell.connectors.kafka.replay import replay_dead_letters
    from streamcell.connectors.kafka.settings import FlowNames

    pipeline = load_pipeline(config)
    inputs = pipeline.flow(flow).feeds
    if not (pipeline.kafka and any(each.source.joins_transaction for each in inputs)):
        raise InputError(
            f"flow {flow} reads no topic; fix the records in its file, which its dead letters name"
        )
    outcomes = run_async(replay_dead_letters(pipeline.kafka, FlowNames(pipeline.name, flow), inputs, to))
    print(
        "\n".join(f"{count:,} {outcome}" for outcome, count in outcomes.items())
        or "There are no new dead letters."
    )
