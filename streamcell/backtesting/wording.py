"""The sentences that the terminal and the report share."""

from collections.abc import Sequence

from streamcell.backtesting.assessment import Assessment
from streamcell.backtesting.findings import HOLD_LAST, LINEAR, MEAN

_TITLES = {
    "rbf": "Local RBF network",
    "fuzzy": "Fuzzy rules",
    LINEAR: "Linear model",
    HOLD_LAST: "Hold the last label",
    MEAN: "Running mean",
}
ERROR_HEADS = ("2nd half", "RMSE", "MAE")
_MOST_LISTED, _MOST_KEYS_NAMED = 20, 5
_OUTCOMES = {
    "held": "held back as wild",
    "repeated": "repeats",
    "frozen": "not learned while frozen",
    "suspect": "not trusted",
    "out_of_range": "out of range",
    "not_a_number": "not numbers",
    "unknown_key": "for keys without rows",
    "bad_input": "for rows with a bad input",
}


def title(contender: str) -> str:
    return _TITLES.get(contender, "Your model")


def figure(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:#.3g}".rstrip(".")


def listed(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def errors(result: Assessment, contender: str) -> tuple[float, float, float]:
    return result.errors.late_rmse[contender], result.errors.rmse[contender], result.errors.mae[contender]


def columns(result: Assessment) -> str:
    left_out = result.setting.left_out
    return (
        f"Inputs: {listed(result.step.inputs)}."
        + f" Left out as text, empty or unnamed: {listed(left_out)}." * bool(left_out)
    )


def verdict(result: Assessment) -> str:
    """From the second half of the labels, which is what to expect live."""
    rmse = result.errors.late_rmse
    own = rmse[result.kind]

    def beside(rival: str) -> str:
        if abs(own - (other := rmse[rival])) <= 0.005 * other:
            return "the same as"
        if own > 2 * other:
            return f"{figure(own / other)} times" if other else "above"
        return f"{min(abs(own / other - 1), 0.99):.0%} {'below' if own < other else 'above'}"

    if result.is_swamped:
        advice = result.spelling("correct them, or set `label_range`")
        opening = f"Wild labels make up nearly all the errors, so there is no verdict: {advice}. "
    elif result.knows_nothing:
        opening = (
            f"The model knows nothing of use about {result.target}: the mean of the labels does as well. "
        )
    elif not result.errors.beats(HOLD_LAST):
        opening = f"The model adds nothing of use: holding the last value of {result.target} does as well. "
    elif result.errors.beats(LINEAR):
        opening = "The model helps. "
    elif rmse[LINEAR] < 0.97 * own:
        opening = "The model helps, but a linear one does better. "
    else:
        opening = "The model helps, and so would a linear one. "
    return (
        f"{opening}In the second half, its error is {beside(HOLD_LAST)} hold-last's, {beside(MEAN)} the running "
        f"mean's, and {beside(LINEAR)} a linear model's."
    )


def about_keys(result: Assessment) -> list[str]:
    if not result.setting.key:
        return []
    ranked = result.findings.ranked()
    scored = [key for key, found in ranked if found.errors.scored]
    losers = [key for key, found in ranked if found.errors.scored and found.loses]
    drifting = sorted((item for item in ranked if item[1].is_drifting), key=lambda item: -abs(item[1].drift))
    lines = [f"It beats hold-last and the mean for {len(scored) - len(losers):,} of {len(scored):,} keys."]
    for names, opening in (
        (losers, "It loses for"),
        ([key for key, _ in drifting], "Drifting at the end:"),
        ([key for key, found in ranked if not found.errors.scored], "No label could be scored for"),
    ):
        if names:
            lines.append(f"{opening} {listed(names, _MOST_KEYS_NAMED)}.")
    return lines


def outcomes(result: Assessment) -> str:
    return ", ".join(f"{count:,} {_OUTCOMES.get(name, name)}" for name, count in result.labels.items())


def qualities(result: Assessment) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in result.meter.qualities.items() if count)


def whose_model(result: Assessment) -> str:
    is_one_of_many = result.setting.key and not result.step.is_shared
    return f", for {result.setting.key} {result.shown_key}" if is_one_of_many else ""


def unused_inputs(result: Assessment) -> str:
    names = [each.name for each in result.effects if not each.effect.is_used]
    return f"Unused: {listed(names)}." if names else ""


def figures(result: Assessment) -> list[str]:
    """As lines of text."""
    rows = [["", *ERROR_HEADS]]
    rows += [[title(name), *map(figure, errors(result, name))] for name in result.errors.contenders]
    lines = [result.setting.description, columns(result), "", *_aligned(rows), ""]
    lines += [
        verdict(result),
        *about_keys(result),
        f"Labels: {outcomes(result)}.",
        f"Values: {qualities(result)}.",
    ]
    if (coverage := result.findings.coverage) is not None:
        lines.append(f"The 95% interval held {coverage:.0%} of the {result.errors.scored:,} labels scored.")
    if used := [each.words() for each in result.effects if each.effect.is_used]:
        lines += ["", f"What the model found{whose_model(result)}:", ""]
        lines += _aligned([list(used[0]), *(list(words.values()) for words in used[:_MOST_LISTED])])
        lines += [f"and {len(used) - _MOST_LISTED:,} more"] * (len(used) > _MOST_LISTED)
    lines += filter(None, [unused_inputs(result)])
    notes = [f"Note: {note}." for note in result.notes]
    # Column names are a file's own text, and may hold a terminal's control codes.
    return [
        "".join(c if c.isprintable() else "?" for c in line) for line in lines + [""] * bool(notes) + notes
    ]


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        row[0].ljust(first)
        + "".join(cell.rjust(width + 4) for cell, width in zip(row[1:], widths, strict=True))
        for row in rows
    ]
