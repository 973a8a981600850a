"""`streamcell train fuzzy`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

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


@naming_options()
def train_fuzzy(
    table: Annotated[Path, Argument(help="A CSV, TSV, xlsx, Parquet or JSON Lines file.")],
    target: Annotated[str, Option(help="The column to estimate.")],
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")],
    inputs: Annotated[str | None, Option(help="Default: the other numeric columns.", metavar="A,B")] = None,
    method: Annotated[
        Literal["tuned", "net2", "hlm"], Option(help="Tuned rules, or a published method.")
    ] = "tuned",
    max_rules: Annotated[int, Option(help="The most rules; for hlm, the most planes.")] = 32,
    latent: Annotated[
        bool,
        Option("--latent", help="Also train NET1, which decides from the inputs and the virtual feature."),
    ] = False,
    classify: Annotated[
        bool | None,
        Option("--classes/--numbers", help="What NET1's target holds. Default: judged by its values."),
    ] = None,
    eps: Annotated[float, Option(help="For net2: the tolerance, as a share of the target's range.")] = 0.05,
    membership: Annotated[
        Literal["gaussian", "triangle", "rectangle"], Option(help="For net2.")
    ] = "gaussian",
    planes: Annotated[int | None, Option(help="For hlm. Default: chosen on validation rows.")] = None,
    cutting: Annotated[Literal["cshl", "arc"], Option(help="For hlm.")] = "cshl",
    fusion: Annotated[bool, Option(help="For hlm: join boxes of one plane.")] = True,
    blend: Annotated[
        bool | None, Option("--blend/--winner", help="For hlm. Default: chosen on validation rows.")
    ] = None,
    overwrite: Overwrite = False,
    missing: Missing = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    sheet: Sheet = None,
    separator: Separator = None,
    header_row: HeaderRow = None,
) -> None:
    """Train a soft sensor on a table, print its rules and held-out error, and save it."""
    check_output(output, overwrite, [table])

    from streamcell.connectors.tables import Table
    from streamcell.fuzzy_training import train_in_terminal
    from streamcell.operators.fuzzy.model import FuzzyApproximator

    model = FuzzyApproximator(
        method, max_rules=max_rules, eps=eps, membership=membership, planes=planes, cutting=cutting,
        fusion=fusion, blend=blend, latent=latent or bool(classify), classify=classify,
    )  # fmt: skip
    rows = Table(
        table, missing=missing, decimal=decimal, encoding=encoding, sheet=sheet, separator=separator,
        header_row=header_row,
    )  # fmt: skip
    report = train_in_terminal(
        model, rows, target, None if inputs is None else column_names(inputs, rows.columns)
    )
    check_output(output, overwrite, [table])
    model.save(output)
    print(f"{report}\nSaved {output}.")
