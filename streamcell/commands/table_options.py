"""Options of every command that reads a table. Each goes to `Table` under its own name."""

from typing import Annotated

import typer

Missing = Annotated[
    list[float] | None, typer.Option(help="A number that stands for no value, such as -200. May be repeated.")
]
Decimal = Annotated[
    str | None, typer.Option(help='The decimal mark, "." or ",", if the numbers leave it open.')
]
Encoding = Annotated[
    str | None, typer.Option(help="The file's encoding, such as cp1252, if it is not Unicode.")
]
Sheet = Annotated[str | None, typer.Option(help="The workbook's sheet. Default: the first with a table.")]
Separator = Annotated[str | None, typer.Option(help='One character, "tab" or "space". Default: detected.')]
HeaderRow = Annotated[
    int | None, typer.Option(help="The line with the column names, from 1; 0 for none. Default: detected.")
]
