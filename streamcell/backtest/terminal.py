"""A backtest from the command line: progress, its files, and the figures."""

import sys
from pathlib import Path

import orjson
from rich.console import Console
from rich.progress import Progress

from streamcell.backtest.plan import Plan
from streamcell.backtest.replay import Replay
from streamcell.backtest.wording import (
    ERROR_HEADS,
    TITLES,
    columns,
    errors,
    figure,
    outcomes,
    setting,
    verdict,
)
from streamcell.stream.stored import replacing


def run_in_terminal(plan: Plan, report: Path | None, save: Path | None, as_json: bool) -> None:
    replay = Replay(plan, with_rules=report is not None)
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Starting (a first run compiles the models)", total=None)
        replay.run(lambda share: progress.update(task, description="Replaying", total=1, completed=share))
    if save:
        replay.model(plan.kind).save(save)
    if report:
        from streamcell.backtest.report import page

        with replacing(report) as draft:
            draft.write_text(page(replay), encoding="utf-8")
    if as_json:
        print(orjson.dumps(replay.summary()).decode())
        return
    lines = _figures(replay)
    if report:
        lines += ["", f"The report is in {report}."]
    if save:
        lines += ["", f"The model is in {save}. This step starts from it:", ""]
        lines += [f"  {line}" for line in plan.as_toml(str(save)).split("\n")]
    # Column names are a file's own text, and may hold a terminal's control codes.
    print(*("".join(c if c.isprintable() else "?" for c in line) for line in lines), sep="\n")


def _figures(replay: Replay) -> list[str]:
    findings = replay.findings
    lines = [
        setting(replay),
        columns(replay),
        "",
        f"{'':20}" + "".join(f"{head:>12}" for head in ERROR_HEADS),
    ]
    for name in findings.contenders:
        lines.append(f"{TITLES[name]:20}" + "".join(f"{figure(error):>12}" for error in errors(replay, name)))
    lines += ["", verdict(replay), f"Labels: {outcomes(replay)}."]
    if findings.coverage is not None:
        lines.append(f"The 95% interval held {findings.coverage:.0%} of the {findings.scored:,} scored.")
    return lines + [f"Note: {note}." for note in replay.notes()]
