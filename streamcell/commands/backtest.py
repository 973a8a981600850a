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

_FILE_SETTINGS = ("decimal", "encoding", "sheet", "separator", "header_row")
_TIME_OPTIONS = {
    "unit": "--time-unit",
    "format": "--time-format",
    "day_first": "--day-first or --month-first",
}
_LAB_OPTIONS = _TIME_OPTIONS | {
    "unit": "--lab-time-unit",
    "format": "--lab-time-format",
    **{name: f"--lab-{name.replace('_', '-')}" for name in _FILE_SETTINGS},
}
# A pipeline has settings of its own for these.
_OF_TABLES = {
    "target", "inputs", "delay", "key", "share", "kind", "dynamics", "categories", "gains", "input_range",
    "output_range", "lags", "averages", "changes", "lab_delay", "label_id", "tolerance", "dead_time", "window",
    "max_wait", "label_range", "repeats", "new_if", "new_if_changed", "freeze_if", "missing",
}  # fmt: skip


def _column(help: str) -> Any:
    return Option(help=help, metavar="COLUMN")


def _duration(help: str) -> Any:
    return Option(help=help, metavar="DURATION")


@naming_options(**_TIME_OPTIONS)
def backtest(
    context: typer.Context,
    table: Annotated[
        Path,
        typer.Argument(
            help="The samples (CSV, TSV, xlsx, Parquet or JSON Lines), or a pipeline's TOML file."
        ),
    ],
    target: Annotated[str | None, _column("What to predict. A table needs it.")] = None,
    inputs: Annotated[str | None, Option(help="Default: the other numeric columns.", metavar="A,B")] = None,
    delay: Annotated[int, Option(help="Labels come this many rows late.", min=0, max=1_000_000)] = 0,
    key: Annotated[str | None, _column("One model for each of its values, such as a unit.")] = None,
    share: Annotated[
        bool, Option("--share", help="With --key: one model for all, and an offset for each.")
    ] = False,
    kind: Annotated[Literal["rbf", "fuzzy"], Option("--type", help="The model.")] = "rbf",
    dynamics: Annotated[
        Literal["auto", "off"] | None,
        Option(help="Whether to find dead times and time constants. Default: auto."),
    ] = None,
    categories: Annotated[str | None, Option(help="Inputs whose values are names.", metavar="A,B")] = None,
    gains: Annotated[
        list[str] | None,
        Option(help="An input's gain: A=+, A=- or A=LOW,HIGH. May be repeated.", metavar="A=+"),
    ] = None,
    input_range: Annotated[
        list[str] | None, Option(help="Other values are suspect. May be repeated.", metavar="A=LOW,HIGH")
    ] = None,
    output_range: Annotated[
        str | None, Option(help="Keep the value within this.", metavar="LOW,HIGH")
    ] = None,
    lags: Annotated[
        str | None, Option(help="Also use each input as it was so many rows ago.", metavar="2,5")
    ] = None,
    averages: Annotated[str | None, Option(help="Also use means over so many rows.", metavar="10,60")] = None,
    changes: Annotated[str | None, Option(help="Also use changes over so many rows.", metavar="1,4")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report.")] = None,
    save: Annotated[Path | None, Option(help="Write the model, for a live step to start from.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as one JSON object.")] = False,
    overwrite: Overwrite = False,
    flow: Annotated[str | None, Option(help="Of a pipeline: only this flow.")] = None,
    step: Annotated[str | None, Option(help="Of a pipeline: score only this model step.")] = None,
    source: Annotated[Path | None, Option(help="Of a pipeline: a file in place of its topic.")] = None,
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
    lab_separator: Annotated[str | None, Option(help="As --separator, for the lab sheet.")] = None,
    lab_header_row: Annotated[int | None, Option(help="As --header-row, for the lab sheet.")] = None,
    missing: Missing = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    separator: Separator = None,
    header_row: HeaderRow = None,
) -> None:
    """Replay a table or a pipeline, to see whether a model would have helped.

    The rows come as a live flow would have met them. The model is compared with hold-last, the running mean and a
    linear model. A pipeline's sinks and state are left alone.
    """
    from streamcell.backtesting import terminal
    from streamcell.backtesting.lab import Lab
    from streamcell.backtesting.plan import Plan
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
        check_output(output, overwrite, [table, labels, source, save if output is report else None])
    outputs = terminal.Outputs(report, save, as_json)
    if not time and (clock or time_unit or time_format):
        raise InputError("--clock, --time-unit and --time-format describe the rows' times; add --time COLUMN")
    row_time = time_field(time, clock=clock, unit=time_unit, format=time_format)
    form = {"zone": lab_zone or zone, "unit": lab_time_unit, "format": lab_time_format}
    with naming_options(**_LAB_OPTIONS):
        lab_times = time_field(sampled, **form), time_field(arrived, **form)
    saved_as = {name: context.params[name] for name in _FILE_SETTINGS}
    lab_saved_as = {name: context.params[f"lab_{name}"] for name in _FILE_SETTINGS}
    if table.suffix.lower() == ".toml":
        from streamcell.backtesting.pipelines import StandIns
        from streamcell.connectors.files.source import FileSource

        for option in context.command.params:
            if option.name in _OF_TABLES and context.params[option.name] not in (option.default, ()):
                raise InputError(
                    f"{option.opts[0]} is for a table; a pipeline takes its settings from {table}"
                )
        stand_ins = StandIns(
            FileSource(path=source, **saved_as) if source else None,
            row_time,
            FileSource(path=labels, **lab_saved_as) if labels else None,
            *lab_times,
            TimeField(field="time", zone=zone).tzinfo,
        )
        terminal.show_pipeline(table, flow, step, stand_ins, outputs)
        return

    if target is None:
        context.fail("Missing option '--target'")
    if flow or step or source:
        raise InputError("--flow, --step and --source are for a pipeline's TOML file")
    if not labels and (sampled or arrived or lab_delay or label_id):
        raise InputError("--sampled, --arrived, --lab-delay and --id describe a lab sheet; add --labels FILE")
    if save and key and not share:
        raise InputError(
            "--save writes one model, and --key makes many; add --share, or leave one of them out"
        )
    samples = Table(table, missing=missing, **saved_as)
    lab = None
    if labels:
        try:
            waited = None if lab_delay is None else duration_of(lab_delay)
        except InputError as error:
            raise InputError(f"--lab-delay: {error}") from None
        with naming_options(**_LAB_OPTIONS):
            results = Table(labels, missing=missing, **lab_saved_as)
            lab = Lab(results, target, label_id, key, *lab_times, waited)
    settings = {
        "share": share or None,
        "dynamics": dynamics,
        "categories": None if categories is None else column_names(categories, samples.columns),
        "gains": _by_input(gains, "--gains", ("+", "-")),
        "input_range": _by_input(input_range, "--input-range"),
        "output_range": _numbers(output_range, float, "--output-range"),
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
        row_time,
        lab,
        {name: value for name, value in settings.items() if value is not None},
    )
    terminal.show_table(plan, outputs)


def _by_input(given: list[str] | None, option: str, words: tuple[str, ...] = ()) -> dict[str, Any] | None:
    table: dict[str, Any] = {}
    for text in given or ():
        name, _, value = text.rpartition("=")
        if not name or name in table:
            raise InputError(f"{option} must name each input once, as in flow=0,200")
        table[name] = value if value in words else _numbers(value, float, option)
    return table or None


def _numbers(text: str | None, kind: type, option: str) -> list[Any] | None:
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"{option} must be {'whole ' * (kind is int)}numbers with commas between them"
        ) from None
