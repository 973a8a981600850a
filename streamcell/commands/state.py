"""`streamcell state`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from streamcell.commands.options import Config, FlowName, Overwrite, check_output, run_async
from streamcell.stream.errors import InputError, counted

if TYPE_CHECKING:
    from streamcell.stream.checkpoint import TaskState
    from streamcell.stream.flow import Flow
    from streamcell.stream.worker import Backend

app = typer.Typer(
    help="List, back up, move and reset stored models.", no_args_is_help=True, rich_markup_mode=None
)

StepName = Annotated[str | None, typer.Option("--step", help="A step's name, which defaults to its output.")]
Key = Annotated[str | None, typer.Option(help="A value of the flow's key.")]
Partitioner = Annotated[
    Literal["murmur2", "crc32"], typer.Option(help="The producer's: murmur2 in Java, crc32 in librdkafka.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


@app.command("list")
def list_models(
    config: Config,
    flow: Annotated[str | None, typer.Argument(help="One flow; by default, all.")] = None,
    keys: Annotated[bool, typer.Option("--keys", help="Show each key, ranked by drift.")] = False,
) -> None:
    """Show each flow's models and positions."""
    from streamcell.config import load_pipeline

    pipeline = load_pipeline(config)
    for each in [pipeline.flow(flow)] if flow else pipeline.flows:
        states = run_async(pipeline.backend(each).read())
        if not any(state.commits for state in states):
            print(f"flow {each.name}: nothing is stored")
        for number, state in enumerate(states):
            if state.commits:
                print(f"flow {each.name}" + (f", task {number}" if len(states) > 1 else ""))
                _print_task(state, each, keys)


@app.command()
def export(
    config: Config,
    flow: FlowName,
    file: Path,
    step: StepName = None,
    key: Key = None,
    overwrite: Overwrite = False,
) -> None:
    """Back up a whole flow, or with --step save one model as at its last snapshot. Workers may be running."""
    from streamcell.state import models

    check_output(file, overwrite, [config])
    backend = _backend(config, flow, step, key)
    run_async(models.export_model(backend, step, key, file) if step else models.export_backup(backend, file))
    print(f"Wrote {file}.")


@app.command("import")
def import_models(
    config: Config,
    flow: FlowName,
    file: Path,
    step: StepName = None,
    key: Key = None,
    partitioner: Partitioner = "murmur2",
    yes: Yes = False,
) -> None:
    """Restore a whole flow's backup, or with --step put one model file in place."""
    from streamcell.state import models

    backend = _backend(config, flow, step, key)
    _confirm(f"Replace {f'the model of step {step}' if step else f'all that flow {flow} has stored'}", yes)
    run_async(
        models.import_model(backend, step, key, file, partitioner)
        if step
        else models.import_backup(backend, file)
    )
    print(f"Imported {file}.")


@app.command()
def reset(
    config: Config,
    flow: FlowName,
    step: StepName = None,
    key: Key = None,
    keep_positions: Annotated[
        bool, typer.Option("--keep-positions", help="Do not read the input again.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Forget a flow's models and read its input again. With --step or --key, forget only those and read on."""
    from streamcell.state import models

    backend = _backend(config, flow)
    if step or key:
        _confirm(f"Forget those models of flow {flow}", yes)
        print(f"Forgot {counted(run_async(models.reset_models(backend, step, key)), 'stored item')}.")
        return
    afterwards = (
        "goes on where it was" if keep_positions else "starts as a new flow, which can repeat its output"
    )
    _confirm(f"Forget all models of flow {flow}, which then {afterwards}", yes)
    run_async(models.reset_flow(backend, keep_positions))
    print(f"Flow {flow} has no models, and {afterwards}.")


@app.command()
def skip(
    config: Config,
    flow: FlowName,
    to_end: Annotated[
        bool, typer.Option("--to-end", help="Also skip all that is waiting on its topics.")
    ] = False,
    same_offsets: Annotated[
        bool,
        typer.Option("--same-offsets", help="A replaced topic is a copy of the old one: keep the positions."),
    ] = False,
) -> None:
    """Go on past input that has expired or been replaced, and keep the models."""
    from streamcell.state.positions import skip_lost_input

    changes = run_async(skip_lost_input(_backend(config, flow), to_end, same_offsets))
    print("\n".join(changes) or "There is nothing to skip.")


@app.command()
def repartition(
    config: Config,
    flow: FlowName,
    partitioner: Partitioner = "murmur2",
) -> None:
    """Move keyed models to where their records now go, after partitions were added or one_task changed."""
    from streamcell.state import positions

    tasks = run_async(positions.repartition(_backend(config, flow), partitioner))
    print(f"Flow {flow} now has {counted(tasks, 'task')}.")


def _backend(config: Path, flow: str, step: str | None = None, key: str | None = None) -> Backend:
    from streamcell.config import load_pipeline

    if key and not step:
        raise InputError("--key needs --step")
    pipeline = load_pipeline(config)
    return pipeline.backend(pipeline.flow(flow))


def _confirm(action: str, yes: bool) -> None:
    import sys

    if not (yes or sys.stdin.isatty()):
        raise InputError(f"{action}? Pass --yes to do so")
    if not yes:
        typer.confirm(f"{action}?", abort=True)


def _print_task(state: TaskState, flow: Flow, with_keys: bool) -> None:
    from rich.filesize import decimal

    from streamcell.connectors.files.source import rows_read

    last, operators = state.commits[-1], {step.operator.state_name: step.operator for step in flow.steps}
    for step, identity in last.identity["steps"].items():
        entries = {key: data for (name, key), data in state.entries.items() if name == step}
        size, count = decimal(sum(map(len, entries.values()))), len(entries) - (None in entries)
        what = "key(s) that share a model" if identity.get("share") else "model(s)"
        absence = "" if step in operators else "; it is not in this configuration"
        print(f"  step {step}: {count:,} {what}, {size}{absence}")
        if with_keys:
            _print_keys(operators.get(step), {key: data for key, data in entries.items() if key})
    for (role, name), offset in last.positions.items():
        print(f"  {role} from {name}: next is {rows_read(offset) if '#' in name else offset:,}")
    if logged := sum(len(commit.order) for commit in state.commits if commit.order is not None):
        print(f"  {logged:,} record(s) since the snapshot would be replayed")


def _print_keys(operator: object, entries: dict[str, bytes]) -> None:
    from rich.filesize import decimal

    from streamcell.operators.soft_sensor.drift import drift_in
    from streamcell.operators.soft_sensor.step import SampleStep
    from streamcell.stream.checkpoint import Entry
    from streamcell.stream.entries import dumped_in

    drifts = dict.fromkeys(sorted(entries), (0.0, False))
    if isinstance(operator, SampleStep):
        for key, data in entries.items():
            drifts[key] = drift_in(dumped_in(operator, Entry(operator.state_name, key, data)))
    for key, (score, is_drifting) in sorted(drifts.items(), key=lambda item: -abs(item[1][0])):
        drift = f", drift {score:+.1f}" * bool(score) + ", drifting" * is_drifting
        print(f"    {key!r}: {decimal(len(entries[key]))}{drift}")
