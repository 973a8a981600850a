"""`streamcell backtest`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from streamcell.commands.options import Overwrite, check_output, naming_options
from streamcell.commands.table_options import (
    Decimal,
    Encoding,
    HeaderRow,
    Missing,
    Separator,
    Sheet,
    column_names,
)
from streamcell.stream.errors import InputError

_TIME_OPTIONS = {
    "unit": "--time-unit",
    "format": "--time-format",
    "day_first": "--day-first or --month-first",
}
_LAB_OPTIONS = _TIME_OPTIONS | {
    "unit": "--lab-time-unit",
    "format": "--lab-time-format",
    **{name: f"--lab-{name}" for name in ("sheet", "decimal", "encoding")},
}


def _column(help: str) -> Any:
    return Option(help=help, metavar="COLUMN")


def _duration(help: str) -> Any:
    return Option(help=help, metavar="DURATION")


@naming_options(**_TIME_OPTIONS)
def backtest(
    table: Annotated[
        Path, typer.Argument(help="The samples, in order of time: CSV, TSV, xlsx or JSON Lines.")
    ],
    target: Annotated[str, _column("What to predict.")],
    inputs: Annotated[str | None, Option(help="Default: the other numeric columns.", metavar="A,B")] = None,
    delay: Annotated[int, Option(help="Labels come this many rows late.", min=0, max=1_000_000)] = 0,
    key: Annotated[str | None, _column("One model for each of its values, such as a unit.")] = None,
    kind: Annotated[Literal["rbf", "fuzzy"], Option("--type", help="The model.")] = "rbf",
    lags: Annotated[
        str | None, Option(help="Also use each input as it was so many rows ago.", metavar="2,5")
    ] = None,
    averages: Annotated[str | None, Option(help="Also use means over so many rows.", metavar="10,60")] = None,
    changes: Annotated[str | None, Option(help="Also use changes over so many rows.", metavar="1,4")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report.")] = None,
    save: Annotated[Path | None, Option(help="Write the model, for a live step to start from.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as one JSON object.")] = False,
    overwrite: Overwrite = False,
    labels: Annotated[Path | None, Option(help="A lab sheet that holds the target.")] = None,
    sampled: Annotated[str | None, _column("In the lab sheet: when each sample was taken.")] = None,
    arrived: Annotated[str | None, _column("In the lab sheet: when each result became known.")] = None,
    lab_delay: Annotated[str | None, _duration("Results became known this long after sampling.")] = None,
    label_id: Annotated[
        str | None, Option("--id", help="Join by this column of both.", metavar="COLUMN")
    ] = None,
    tolerance: Annotated[str | None, _duration("How far from a label its row may be. Default: 5m.")] = None,
    dead_time: Annotated[str | None, _duration("A label describes the inputs this long before it.")] = None,
    window: Annotated[str | None, _duration("A label is an average over this long.")] = None,
    max_wait: Annotated[str | None, _duration("How long a row waits for its label. Default: 3d.")] = None,
    label_range: Annotated[str | None, Option(help="Ignore other labels.", metavar="LOW,HIGH")] = None,
    repeats: Annotated[
        Literal["auto", "learn", "skip"] | None, Option(help="For a label equal to the row before's.")
    ] = None,
    new_if: Annotated[str | None, _column("A row's label is new where this is true.")] = None,
    new_if_changed: Annotated[str | None, _column("A row's label is new where this changes.")] = None,
    freeze_if: Annotated[str | None, _column("Learn nothing while this is true.")] = None,
    time: Annotated[str | None, _column("Each row's time.")] = None,
    clock: Annotated[str | None, _column("The time of day, where --time has only the date.")] = None,
    zone: Annotated[
        str | None, Option(help="Where times without an offset are local: Europe/Berlin.")
    ] = None,
    lab_zone: Annotated[str | None, Option(help="The lab sheet's zone, if it is another.")] = None,
    day_first: Annotated[bool | None, Option("--day-first/--month-first", help="For 01/02/2024.")] = None,
    time_unit: Annotated[str | None, Option(help="Of numeric times: s, ms, us, ns or spreadsheet.")] = None,
    time_format: Annotated[str | None, Option(help="As for strptime.")] = None,
    lab_time_unit: Annotated[str | None, Option(help="As --time-unit, for the lab sheet.")] = None,
    lab_time_format: Annotated[str | None, Option(help="As --time-format, for the lab sheet.")] = None,
    lab_sheet: Annotated[str | None, Option(help="The lab workbook's sheet.")] = None,
    lab_decimal: Annotated[str | None, Option(help="As --decimal, for the lab sheet.")] = None,
    lab_encoding: Annotated[str | None, Option(help="As --encoding, for the lab sheet.")] = None,
    missing: Missing = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    separator: Separator = None,
    header_row: HeaderRow = None,
) -> None:
    """Replay a table, to see whether a model would have helped.

    The rows come as a live step would have met them, and the model is compared with hold-last and a linear one.
    """
    from streamcell.backtest.lab import Lab
    from streamcell.backtest.plan import Plan
    from streamcell.backtest.terminal import run_in_terminal
    from streamcell.connectors.tables import Table
    from streamcell.stream.durations import duration_of
    from streamcell.stream.times import TimeField

    def time_field(name: str | None, **own: Any) -> TimeField | None:
        given: dict[str, Any] = {
            "field": name,
            "zone": zone,
            "day_first": None if own["format"] else day_first,
        } | own
        return TimeField(**given) if name else None

    for output in filter(None, (report, save)):
        check_output(output, overwrite, [table, labels, save if output is report else None])
    if not labels and (sampled or arrived or lab_delay or label_id):
        raise InputError("--sampled, --arrived, --lab-delay and --id describe a lab sheet; add --labels FILE")
    if not time and (clock or time_unit or time_format):
        raise InputError("--clock, --time-unit and --time-format describe the rows' times; add --time COLUMN")
    if save and key:
        raise InputError("--save writes one model, and --key makes many; leave one of them out")
    samples = Table(
        table, missing=missing, decimal=decimal, encoding=encoding, sheet=sheet, separator=separator,
        header_row=header_row,
    )  # fmt: skip
    lab = None
    if labels:
        try:
            waited = None if lab_delay is None else duration_of(lab_delay)
        except InputError as error:
            raise InputError(f"--lab-delay: {error}") from None
        form = {"zone": lab_zone or zone, "unit": lab_time_unit, "format": lab_time_format}
        with naming_options(**_LAB_OPTIONS):
            results = Table(
                labels, missing=missing, decimal=lab_decimal, encoding=lab_encoding, sheet=lab_sheet
            )
            lab = Lab(
                results,
                target,
                label_id,
                key,
                time_field(sampled, **form),
                time_field(arrived, **form),
                waited,
            )
    settings = {
        "lags": _numbers(lags, int, "--lags"),
        "averages": _numbers(averages, int, "--averages"),
        "changes": _numbers(changes, int, "--changes"),
        "tolerance": tolerance,
        "dead_time": dead_time,
        "window": window,
        "max_wait": max_wait,
        "label_range": _numbers(label_range, float, "--label-range"),
        "repeats": repeats,
        "new_if": new_if,
        "new_if_changed": new_if_changed,
        "freeze_if": freeze_if,
    }
    plan = Plan(
        samples,
        target,
        None if inputs is None else column_names(inputs, samples.columns),
        kind,
        delay,
        key,
        time_field(time, clock=clock, unit=time_unit, format=time_format),
        lab,
        {name: value for name, value in settings.items() if value is not None},
    )
    run_in_terminal(plan, report, save, as_json)


def _numbers(text: str | None, kind: type, option: str) -> list[Any] | None:
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"{option} must be {'whole ' * (kind is int)}numbers with commas between them"
        ) from None
