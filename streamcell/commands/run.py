"""`streamcell run`."""

from pathlib import Path
from typing import Annotated

import typer


def run(
    config: Annotated[Path, typer.Argument(help="The pipeline's TOML file.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace output files that exist.")] = False,
) -> None:
    """Run the flows until their sources end, or until SIGTERM, and checkpoint."""
    import asyncio
    import logging
    import signal

    from streamcell.config import load_pipeline

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    pipeline = load_pipeline(config)

    async def until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await pipeline.run(stop, overwrite=overwrite)

    asyncio.run(until_signalled())
