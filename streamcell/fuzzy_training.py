"""Training a fuzzy model on a table in a file, with progress and a report."""

from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from streamcell.connectors.tables import Table
from streamcell.operators.fuzzy.assessment import Assessment, assess
from streamcell.operators.fuzzy.model import FEWEST_ROWS, FuzzyApproximator
from streamcell.operators.fuzzy.targets import class_indexes, find_classes
from streamcell.operators.learning.learner import Floats, is_finite
from streamcell.stream.errors import InputError

_MOST_PRINTED = 32  # rules
_FEWEST_TO_HOLD_OUT = 30  # rows


def train_in_terminal(model: FuzzyApproximator, table: Table, target: str, names: list[str] | None) -> str:
    """Train `model` on every usable row. Returns what to tell the user."""
    target = table.find(target)
    if not (names := table.inputs(target, names)):
        raise InputError("--inputs names no column")
    if target in names:
        raise InputError(f"{target} is the target, so it cannot be an input too")
    inputs, labels, summary = _read(model, table, target, names)

    console, assessment = Console(stderr=True), None
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        if len(labels) >= _FEWEST_TO_HOLD_OUT:
            trial = bars.add_task("Measuring on held-out rows", total=1)
            assessment = assess(model, inputs, labels, lambda share: bars.update(trial, completed=share))
        final = bars.add_task("Training on all rows", total=1)
        columns = dict(zip(names, inputs.T, strict=True))
        model.fit(columns, {target: labels}, lambda share: bars.update(final, completed=share))

    rules = model.rules()
    lines = [f"{rule.number:>3} {rule.share:4.0%}  {rule}" for rule in rules[:_MOST_PRINTED]]
    if len(rules) > _MOST_PRINTED:
        lines.append(
            f"and {len(rules) - _MOST_PRINTED:,} more, which FuzzyApproximator.load(path).rules() lists"
        )
    if held := model.learners[0].labels_held:
        summary += f" Ignored {held:,} label(s) that lie wildly far from the rest."
    heading = f"{len(rules):,} rule(s), each with the share of rows in which it is the strongest:"
    return "\n".join([heading, *lines, "", summary, _verdict(model, assessment)])


def _read(model: FuzzyApproximator, table: Table, target: str, names: list[str]) -> tuple[Floats, Any, str]:
    """The usable rows' inputs and labels, and a sentence on the others. Settles `model.classify`."""
    is_numeric = target in table.numeric_columns
    numbers = table.read_numbers([*names, target])
    labels: Any = numbers[:, -1]
    if not is_numeric:
        labels = np.array([value for piece in table.pieces() for value in piece.column(target)], object)
        text = next((value for value in labels if isinstance(value, str)), None)
        if text is not None and (not model.latent or model.classify is False):
            raise InputError(
                f"the target {target} is not numeric (it holds {text[:40]!r}); "
                "choose a column of numbers, or add --latent to decide between classes"
            )
    classes = find_classes(labels, model.classify) if model.latent else None
    if model.latent:
        model.classify = bool(classes)
    if classes:
        numbers[:, -1] = class_indexes(labels, classes)

    is_number = is_finite(numbers)
    is_usable = is_number.all(axis=1)
    used, gaps = int(is_usable.sum()), (~is_number).sum(axis=0)
    worst = (
        f"{[*names, target][gaps.argmax()]} has no usable value in {gaps.max():,} of {len(numbers):,} rows"
    )
    if used < (fewest := FEWEST_ROWS * (1 + model.latent)):
        raise InputError(
            f"too few rows: training needs {fewest} complete ones, and {table.path.name} has {used}"
            + (f" ({worst}; choose columns with --inputs)" if gaps.any() else "")
        )
    summary = f"Trained on {used:,} rows of {', '.join(names)}."
    if gaps.any():
        summary += f" Left out {len(numbers) - used:,} incomplete row(s): {worst}."
    return numbers[is_usable, :-1], (labels if classes else numbers[:, -1])[is_usable], summary


def _verdict(model: FuzzyApproximator, assessment: Assessment | None) -> str:
    if assessment is None:
        return "There are too few rows to hold any out, so the error is unknown."
    error, baseline = assessment.error, assessment.baseline_error
    start = f"On {assessment.rows:,} random held-out rows,"
    if not model.decides:
        return f"{start} the RMSE is {error:.4g}; a linear fit's is {baseline:.4g}."
    measure, style = ("share of wrong classes", ".1%") if model.classes else ("RMSE", ".4g")
    change = "no gain" if error == baseline else "a loss"
    if error != baseline and baseline:
        change = f"a {'gain' if error < baseline else 'loss'} of {abs(1 - error / baseline):.1%}"
    return (
        f"{start} NET1's {measure} is {error:{style}} with the virtual feature "
        f"and {baseline:{style}} without it: {change}."
    )
