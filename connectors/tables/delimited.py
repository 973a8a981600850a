"""CSV, TSV and other text with separated cells."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice

from streamcell.connectors.tables.cells import Mark, marks_of, trimmed
from streamcell.connectors.tables.grid import Columns, Grid, GridPiece
from streamcell.connectors.tables.layout import HEAD_ROWS, Row, find_layout
from streamcell.connectors.tables.piece import LONGEST_ROW
from streamcell.connectors.tables.plain import PlainLines
from streamcell.connectors.tables.text import TextFile, in_pieces
from streamcell.stream.errors import InputError

LONGEST_CELL = 2**17
"""The limit of Python's CSV reader."""
LARGE_FILE = 2**21
"""A smaller file is read before Polars is imported."""

_PIECES_AT_ONCE = 16
_SEPARATORS = [",", ";", "\t", "|"]
_UNDECODED = re.compile("[\udc80-\udcff]")
_BINARY = re.compile("[\0-\x08\x0e-\x1a]")


class Delimited(Grid):
    def __init__(
        self, text: TextFile, separator: str | None, decimal: Mark | None, header_row: int | None
    ) -> None:
        self._text = text
        self._width: int | None = None
        with text.open() as file:
            lines = _lines(start := file.read(LONGEST_ROW // 16))
            if sum(bool(line.strip(',;\t|" \r\n')) for line in lines) < 2 * HEAD_ROWS:
                lines = _lines(start := start + file.read(LONGEST_ROW - len(start)))
            if file.read(1):
                lines.pop()
                if not lines:
                    raise InputError(f"its first line is longer than the limit of {LONGEST_ROW:,} characters")
        if len(_BINARY.findall(start, 0, 1000)) > len(start[:1000]) / 20 or (
            len(_UNDECODED.findall(start, 0, 1000)) > 100 and _BINARY.search(start, 0, 1000)
        ):
            raise InputError("it is not text; save it as CSV or xlsx")
        if lines and (declared := re.fullmatch(r'"?sep=([\t -~])"?[,;]*\s*', lines[0], re.I)):
            separator, lines[0] = separator or declared[1], "\n"
        self._separator = separator or _find_separator(lines)
        self._reader = partial(csv.reader, delimiter=self._separator, skipinitialspace=True)
        rows = (row for row in self._rows(lines, 1, None) if row.problem or any(map(trimmed, row.cells)))
        head = [row._replace(cells=row.cells or ["?"]) for row in islice(rows, HEAD_ROWS)]
        layout = find_layout(head, header_row)
        self._width = layout.width
        undecoded = [row for row in layout.head if _UNDECODED.search(row.original or "")]
        if len(undecoded) > 2:
            raise InputError(f"line {undecoded[0].line} {undecoded[0].problem}")
        super().__init__(text.path.name, layout, decimal, doubts_points=self._separator == ";")

    def pieces(self) -> Iterator[GridPiece]:
        line = self.layout.first_line
        unfinished: list[str] = []
        is_large = self._text.path.stat().st_size > LARGE_FILE and self._separator != " "
        before = 0.0
        for block, reached in self._text.blocks(line - 1, _PIECES_AT_ONCE if is_large else 1):
            progress, step, before = before, (reached - before) / len(block), reached
            if is_large and not unfinished and (typed := self._typed(block, reached)):
                typed.lines = range(line, line + len(typed))
                line += len(typed)
                yield typed
                continue
            texts = list(in_pieces(block)) if is_large else [block]
            for text in texts:
                progress = reached if text is texts[-1] else progress + step * len(text)
                if not unfinished and (cells := self._split_plain(text)) and self.are_all_data(cells):
                    height = cells.height if isinstance(cells, PlainLines) else len(cells[0])
                    yield GridPiece(self, cells, range(line, line + height), {}, progress)
                    line += height
                    continue
                lines, unfinished = unfinished + _lines(text), []
                # A spreadsheet may end its export with a million empty rows.
                if "".join(lines).strip(f"{self._separator}\r\n"):
                    yield from self.gather(self._rows(lines, line, unfinished), progress)
                line += len(lines) - len(unfinished)
        yield from self.gather(self._rows(unfinished, line, None), 1.0)

    def _typed(self, block: str, progress: float) -> GridPiece | None:
        from streamcell.connectors.tables.typed import TypedPiece

        half = LONGEST_CELL // 2
        if (
            self.layout.annotations
            or (not block.isascii() and _UNDECODED.search(block))
            or any(block.find("\n", at, at + half) < 0 for at in range(0, len(block) - half, half))
        ):
            return None
        return TypedPiece.of(self, block.encode(), self._separator, progress)

    def as_bytes(self, original: str) -> bytes:
        return self._text.as_bytes(original)

    def _split_plain(self, text: str) -> Columns | None:
        """Columns, with no Python code for each row, if every line is one whole row."""
        if not text.isascii() and _UNDECODED.search(text):
            return None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        text = text.removesuffix("\n")
        # Only a block's last line can be longer than a block.
        if len(text) - text.rfind("\n") > LONGEST_CELL:
            return None
        if plain := PlainLines.of(f"{text}\n".encode(), self._separator, self.layout.width):
            return plain
        lines = text.split("\n")
        try:
            rows = list(self._reader(lines, strict=True))
        except csv.Error:
            return None
        is_even = len(rows) == len(lines) and set(map(len, rows)) == {self.layout.width}
        return list(zip(*rows, strict=True)) if is_even else None

    def _rows(self, lines: list[str], first_line: int, unfinished: list[str] | None) -> Iterator[Row]:
        """Lines that end inside quotes go to `unfinished`, unless it is None because no more will come."""
        done = 0
        while done < len(lines):
            start = done
            reader = self._reader(map(lines.__getitem__, range(start, len(lines))), strict=True)
            try:
                for cells in reader:
                    end = start + reader.line_num
                    if end > done + 1 and self._width not in (None, len(cells)):
                        raise csv.Error("a stray quote has joined rows")
                    yield self._row(first_line + done, cells, "".join(lines[done:end]))
                    done = end
            except csv.Error as error:
                if (
                    unfinished is not None
                    and "end of data" in str(error)
                    and sum(map(len, lines[done:])) < LONGEST_ROW
                ):
                    unfinished += lines[done:]
                    return
                # Only this line is lost to a stray quote. The next is read afresh.
                yield self._read_alone(first_line + done, lines[done])
                done += 1

    def _read_alone(self, number: int, line: str) -> Row:
        if line.count('"') % 2 and len(line) <= LONGEST_CELL:
            return Row(number, [], line, "opens a quote that is never closed")
        try:
            return self._row(number, next(self._reader([line])), line)
        except csv.Error:
            return self._row(
                number, [], line, f"has a cell longer than the limit of {LONGEST_CELL:,} characters"
            )

    def _row(self, number: int, cells: list[str], original: str, problem: str | None = None) -> Row:
        if len(original) > LONGEST_ROW:
            problem = f"is longer than the limit of {LONGEST_ROW:,} characters"
        elif not original.isascii() and _UNDECODED.search(original):
            problem = self._text.wrong_encoding
        return Row(number, cells, original, problem)


def _lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _find_separator(lines: list[str]) -> str:
    """CleverCSV scores each separator by how regular the rows and how familiar the cells would be."""
    unquoted = re.sub(r'(?<![^,;\t| \r\n])"[^"]*(?:""[^"]*)*"', "text", "".join(lines[:HEAD_ROWS]))
    filled = [re.sub('[\0"\udc80-\udcff]', "", line[:2000]) for line in _lines(unquoted) if line.strip()]
    sample = [line.rstrip("\r\n") for line in filled[:60]]
    body = sample[len(sample) // 4 :]
    if not body:
        return ","
    # Columns set out with spaces are no dialect of CSV.
    words = body[len(body) // 2].split(" ")
    numbers = [word for word in words if marks_of(word) and not word.endswith((",", "\t"))]
    if len(numbers) > 1 and not re.search(r"[,;\t|]", "".join(set(words) - set(numbers))):
        return " "
    # Decimal commas, with commas in the names as well, are as regular as separators. So commas do not
    # compete with a semicolon or a tab that stands between cells in every line below any titles.
    offered = [mark for mark in ";\t" if all(mark in line.replace(",\t", ",").strip(mark) for line in body)]
    offered = offered or [mark for mark in _SEPARATORS if mark == "," or mark in "".join(sample)]
    if len(offered) == 1:
        return offered[0]
    from clevercsv.consistency import ConsistencyDetector  # Its import takes a tenth of a second.
    from clevercsv.dialect import SimpleDialect

    dialects = [SimpleDialect(mark, "", "") for mark in offered]
    scores = ConsistencyDetector().compute_consistency_scores("\n".join(sample), dialects)
    return str(max(dialects, key=lambda dialect: scores[dialect].Q or 0).delimiter)
