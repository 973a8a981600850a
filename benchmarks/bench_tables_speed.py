"""Reading and writing tables, beside pandas."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import best_times, print_table
from streamcell.connectors.files.csv_text import row_lines
from streamcell.connectors.tables import Table
from streamcell.stream.times import TimeField

ROWS, COLUMNS = 100_000, 11


def run(data: Path) -> None:
    names = [f"x{column}" for column in range(COLUMNS)]
    exact = pd.DataFrame(np.random.default_rng(0).normal(500, 100, (ROWS, COLUMNS)), columns=names)
    short = exact.round(2)
    times = pd.date_range("2024-01-01", periods=ROWS, freq="min", tz="UTC").strftime("%Y-%m-%dT%H:%M:%SZ")
    gaps = short.mask(np.random.default_rng(1).random(short.shape) < 0.1).assign(time=times)[["time", *names]]
    results = []

    def compare(what: str, rows: int, ours, theirs) -> None:
        own, peer = best_times(ours, theirs, rounds=5)
        results.append((what, 1e6 * own / rows, 1e6 * peer / rows, peer / own))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        read_csv = partial(pd.read_csv, path)

        def numbers() -> None:
            Table(path).read_numbers(names)

        def records() -> list:
            return [piece.records() for piece in Table(path).pieces()]

        def instants() -> list:
            return [piece.times(TimeField(field="time", zone="UTC")) for piece in Table(path).pieces()]

        def both() -> list:
            table = Table(path)
            time = table.time_field(TimeField(field="time"))
            return [(piece.numbers(names), piece.times(time)) for piece in table.pieces()]

        for what, frame in (("5 digits", short), ("17 digits", exact)):
            frame.assign(time=times)[["time", *names]].to_csv(path, index=False)
            compare(f"numbers and ISO times, {what}", ROWS, both, partial(read_csv, parse_dates=["time"]))
        exact.to_csv(path, index=False)
        compare("numbers, 17 digits", ROWS, numbers, read_csv)
        short.to_csv(path, index=False)
        compare("numbers, 5 digits", ROWS, numbers, read_csv)
        compare("records", ROWS, records, lambda: read_csv().to_dict("records"))
        gaps.to_csv(path, index=False, sep=";", decimal=",")
        compare("numbers, decimal commas and gaps", ROWS, numbers, partial(read_csv, sep=";", decimal=","))
        compare("times", ROWS, instants, partial(read_csv, sep=";", usecols=["time"], parse_dates=["time"]))
        form = "%d.%m.%Y %H:%M"
        gaps.assign(time=pd.to_datetime(times).strftime(form)).to_csv(path, index=False, sep=";")
        peer = partial(read_csv, sep=";", usecols=["time"], parse_dates=["time"], date_format=form)
        compare("times as 01.03.2024 13:45", ROWS, instants, peer)
        short.to_json(path, orient="records", lines=True)
        compare(
            "numbers, JSON Lines", ROWS, numbers, partial(pd.read_json, path, lines=True, precise_float=True)
        )
        short.to_parquet(path)
        compare("numbers, Parquet", ROWS, numbers, partial(pd.read_parquet, path))
        some, path = short[: ROWS // 10], path.with_suffix(".xlsx")
        some.to_excel(path, index=False, engine="xlsxwriter")
        compare("numbers, xlsx", len(some), numbers, partial(pd.read_excel, path, engine="calamine"))
        rows = some.assign(time=times[: len(some)], quality="good").to_dict("records")
        compare(
            "writing CSV",
            len(rows),
            partial(row_lines, rows, list(rows[0])),
            lambda: pd.DataFrame(rows).to_csv(),
        )
    header = ["task", "streamcell, µs a row", "pandas, µs a row", "speed against pandas"]
    print_table(f"Tables of {COLUMNS} numbers a row", header, results)
