"""`streamcell train edges`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from streamcell.commands.options import check_output, naming_options


def train_edges(
    output: Annotated[Path, typer.Option("--output", "-o", help="The network file to write.")],
    method: Annotated[
        str,
        typer.Option(help="gradient, or a rule of the thesis: rpla, sorpla, ga, gaso, garpla or gasorpla."),
    ] = "gradient",
    network: Annotated[
        str | None, typer.Option(help="The size that gradient trains: fast (default) or accurate.")
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(help="Go on from this network: fast, accurate or a file. Default: random weights."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(help="A folder with images/NAME.jpg and masks/NAME.png. Default: generated scenes."),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Gradient steps, or the most rounds of a thesis rule.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seeds the scenes, the first weights and the search.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")] = False,
) -> None:
    """Train an edge network and save it."""
    check_output(output, overwrite)

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    from streamcell.operators.cellular.model import SOCeNN

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:

        def show(task: str, done: int, total: int) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(task, total=total)
            bars.update(tasks[task], completed=done)
            if not console.is_terminal and total >= 1000 and done % (total // 10) == 0:
                typer.echo(f"{task}: {done:,} of {total:,}", err=True)

        with naming_options():
            model = SOCeNN.train(
                method.lower(), network=network, start=start, data=data, steps=steps, seed=seed, progress=show
            )
    check_output(output, overwrite)
    model.save(output)
    typer.echo(f"Saved {output}. {_summary(model.training, model.threshold)}")


def _summary(training: dict[str, Any], threshold: float) -> str:
    if training["method"] == "gradient":
        return f"Loss {training['loss']:.4f} after {training['steps']:,} steps; threshold {threshold:.2f}."
    error, goal = training["error"], training["goal"]
    summary = f"E = {error:.1f} after {training['steps']:,} rounds, "
    summary += (
        f"within the goal of {goal:g}."
        if error <= goal
        else f"short of the goal of {goal:g}: try more --steps or another --seed."
    )
    if not training["settled"]:
        summary += " Some cells were still changing when the settling time ran out."
    return summary
