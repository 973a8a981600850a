"""The backtest of one model on one table or data frame."""

import os
from collections.abc import Callable, Sequence
from datetime import UTC, timedelta
from typing import Any

import numpy as np

from streamcell.backtesting.assessment import Setting
from streamcell.backtesting.contest import Contest, Wanted
from streamcell.backtesting.lab import Lab
from streamcell.backtesting.plan import Plan
from streamcell.backtesting.result import Backtest
from streamcell.backtesting.running import run
from streamcell.backtesting.sources import TableSources
from streamcell.backtesting.table_rows import TableRows
from streamcell.connectors.tables import Table
from streamcell.operators.learning.learner import DEVIATION, QUALITY, VALUE
from streamcell.operators.learning.settings import require_number
from streamcell.operators.soft_sensor.layouts import NOT_A_NUMBER
from streamcell.stream.durations import duration_of, spelled
from streamcell.stream.errors import InputError, counted
from streamcell.stream.flow import Flow, Step
from streamcell.stream.quality import BAD_INPUT, QUALITY_NAMES
from streamcell.stream.times import TimeField

MOST_DELAY = 1_000_000
_FOR_EVER = timedelta(days=3650)


def backtest(
    table: Any,
    target: str,
    *,
    inputs: Sequence[str] | None = None,
    type: str = "rbf",
    key: str | None = None,
    time: str | TimeField | None = None,
    delay: int = 0,
    missing: Sequence[float] = (),
    labels: Any = None,
    sampled: str | TimeField | None = None,
    arrived: str | TimeField | None = None,
    lab_delay: str | timedelta | None = None,
    id: str | None = None,
    rules: bool = False,
    **settings: Any,
) -> Backtest:
    """Replay a table as a live step would have met it, beside hold-last, the running mean and a linear model.

    `table` and `labels` are each a pandas or Polars frame, a dict of columns, or a file's path. The keywords are
    the options of `streamcell backtest`, and `settings` are any of the step's, such as `share` or `gains`.
    With `rules`, a fuzzy model runs too, and the report shows its rules.
    """

    def opened(given: Any, name: str) -> Table:
        is_path = isinstance(given, str | os.PathLike)
        return Table(given, missing=missing) if is_path else Table.of(given, missing=missing, name=name)

    def time_field(given: str | TimeField | None) -> TimeField | None:
        return TimeField(field=given) if isinstance(given, str) else given

    require_number("delay", delay, 0, MOST_DELAY)
    if isinstance(inputs, str):
        raise InputError(f"`inputs` must be a list of names, such as [{inputs!r}]")
    if labels is None and (sampled or arrived or lab_delay or id):
        raise InputError("`sampled`, `arrived`, `lab_delay` and `id` describe a lab sheet; add `labels`")
    lab = None
    if labels is not None:
        waited = None if lab_delay is None else duration_of(lab_delay)
        lab = Lab(
            opened(labels, "the labels"), target, id, key, time_field(sampled), time_field(arrived), waited
        )
    names = None if inputs is None else list(inputs)
    plan = Plan(
        opened(table, "the data frame"), target, names, type, delay, key, time_field(time), lab, settings
    )
    return run_plan(plan, Wanted(charts=True, rules=rules, answers=True))


def run_plan(plan: Plan, wanted: Wanted, progress: Callable[[float], None] = lambda share: None) -> Backtest:
    sources, step = TableSources(plan, progress, wanted.answers), plan.step
    if plan.lab and not plan.lab.is_timed:
        # The results come when their rows say, however long that takes.
        step = plan.new_step(max_wait=_FOR_EVER, max_waiting=min(plan.delay + sources.longest_lot + 1, 10**7))
    step.is_silent = True
    contest = Contest(step, bool(plan.key), wanted)
    steps = [Step(each) for each in contest.steps.values()]
    states, _ = run(Flow("backtest", sources.samples, steps, key=plan.key, labels=sources.labels))
    rows = sources.rows
    step.meter.targets[0].label_counts[NOT_A_NUMBER] += rows.words
    setting = Setting(
        _description(plan, rows.count),
        rows.count,
        plan.key,
        (plan.time and plan.time.tzinfo) or UTC,
        plan.time is not None,
        rows.unreadable.count,
        _notes(plan, rows),
        plan.left_out,
        plan.as_toml,
    )
    result = Backtest(contest, 0, states, setting)
    if not result.errors.scored:
        raise InputError(f"no label of {plan.target} could be scored: {result.why_nothing_was_scored()}")
    if contest.answers and sources.row_numbers:
        answers = np.full((rows.count, contest.answers[0].shape[1]), np.nan)
        answers[:, QUALITY] = BAD_INPUT
        answers[np.concatenate(sources.row_numbers)] = np.concatenate(contest.answers)
        qualities = np.array(QUALITY_NAMES)[answers[:, QUALITY].astype(np.intp)]
        result.predictions = {
            "value": answers[:, VALUE],
            "deviation": answers[:, DEVIATION],
            "quality": qualities,
        }
    return result


def _description(plan: Plan, rows: int) -> str:
    step, lab = plan.step, plan.lab
    derived = len(step.features) - len(step.encoding.owners)
    inputs = counted(len(step.inputs), "input") + f" and {derived} terms of their past" * bool(derived)
    arrival = f"{counted(plan.delay, 'row')} late" if plan.delay else "known just after their own row"
    if lab and lab.is_timed:
        arrival = "released when they arrived" if lab.delay is None else f"{spelled(lab.delay)} late"
    source = f" from {lab.table.name}," if lab else ""
    models = f", one model {'shared by every' if step.share else 'for each'} {plan.key}" if plan.key else ""
    return (
        f"{plan.target} from {inputs}: {rows:,} rows of {plan.table.name}{models}, labels{source} {arrival}."
    )


def _notes(plan: Plan, rows: TableRows) -> list[str]:
    notes = []
    if rows.unreadable.count:
        notes.append(f"{rows.unreadable.count:,} row(s) could not be read; {rows.unreadable.first}")
    for name, trouble in sorted(rows.unusable.items(), key=lambda item: -item[1].count)[:5]:
        if trouble.count:
            hint = ". List `inputs` without it if those rows get no value" * (
                trouble.count > 0.2 * rows.count
            )
            notes.append(f"{name} has no number in {trouble.count:,} row(s); {trouble.first}{hint}")
    if rows.marker:
        name, number = rows.marker
        notes.append(
            f"{name} has {number:.0f}, far from its other values; for no value, set `missing` {number:.0f}"
        )
    if pooled := plan.pooled_column():
        notes.append(f"{pooled} seems to name several units, which share one model here; if so, set `key`")
    return notes
