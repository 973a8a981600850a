"""A sheet of an xlsx workbook."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from datetime import date, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from streamcell.connectors.tables.cells import Mark, trimmed
from streamcell.connectors.tables.grid import Grid, GridPiece
from streamcell.connectors.tables.layout import HEAD_ROWS, Kind, Layout, Row, find_layout
from streamcell.stream.errors import InputError

MOST_CELLS = 26_000_000
LARGEST_UNPACKED = 2**30
_PIECE_CELLS = 16_384
_ADDRESS = re.compile(rb"""r=["']([A-Za-z]{1,9})([0-9]{1,12})["']""")
# Up to Z999999, a sheet is within the limit.
_FAR_ADDRESS = re.compile(rb"""r=["'][A-Za-z](?:[A-Za-z]{1,8}[0-9]|[0-9]{7})""")


class Workbook(Grid):
    def __init__(self, path: Path, sheet: str | None, decimal: Mark | None, header_row: int | None) -> None:
        try:
            _check_size(path)
            # By its content, whatever the file is called.
            with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
                self._sheet, layout = _choose(book, sheet, header_row)
        except (CalamineError, zipfile.BadZipFile, zlib.error, NotImplementedError, EOFError) as error:
            raise InputError(
                f"it is not a readable xlsx workbook ({error}); save it again, or as CSV"
            ) from None
        super().__init__(path.name, layout, decimal, doubts_points=False)

    def pieces(self) -> Iterator[GridPiece]:
        rows = _filled_rows(self._sheet, self.layout.first_line)
        while block := list(islice(rows, max(1, _PIECE_CELLS // self.layout.width))):
            progress = min(1.0, block[-1].line / max(1, self._sheet.total_height))
            cells = list(zip(*(row.cells for row in block), strict=True))
            if self.are_all_data(cells):
                yield GridPiece(self, cells, [row.line for row in block], {}, progress)
            else:
                yield from self.gather(block, progress)

    def values(self, cells: Sequence[Any], place: int) -> list[Any]:
        if set(map(type, cells)) == {float}:
            return [_value(cell) if cell.is_integer() else cell for cell in cells]
        texts = [cell for cell in cells if type(cell) is str]
        read = iter(super().values(texts, place) if texts else ())
        return [next(read) if type(cell) is str else _value(cell) for cell in cells]


def _value(cell: Any) -> Any:
    if type(cell) is float:
        # A sheet keeps whole numbers as floats.
        return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    return cell.value if isinstance(cell, CellError) else cell


def _choose(
    book: CalamineWorkbook, wanted: str | None, header_row: int | None
) -> tuple[CalamineSheet, Layout]:
    """The named sheet, or else the first visible one with a table of numbers, past any cover or notes."""
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if wanted is None:
        names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    elif not (names := [s.name for s in sheets if trimmed(s.name).casefold() == trimmed(wanted).casefold()]):
        raise InputError(f"it has no sheet {wanted!r}, only {', '.join(sheet.name for sheet in sheets)}")
    fallback = None
    for name in names:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        rows = (row for row in _filled_rows(sheet) if any(trimmed(str(cell)) for cell in row.cells))
        if not (head := list(islice(rows, HEAD_ROWS))):
            continue
        texts = [Row(row.line, [str(_value(cell)) for cell in row.cells]) for row in head]
        layout = find_layout(texts, header_row)
        # A cell that the sheet holds as a number says nothing of the decimal mark in those typed as text.
        layout.head = head[len(head) - len(layout.head) :]
        if len(layout.places) > 1 and len(layout.head) > 1 and Kind.NUMBER in layout.kinds.values():
            return sheet, layout
        fallback = fallback or (sheet, layout)
    if not fallback:
        raise InputError("it is empty")
    return fallback


def _filled_rows(sheet: CalamineSheet, first_line: int = 1) -> Iterator[Row]:
    """One stray cell can put a million empty rows into a sheet."""
    if sheet.start is not None:
        rows: Iterator[list[Any]] = islice(sheet.iter_rows(preserve_errors=True), first_line - 1, None)
        for line, cells in enumerate(rows, first_line):
            if cells[0] != "" or cells.count("") < len(cells):
                yield Row(line, cells)


def _check_size(path: Path) -> None:
    """A sheet is held in memory as one rectangle, so a small file can ask for more than the machine has."""
    with zipfile.ZipFile(path) as archive:
        if (size := sum(part.file_size for part in archive.infolist())) > LARGEST_UNPACKED:
            raise InputError(
                f"it unpacks to {size:,} bytes, and the limit is {LARGEST_UNPACKED:,}; save it as CSV"
            )
        for part in archive.infolist():
            if "sheet" in part.filename.lower() and any(map(_FAR_ADDRESS.search, _unpacked(archive, part))):
                _check_span(_unpacked(archive, part))


def _unpacked(archive: zipfile.ZipFile, part: zipfile.ZipInfo) -> Iterator[bytes]:
    """Blocks overlap, so that no address is cut in two."""
    with archive.open(part) as file:
        last = b""
        while data := file.read(2**20):
            yield last[-64:] + data
            last = data


def _check_span(sheet: Iterator[bytes]) -> None:
    width = height = 0
    for data in sheet:
        if addresses := _ADDRESS.findall(data):
            letters, digits = zip(*addresses, strict=True)
            width = max(width, *map(_column_number, set(letters)))
            height = max(height, *map(int, set(digits)))
        if width * height > MOST_CELLS:
            raise InputError(
                f"a sheet spans {height:,} rows by {width:,} columns, and the limit is {MOST_CELLS:,} cells; "
                "clear any stray cells, or save it as CSV"
            )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters.upper())))
