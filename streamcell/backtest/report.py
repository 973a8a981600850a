"""A backtest as one HTML file that needs nothing else."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from html import escape
from importlib.resources import files

import numpy as np

from streamcell.backtest.charts import Chart, Ticks, extent, round_ticks
from streamcell.backtest.findings import ACTUAL, INTERVAL, PREDICTED, ROW, SPREAD, WHEN, Trace
from streamcell.backtest.influence import influences
from streamcell.backtest.replay import HOLD_LAST, LINEAR, Replay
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
from streamcell.operators.fuzzy.model import FuzzyApproximator
from streamcell.operators.learning.learner import Floats

_CLOSE_UP_ROWS, _CLOSE_UP_LABELS = 250, 25
_STRETCHES, _FEWEST_PER_STRETCH = 40, 8
_RULES_SHOWN, _KEYS_SHOWN = 8, 12
_DAY = 86_400_000


def page(replay: Replay) -> str:
    title = escape(f"Backtest of {replay.plan.target}")
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    notes = "".join(f'<p class="note">{escape(note)}.</p>' for note in replay.notes())
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{style}</style></head><body><main>
<header><p class="brand">streamcell</p><h1>{title}</h1>
<p>{escape(setting(replay))} {escape(columns(replay))}</p></header>
<p class="verdict">{escape(verdict(replay))}</p>{notes}
<div class="pair">{_errors(replay)}{_scatter(replay)}</div>
{_keys(replay)}{_series(replay)}{_error_over_time(replay)}{_influences(replay)}{_rules(replay)}
{_running_live(replay)}
</main></body></html>
"""


def _section(heading: str, lead: str, *parts: str) -> str:
    return f'<section><h2>{heading}</h2><p class="lead">{lead}</p>{"".join(parts)}</section>'


def _of_shown(replay: Replay, heading: str) -> str:
    return escape(f"{heading}, for {replay.plan.key} {replay.shown.key}") if replay.plan.key else heading


def _legend(items: Iterable[tuple[str, str]]) -> str:
    return (
        '<p class="legend">'
        + "".join(f'<span><i class="{s}"></i>{text}</span>' for s, text in items)
        + "</p>"
    )


def _bars(heads: Sequence[str], rows: Sequence[tuple[str, str, Sequence[float]]]) -> str:
    """Each row has a name, a style and its figures, the first of which is also a bar."""
    longest = max(numbers[0] for *_, numbers in rows) or 1.0
    lines = ["<tr><td></td><td></td>" + "".join(f"<th>{head}</th>" for head in heads) + "</tr>"]
    for name, style, numbers in rows:
        bar = f'<td class="bar"><i class="{style}" style="width:{100 * numbers[0] / longest:.1f}%"></i></td>'
        cells = "".join(f"<td>{figure(number)}</td>" for number in numbers)
        lines.append(f'<tr><th scope="row">{escape(name)}</th>{bar}{cells}</tr>')
    return f'<table class="bars">{"".join(lines)}</table>'


def _style(replay: Replay, contender: str) -> str:
    return {replay.plan.kind: "model", LINEAR: "linear", HOLD_LAST: "hold"}.get(contender, "second")


def _errors(replay: Replay) -> str:
    findings = replay.findings
    rows = [(TITLES[name], _style(replay, name), errors(replay, name)) for name in findings.contenders]
    qualities = (
        f"{count:,} {name.replace('_', ' ')}" for name, count in replay.meter.qualities.items() if count
    )
    facts = {
        "Labels scored": f"{findings.scored:,}, with a standard deviation of {figure(findings.label_deviation)}",
        "95% interval": "none" if findings.coverage is None else f"held {findings.coverage:.0%} of them",
        "All labels": outcomes(replay),
        "Predictions": ", ".join(qualities),
    }
    return _section(
        "Errors",
        "Each label is compared with the value served for its row, before the label was known.",
        _bars(ERROR_HEADS, rows),
        "<dl>" + "".join(f"<dt>{name}</dt><dd>{text}</dd>" for name, text in facts.items()) + "</dl>",
    )


def _keys(replay: Replay) -> str:
    if not replay.plan.key:
        return ""
    rows = [(key, "model", (found.rmse, found.hold_last_rmse)) for key, found in replay.keys.items()]
    rows.sort(key=lambda row: -row[2][0])
    lead = (
        "The largest first." if len(rows) <= _KEYS_SHOWN else f"The {_KEYS_SHOWN} largest; --json lists all."
    )
    return _section(
        escape(f"Errors by {replay.plan.key}"), lead, _bars(("RMSE", "Hold-last"), rows[:_KEYS_SHOWN])
    )


def _scatter(replay: Replay) -> str:
    labels = replay.shown.labels.thinned
    span = extent(labels[:, ACTUAL], labels[:, PREDICTED])
    chart = Chart(span, span, round_ticks(*span), (400, 310))
    chart.line(np.array(span), np.array(span), "ideal")
    chart.dots(labels[:, ACTUAL], labels[:, PREDICTED], "model")
    return _section(
        _of_shown(replay, "Agreement"), "Actual across, predicted up.", chart.svg("Predicted against actual")
    )


def _number_ticks(first: float, last: float) -> Ticks:
    return round_ticks(first, max(last, first + 1), 8, least_step=1)


def _row_ticks(replay: Replay, first: float, last: float) -> Ticks:
    """Rows are evenly spaced, so that a gap or a wrong date takes no room. They are named by their times."""
    rows = _since(replay.shown.predictions, first)
    if not replay.plan.time:
        return _number_ticks(first, last)
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, 13).astype(int)[1::2])]
    days = np.ptp(rows[:, WHEN]) / _DAY
    form = "%Y-%m-%d" if days > 12 else "%b %d %H:%M" if days > 0.02 else "%H:%M:%S"
    epoch = datetime.fromtimestamp(0, UTC)
    return [(row[ROW], (epoch + timedelta(milliseconds=row[WHEN])).strftime(form)) for row in rows]


def _since(trace: Trace, first: float) -> Floats:
    rows = trace.latest if trace.latest[0, ROW] <= max(first, trace.thinned[0, ROW]) else trace.thinned
    return rows[rows[:, ROW] >= min(first, rows[:, ROW].max())]


def _series(replay: Replay) -> str:
    unit = replay.shown
    last = unit.predictions.latest[-1, ROW]
    close_up = min(last - _CLOSE_UP_ROWS, unit.labels.latest[-_CLOSE_UP_LABELS:, ROW].min())
    charts = []
    for first in (0, close_up) if close_up > last / 2 else (0,):
        served, labels = _since(unit.predictions, first), _since(unit.labels, first)
        rows, values, margins = served[:, ROW], served[:, PREDICTED], INTERVAL * served[:, SPREAD]
        bounds = (values - margins, values + margins) if first else ()
        chart = Chart(
            (first, last), extent(labels[:, ACTUAL], values, *bounds), _row_ticks(replay, first, last)
        )
        chart.band(rows, values - margins, values + margins)
        chart.line(rows, values, "model thin" if len(rows) > 1000 else "model")
        chart.dots(labels[:, ROW], labels[:, ACTUAL], "actual")
        heading = f"The last {last - first + 1:,.0f} rows" if first else "All rows"
        heading += ", thinned" if len(rows) < last - first else ""
        charts.append(f"<h3>{heading}</h3>{chart.svg(heading)}")
    legend = _legend([("model", "predicted"), ("band", "95% interval"), ("actual", "actual")])
    lead = f"{escape(replay.plan.target)} by {'time, in UTC' if replay.plan.time else 'row'}."
    return _section(_of_shown(replay, "Predicted against actual"), lead, legend, *charts)


def _error_over_time(replay: Replay) -> str:
    findings = replay.findings
    counts = findings.bins[0]
    last = max(found.rows for found in replay.keys.values()) - 1
    stretches = max(1, min(_STRETCHES, findings.scored // _FEWEST_PER_STRETCH))
    places = ((np.cumsum(counts) - counts / 2) * stretches / findings.scored).astype(np.intp)
    middles = np.minimum((np.arange(len(counts)) + 0.5) * findings.bin_rows, last)
    totals = np.array([np.bincount(places, sums) for sums in (counts, counts * middles, *findings.bins[1:])])
    rows, *squares = totals[1:, totals[0] > 0] / totals[0, totals[0] > 0]
    curves = np.sqrt(squares)
    ticks = _number_ticks(0, last) if replay.plan.key else _row_ticks(replay, 0, last)
    chart = Chart((0, last), (0, extent(*curves)[1]), ticks)
    for name, own in reversed(list(zip(findings.contenders, curves, strict=True))):
        chart.line(rows, own, _style(replay, name))
    return _section(
        "Error over time",
        f"RMSE over each stretch of about {findings.scored // len(rows):,} labels"
        + (", of all keys, by the row's number within its key." if replay.plan.key else "."),
        _legend((_style(replay, name), TITLES[name]) for name in findings.contenders),
        chart.svg("Error over time"),
    )


def _influences(replay: Replay) -> str:
    step = replay.plan.step
    moves = influences(replay.model(replay.plan.kind), step.derived, replay.shown.inputs.latest)
    rows = sorted(zip(step.inputs, moves, strict=True), key=lambda row: -row[1])
    return _section(
        _of_shown(replay, "Which inputs matter"),
        f"How far the final model's prediction of {escape(replay.plan.target)} moves when one input takes other "
        "values from the last rows. This is what the model leans on, which need not be the cause.",
        _bars(("Effect",), [(name, "model", (move,)) for name, move in rows]),
    )


def _rules(replay: Replay) -> str:
    model = replay.model("fuzzy")
    assert isinstance(model, FuzzyApproximator)
    rows = [
        f"<tr><td>{rule.number}</td><td>{rule.share:.0%}</td><td>{_rule(str(rule))}</td></tr>"
        for rule in sorted(model.rules(), key=lambda rule: -rule.share)
    ]
    head = '<table class="rules"><tr><th>Rule</th><th>Share</th><td></td></tr>'
    tables = f"{head}{''.join(rows[:_RULES_SHOWN])}</table>"
    if rest := rows[_RULES_SHOWN:]:
        tables += f"<details><summary>{len(rest)} more</summary>{head}{''.join(rest)}</table></details>"
    lead = "As they stand after the last row. The share is of the rows in which a rule is the strongest."
    return _section(_of_shown(replay, "Fuzzy rules"), lead, tables)


def _running_live(replay: Replay) -> str:
    key = replay.plan.key
    lead = (
        f"Set the flow's <code>key</code> to {escape(key)}, and add this step."
        if key
        else "Pass <code>--save FILE</code> to the backtest, and start this step from the file."
    )
    step = escape(replay.plan.as_toml(None if key else "FILE"))
    return _section("Running it live", lead, f"<pre>[[flows.plant.steps]]\n{step}</pre>")


def _rule(sentence: str) -> str:
    premise, then, conclusion = escape(sentence).rpartition(", then ")
    return f"{premise},<br><b>then {conclusion}</b>" if then else conclusion
