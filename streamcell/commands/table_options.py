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


def column_names(text: str, columns: list[str]) -> list[str]:
    """A column's own name may hold commas, as "Flow, m3/h" does."""
    parts, names = text.split(","), []
    while parts:
        count = next((n for n in range(len(parts), 1, -1) if ",".join(parts[:n]).strip() in columns), 1)
        names.append(",".join(parts[:count]).strip())
        del parts[:count]
    return list(filter(None, names))
