"""A backtest from the command line: progress, its files, and the figures."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from rich.console import Console
from rich.progress import Progress

from streamcell.backtesting.contest import Wanted
from streamcell.backtesting.plan import Plan
from streamcell.backtesting.result import Backtest, write_report
from streamcell.backtesting.tables import run_plan
from streamcell.compiling import announcing_compilation
from streamcell.stream.errors import InputError


class Outputs(NamedTuple):
    report: Path | None
    save: Path | None
    as_json: bool

    @property
    def wanted(self) -> Wanted:
        return Wanted(charts=self.report is not None, rules=self.report is not None)


def show_table(plan: Plan, outputs: Outputs) -> None:
    with _progress() as progress:
        result = run_plan(plan, outputs.wanted, progress=progress)
    result.spelling = _as_options
    _show([result], outputs, [], {})


def show_pipeline(path: Path, flow: str | None, step: str | None, stand_ins: Any, outputs: Outputs) -> None:
    from streamcell.backtesting.pipelines import run_pipeline

    with _progress():
        whole = run_pipeline(path, flow, step, stand_ins, outputs.wanted, outputs.save is not None)
    if not whole.results and (whole.has_models or outputs.report or outputs.save):
        raise InputError(
            whole.notes[0] if whole.has_models else f"{path} has no model step to report on or to save"
        )
    lines = [
        f"Flow {name} read {counts['read']:,} record(s), filtered out {counts['filtered']:,}, "
        f"and had {counts['dead_letters']:,} dead letter(s)."
        for name, counts in whole.flows.items()
    ]
    lines += [f"Note: {note}." for note in whole.notes]
    models = [result.summary() for result in whole.results] if outputs.as_json else []
    _show(whole.results, outputs, lines, {"flows": whole.flows, "models": models, "flow_notes": whole.notes})


def _show(results: list[Backtest], outputs: Outputs, opening: list[str], more: dict[str, Any]) -> None:
    report, save, as_json = outputs
    if save:
        results[-1].save(save)
    if report:
        write_report(results, report)
    if as_json:
        print(orjson.dumps((results[-1].summary() if results else {}) | more).decode())
        return
    parts = ["\n".join(opening), *map(repr, results), f"The report is in {report}." * bool(report)]
    if save and (as_toml := results[-1].setting.as_toml):
        parts.append(f"The model is in {save}. This step starts from it:")
        parts.append("\n".join(f"  {line}" for line in as_toml(str(save)).split("\n")))
    elif save:
        parts.append(f"The model is in {save}. Name it as the step's `model` to start from it.")
    text = "\n\n".join(filter(None, parts))
    print("".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text))


@contextmanager
def _progress() -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    with (
        announcing_compilation(lambda message: console.print(f"{message.capitalize()}.", style="dim")),
        Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as progress,
    ):
        task = progress.add_task("Replaying", total=None)
        yield lambda share: progress.update(task, total=1, completed=share)


def _as_options(note: str) -> str:
    return re.sub(r"`([a-z_]+)`", lambda found: "--" + found[1].replace("_", "-"), note)
