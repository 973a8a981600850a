"""`streamcell run`."""

from typing import Annotated

import typer

from streamcell.commands.options import Config, Overwrite


def run(
    config: Config,
    workers: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="Share the Kafka flows among N processes.")
    ] = 1,
    overwrite: Overwrite = False,
) -> None:
    """Run the flows until their sources end, or until SIGTERM."""
    from streamcell.process import Shutdown, tune_process

    tune_process()
    with Shutdown() as shutdown:
        from streamcell.config import load_pipeline
        from streamcell.monitoring.logs import failures_logged
        from streamcell.service import run_alone, start_logging

        pipeline = load_pipeline(config)
        start_logging(pipeline)
        with failures_logged(pipeline.logging):
            if workers == 1:
                run_alone(pipeline, shutdown, overwrite)
            else:
                from streamcell.workers import run_workers

                run_workers(pipeline, config, workers, shutdown, overwrite)
