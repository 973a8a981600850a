"""A Parquet file, or a folder of them, as one table."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from streamcell.connectors.tables.cells import values_of
from streamcell.connectors.tables.frames import FramePiece, FrameReader, plain
from streamcell.stream.errors import InputError

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PIECES_AT_ONCE = 16
"""A row group is unpacked anew for each read of it, so a read takes many pieces."""


class Parquet(FrameReader):
    """Files are read in the order of their names. They may differ in their columns."""

    def __init__(self, path: Path) -> None:
        self._root = path
        self._heights: dict[Path, int] = {}
        schema: dict[str, Any] = {}
        for file in parts_of(path) if path.is_dir() else [path]:
            with self._reading(file):
                schema |= plain(self._scan(file).clear().collect()).schema
                self._heights[file] = self._scan(file).select(pl.len()).collect().item()
        super().__init__(schema)

    def pieces(self) -> Iterator[FramePiece]:
        done, total = 0, sum(self._heights.values())
        for file, height in self._heights.items():
            start, size = 0, self.piece_rows  # a look at the first rows should not cost a large read
            while start < height:
                with self._reading(file):
                    rows = plain(self._scan(file).slice(start, min(size, height - start)).collect())
                for frame in rows.iter_slices(self.piece_rows):
                    done += frame.height
                    yield FramePiece(frame, done / total)
                start, size = start + size, self.piece_rows * _PIECES_AT_ONCE

    def _scan(self, file: Path) -> pl.LazyFrame:
        """With a column for each folder that is named as Hive and Spark do it: unit=A."""
        scan = pl.scan_parquet(file.absolute(), glob=False, hive_partitioning=False)
        for folder in file.relative_to(self._root).parent.parts:
            name, _, text = map(unquote, folder.partition("="))
            if text and name not in scan.collect_schema():
                value = None if text == _NO_PARTITION else values_of([text], lambda: ".", False)[0]
                scan = scan.with_columns(pl.lit(value if str(value) == text else value and text).alias(name))
        return scan

    @contextmanager
    def _reading(self, file: Path) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{file.name} is not readable Parquet, or is not yet whole ({cause:.200})"
            ) from None


def parts_of(folder: Path) -> list[Path]:
    """Numbers in names count as numbers: part-2 before part-10. Writers hide unfinished files behind . or _."""

    def order(file: Path) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))]

    files = (file for file in folder.rglob("*.parquet") if file.is_file())
    return sorted((f for f in files if not any(p[0] in "._" for p in f.relative_to(folder).parts)), key=order)
