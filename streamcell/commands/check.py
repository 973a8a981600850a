"""`streamcell check`."""

from typing import Annotated

import typer

from streamcell.commands.options import Config, run_async


def check(
    config: Config,
    resources: Annotated[
        bool, typer.Option("--resources", help="List, offline, the topics and ACLs needed.")
    ] = False,
    records: Annotated[int, typer.Option(min=0, help="How many records to show for each sink.")] = 3,
) -> None:
    """Try a configuration, and write nothing.

    Validates it, connects, compares it with the stored state, and shows the first results.
    """
    from streamcell.config import load_pipeline

    pipeline = load_pipeline(config)
    if resources:
        from streamcell.connectors.kafka.resources import describe_resources

        print("\n".join(describe_resources(map(pipeline.backend, pipeline.flows))))
    else:
        from streamcell.preview import preview

        run_async(preview(pipeline, records))
