"""`streamcell demo`."""

from typing import Annotated

import typer


def demo(
    live: Annotated[bool, typer.Option("--live", help="Keep going, and serve the live page.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The live page's; 0 takes any free one.")
    ] = 9464,
) -> None:
    """Run a simulated plant and camera through all three models. It needs no broker."""
    from streamcell.process import Shutdown, tune_process

    tune_process()
    with Shutdown() as shutdown:
        if live:
            from streamcell.demo.live import run_live

            run_live(port, shutdown)
        else:
            from streamcell.demo.summary import run_and_summarise

            run_and_summarise()
