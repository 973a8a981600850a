"""The report's charts of one backtest."""

import math
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from html import escape

import numpy as np

from streamcell.backtesting.assessment import Assessment
from streamcell.backtesting.charts import Chart, Ticks, extent, round_ticks
from streamcell.backtesting.findings import HOLD_LAST, INTERVAL, LINEAR, MEAN, KeyFindings, Trace
from streamcell.backtesting.wording import title
from streamcell.operators.soft_sensor.layouts import Structs, joined

_CLOSE_UP_ROWS, _CLOSE_UP_LABELS = 250, 25
_STRETCHES, _FEWEST_PER_STRETCH = 40, 8
_MOST_DOTS = 3000
_DAY = 86_400_000


def dated(result: Assessment, milliseconds: float, form: str) -> str:
    try:
        moment = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds)
        return moment.astimezone(result.setting.zone).strftime(form)
    except (OverflowError, ValueError):
        return "no date"


def style_of(result: Assessment, contender: str) -> str:
    return {LINEAR: "linear", HOLD_LAST: "hold", MEAN: "mean", result.kind: "model"}.get(contender, "second")


def legend(items: Iterable[tuple[str, str]]) -> str:
    spans = (f'<span><i class="{style}"></i>{text}</span>' for style, text in items)
    return f'<p class="legend">{"".join(spans)}</p>'


def agreement(result: Assessment) -> str:
    keys = result.findings.keys.values()
    labels = joined([found.labels.thinned for found in keys])
    span = extent(labels["label"], labels["value"])
    labels = joined([labels[:: math.ceil(len(labels) / _MOST_DOTS)].copy(), worst_misses(result)[0]])
    # Two or three, which fit at any width and still give a scale.
    ticks = round_ticks(*span, 5)
    chart = Chart(span, span, ticks[:: 1 + (len(ticks) > 3)], "square")
    chart.line(np.array(span), np.array(span), "ideal")
    chart.dots(labels["label"], labels["value"], "model")
    return chart.html("Predicted against actual")


def worst_misses(result: Assessment, count: int = 10) -> tuple[Structs, list[str]]:
    """With their keys."""
    found = result.findings.keys
    misses = joined([each.misses for each in found.values()])
    keys = [key for key, each in found.items() for _ in range(len(each.misses))]
    order = np.argsort(-np.abs(misses["value"] - misses["label"]), kind="stable")[:count]
    return misses[order], [keys[place] for place in order.tolist()]


def series(result: Assessment, found: KeyFindings, with_close_up: bool) -> str:
    """Predicted and actual, row by row."""
    last = found.rows - 1
    close_up = min(last - _CLOSE_UP_ROWS, found.labels.latest["row"][-_CLOSE_UP_LABELS:].min())
    charts = []
    for first in (0, close_up) if with_close_up and close_up > last / 2 else (0,):
        served = _since(found.served, first)
        # Thinning must not hide the labels that matter most.
        labels = joined([_since(found.labels, first), found.misses[found.misses["row"] >= first]])
        rows, values, margins = served["row"], served["value"], INTERVAL * served["deviation"]
        bounds = (values - margins, values + margins) if first else ()
        span = extent(_since(found.labels, first)["label"], values, *bounds)
        chart = Chart((first, last), span, _row_ticks(result, found, first, last))
        chart.band(rows, values - margins, values + margins)
        chart.line(rows, values, "model thin" if len(rows) > 900 else "model")
        chart.dots(labels["row"], labels["label"], "actual")
        heading = f"The last {last - first + 1:,.0f} rows" if first else "All rows"
        heading += ", thinned" if len(rows) < last - first else ""
        charts.append(f"<h4>{heading}</h4>" * with_close_up + chart.html(heading))
    return "".join(charts)


def error_over_time(result: Assessment) -> tuple[str, int]:
    """With the number of labels in each of its stretches."""
    errors, keys = result.errors, result.findings.keys
    counts, last = errors.bins["count"][:, 0], max(found.rows for found in keys.values()) - 1
    stretches = max(1, min(_STRETCHES, errors.scored // _FEWEST_PER_STRETCH))
    places = ((np.cumsum(counts) - counts / 2) * stretches / errors.scored).astype(np.intp)
    middles = np.minimum((np.arange(len(counts)) + 0.5) * errors.bin_rows, last)
    totals = np.array(
        [np.bincount(places, sums) for sums in (counts, counts * middles, *errors.bins["squared"].T)]
    )
    rows, *squares = totals[1:, totals[0] > 0] / totals[0, totals[0] > 0]
    curves = np.sqrt(squares)
    ticks = _number_ticks(0, last) if result.setting.key else _row_ticks(result, keys[""], 0, last)
    chart = Chart((0, last), (0, max(extent(*curves)[1], 1e-300)), ticks)
    for name, own in reversed(list(zip(errors.contenders, curves, strict=True))):
        chart.line(rows, own, style_of(result, name))
    names = ((style_of(result, name), escape(title(name))) for name in errors.contenders)
    return legend(names) + chart.html("Error over time"), errors.scored // len(rows)


def _number_ticks(first: float, last: float) -> Ticks:
    """Rows count from 1, as in the table."""
    return [(at - 1, text) for at, text in round_ticks(first + 1, max(last, first + 1) + 1, 7, least_step=1)]


def _row_ticks(result: Assessment, found: KeyFindings, first: float, last: float) -> Ticks:
    """Rows are evenly spaced, so that a gap or a wrong date takes no room. They are named by their times."""
    rows = _since(found.served, first)
    if not result.setting.has_times:
        return _number_ticks(first, last)
    rows = rows[np.unique(np.linspace(0, len(rows) - 1, 11).astype(int)[1::2])]
    days = np.ptp(rows["time"]) / _DAY
    form = "%Y-%m-%d" if days > 8 else "%b %d %H:%M" if days > 0.02 else "%H:%M:%S"
    return [(row, dated(result, time, form)) for row, time in rows[["row", "time"]].tolist()]


def _since(trace: Trace, first: float) -> Structs:
    points = trace.latest if trace.latest[0]["row"] <= max(first, trace.thinned[0]["row"]) else trace.thinned
    since: Structs = points[points["row"] >= min(first, points["row"].max())]
    return since
