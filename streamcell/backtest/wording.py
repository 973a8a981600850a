"""The sentences that the terminal and the report share."""

from streamcell.backtest.replay import HOLD_LAST, LINEAR, Replay
from streamcell.stream.durations import spelled
from streamcell.stream.errors import counted

TITLES = {
    "rbf": "Local RBF network",
    "fuzzy": "Fuzzy rules",
    LINEAR: "Linear model",
    HOLD_LAST: "Hold the last label",
}
_MOST_LISTED = 20
ERROR_HEADS = ("RMSE", "2nd half", "MAE")
_OUTCOMES = {
    "held": "held back as wild",
    "repeated": "repeats",
    "frozen": "not learned while frozen",
    "out_of_range": "out of range",
    "not_a_number": "not numbers",
    "unknown_key": "for keys without rows",
    "bad_input": "for rows with a bad input",
}


def figure(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:#.3g}".rstrip(".")


def errors(replay: Replay, contender: str) -> tuple[float, float, float]:
    findings = replay.findings
    return findings.rmse[contender], findings.late_rmse[contender], findings.mae[contender]


def setting(replay: Replay) -> str:
    plan, step, lab = replay.plan, replay.plan.step, replay.plan.lab
    derived = len(step.features) - len(step.inputs)
    inputs = counted(len(step.inputs), "input")
    inputs += f" and {derived} terms of their past" * bool(derived)
    arrival = f"{counted(plan.delay, 'row')} late" if plan.delay else "known just after their own row"
    if lab and lab.is_timed:
        arrival = "released when they arrived" if lab.delay is None else f"{spelled(lab.delay)} late"
    source = f" from {lab.table.path.name}," if lab else ""
    rows = f"{replay.reading.rows:,} rows of {plan.table.path.name}"
    models = f", one model for each {plan.key}" if plan.key else ""
    return f"{plan.target} from {inputs}: {rows}{models}, labels{source} {arrival}."


def columns(replay: Replay) -> str:
    def listed(names: list[str]) -> str:
        return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (
            len(names) > _MOST_LISTED
        )

    left_out = replay.plan.left_out
    return (
        f"Inputs: {listed(replay.plan.step.inputs)}."
        + f" Left out as text, empty or unnamed: {listed(left_out)}." * bool(left_out)
    )


def verdict(replay: Replay) -> str:
    rmse = replay.findings.rmse
    own = rmse[replay.plan.kind]

    def beside(other: float) -> str:
        if abs(own - other) <= 0.005 * other:
            return "the same as"
        if own > 2 * other:
            return f"{figure(own / other)} times" if other else "above"
        return f"{abs(own / other - 1):.0%} {'below' if own < other else 'above'}"

    hold_last, linear = beside(rmse[HOLD_LAST]), beside(rmse[LINEAR])
    overall = f"The model's error is {hold_last} hold-last's, and {linear} a linear model's."
    if not replay.plan.key:
        return overall
    wins = sum(found.rmse < found.hold_last_rmse for found in replay.keys.values())
    return f"{overall} It beats hold-last for {wins:,} of {len(replay.keys):,} keys."


def outcomes(replay: Replay) -> str:
    return ", ".join(f"{count:,} {_OUTCOMES.get(name, name)}" for name, count in replay.labels.items())
