"""Backtests as one HTML file that needs nothing else."""

import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from itertools import islice

import numpy as np

from streamcell.backtesting import report_charts as charts
from streamcell.backtesting import wording
from streamcell.backtesting.assessment import Assessment
from streamcell.backtesting.charts import spelled_to
from streamcell.backtesting.findings import HOLD_LAST, MEAN
from streamcell.backtesting.wording import figure
from streamcell.operators.fuzzy.model import FuzzyApproximator

_RULES_SHOWN, _KEYS_SHOWN, _KEYS_CHARTED, _LOSERS_CHARTED, _INPUTS_SHOWN = 8, 15, 3, 30, 20


def page(results: Sequence[Assessment]) -> str:
    title = escape(f"Backtest of {wording.listed(list(dict.fromkeys(result.target for result in results)))}")
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{style}</style></head><body><main>
<p class="brand">streamcell</p>{"".join(map(_article, results))}
</main></body></html>
"""


def _article(result: Assessment) -> str:
    helps = result.errors.beats(MEAN) and result.errors.beats(HOLD_LAST)
    opening, _, rest = wording.verdict(result).partition("In the second half")
    notes = "".join(f'<p class="note">Note: {_text(note)}.</p>' for note in result.notes)
    agreement = _section("Agreement", "Actual across, predicted up.", charts.agreement(result))
    return f"""<article><h1>Backtest of {escape(result.target)}</h1>
<p class="verdict {"helps" if helps else "fails"}"><b>{_text(opening)}</b>In the second half{escape(rest)}</p>
{"".join(f"<p>{escape(line)}</p>" for line in wording.about_keys(result))}
<p class="lead">{escape(result.setting.description)} {escape(wording.columns(result))}</p>{notes}
{_effects(result)}{_misses(result)}{_keys(result)}
<div class="pair">{_errors(result)}{agreement}</div>
{_series(result)}{_error_over_time(result)}{_rules(result)}{_running_live(result)}</article>"""


def _text(text: str) -> str:
    return re.sub(r"`([a-z_]+)`", r"<code>\1</code>", escape(text))


def _section(heading: str, lead: str, *parts: str) -> str:
    return f'<section><h2>{escape(heading)}</h2><p class="lead">{_text(lead)}</p>{"".join(parts)}</section>'


def _table(heads: Iterable[str], rows: Sequence[Iterable[str]], shown: int, style: str = "named") -> str:
    """Rows past those `shown` fold away, except in print."""
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    lines = ["<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in rows]

    def table(lines: list[str]) -> str:
        return f'<table class="{style}"><thead><tr>{head}</tr></thead>{"".join(lines)}</table>'

    rest = lines[shown:]
    return table(
        lines[:shown]
    ) + f"<details><summary>{len(rest):,} more</summary>{table(rest)}</details>" * bool(rest)


def _effects(result: Assessment) -> str:
    if not result.effects:
        return ""
    used = [each.words() for each in result.effects if each.effect.is_used]
    unused = [each.name for each in result.effects if not each.effect.is_used]
    return _section(
        f"Which inputs matter{wording.whose_model(result)}",
        f"The gain is how far {result.target} settles for one unit more of the input. The response begins after the "
        "dead time, and is two thirds done one time constant later. This is what the history shows, which need not "
        "be the cause." if used else "The labels show no effect of any input.",
        _table(used[0], [words.values() for words in used], _INPUTS_SHOWN) if used else "",
        f'<p class="lead">Unused: {escape(", ".join(unused))}.</p>' * bool(unused),
    )  # fmt: skip


def _misses(result: Assessment) -> str:
    (misses, keys), setting, rows = charts.worst_misses(result), result.setting, []
    step = min(np.abs(misses["label"] - misses["value"]), default=0) / 20 or 1e-6
    for (row, time, value, _, label, _), key in zip(misses.tolist(), keys, strict=True):
        numbers = (spelled_to(number, step, abs(number)) for number in (label, value, label - value))
        when = charts.dated(result, time, "%Y-%m-%d %H:%M:%S") if setting.has_times else f"{row + 1:,.0f}"
        rows.append([*[key] * bool(setting.key), when.removesuffix(":00"), *numbers])
    heads = [
        *filter(None, [setting.key]),
        "Sampled" if setting.has_times else "Row",
        "Actual",
        "Predicted",
        "Miss",
    ]
    lead = "Of the values served after warming up. A wrong label looks like a miss too."
    return _section(
        "The worst misses",
        lead + f" Times are in {setting.zone}." * setting.has_times,
        _table(heads, rows, 10) if rows else "There were none.",
    )


def _errors(result: Assessment) -> str:
    findings, contenders = result.findings, result.errors.contenders
    longest = max(result.errors.late_rmse.values()) or 1.0
    lines = ["<tr><td></td><td></td>" + "".join(f"<th>{head}</th>" for head in wording.ERROR_HEADS) + "</tr>"]
    for name in contenders:
        numbers = wording.errors(result, name)
        bar = (
            f'<i class="{charts.style_of(result, name)}" style="width:{100 * numbers[0] / longest:.1f}%"></i>'
        )
        cells = "".join(f"<td>{figure(number)}</td>" for number in numbers)
        lines.append(f'<tr><th scope="row">{wording.title(name)}</th><td class="bar">{bar}</td>{cells}</tr>')
    facts = {
        "Labels scored": f"{result.errors.scored:,}, with a standard deviation of {figure(findings.label_deviation)}",
        "95% interval": "none" if findings.coverage is None else f"held {findings.coverage:.0%} of them",
        "All labels": wording.outcomes(result),
        "Values": wording.qualities(result),
    }
    return _section(
        "Errors",
        "Each label is compared with the value served for its row, before the label was known. The bars are the "
        "RMSE of the second half.",
        f'<table class="bars">{"".join(lines)}</table>',
        "<dl>" + "".join(f"<dt>{name}</dt><dd>{text}</dd>" for name, text in facts.items()) + "</dl>",
    )


def _keys(result: Assessment) -> str:
    if not (key_name := result.setting.key):
        return ""
    rows = []
    for key, found in result.findings.ranked():
        if scored := found.errors.scored:
            rmse = found.errors.late_rmse
            remarks = ", ".join(["loses"] * found.loses + ["drifting"] * found.is_drifting)
            rows.append(
                [
                    key,
                    f"{scored:,}",
                    *(figure(rmse[name]) for name in (result.kind, HOLD_LAST, MEAN)),
                    remarks,
                ]
            )
        else:
            rows.append([key, "0", "", "", "", "not scored"])
    return _section(
        f"Errors by {key_name}",
        "The RMSE of each one's second half. Those that lose to hold-last or to the mean come first.",
        _table((key_name, "Labels", "Model", "Hold-last", "Mean", ""), rows, _KEYS_SHOWN),
    )


def _series(result: Assessment) -> str:
    setting = result.setting
    scored = {key: found for key, found in result.findings.ranked() if found.errors.scored}
    largest = max(scored, key=lambda key: scored[key].errors.late_rmse[result.kind])
    furthest = [
        key for key in [max(scored, key=lambda key: abs(scored[key].drift))] if scored[key].is_drifting
    ]
    shown = dict.fromkeys([*islice(scored, _KEYS_CHARTED), largest, *furthest])
    losers = [key for key, found in scored.items() if found.loses and key not in shown]

    def chart(key: str) -> str:
        heading = f"<h3>{escape(f'{setting.key} {key}')}</h3>" * bool(setting.key)
        return heading + charts.series(result, scored[key], not setting.key)

    parts = list(map(chart, shown))
    if folded := losers[:_LOSERS_CHARTED]:
        count = f"{len(folded)} more" if folded == losers else f"The next {len(folded)} of {len(losers):,}"
        parts.append(f"<details><summary>{count} that lose</summary>{''.join(map(chart, folded))}</details>")
    return _section(
        "Predicted against actual" + ", for the worst" * bool(setting.key),
        f"{result.target} by {f'time, in {setting.zone}' if setting.has_times else 'row'}.",
        charts.legend([("model", "predicted"), ("band", "95% interval"), ("actual", "actual")]),
        *parts,
    )


def _error_over_time(result: Assessment) -> str:
    chart, labels = charts.error_over_time(result)
    whose = ", of all keys, by the row's number within its key" * bool(result.setting.key)
    return _section("Error over time", f"RMSE over each stretch of about {labels:,} labels{whose}.", chart)


def _rules(result: Assessment) -> str:
    if "fuzzy" not in result.errors.contenders:
        return ""
    model = result.model("fuzzy", result.shown_key)
    assert isinstance(model, FuzzyApproximator)
    rules = sorted(model.rules(result.target), key=lambda rule: -rule.share)
    rows = [[str(rule.number), f"{rule.share:.0%}", str(rule)] for rule in rules]
    return _section(
        f"Fuzzy rules{wording.whose_model(result)}",
        "As they stand after the last row. The share is of the rows in which a rule is the strongest.",
        _table(("Rule", "Share", ""), rows, _RULES_SHOWN, "rules"),
    )


def _running_live(result: Assessment) -> str:
    if not result.setting.as_toml:
        return ""
    key, saved = result.setting.key, result.saved_as
    lead = f"Set the flow's key to {key}, and add this step." if key else "Add this step to a flow."
    if saved:
        lead += f" It starts from {saved}, which this backtest wrote."
    elif result.step.is_shared or not key:
        lead += result.spelling(" It starts with nothing learned; `save` writes a model to start from.")
    step = escape(result.setting.as_toml(saved))
    return _section("Running it live", lead, f"<pre>[[flows.plant.steps]]\n{step}</pre>")
