"""A text file in blocks of whole lines."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from streamcell.connectors.tables.piece import LONGEST_ROW, PIECE_SIZE
from streamcell.stream.errors import InputError


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        with path.open("rb") as file:
            encoding = encoding or json.detect_encoding(file.read(4))
        try:
            "".encode(encoding)
            self._encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise InputError(f"`encoding` is {encoding!r}, which is not the name of one") from None
        self.wrong_encoding = (
            f"is not {self._encoding.upper()} text; "
            'set `encoding` (such as "cp1252"), or save the file as UTF-8'
        )

    def open(self) -> TextIO:
        """Bytes that cannot be decoded are kept, so that they spoil only their own row."""
        encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        return self.path.open(encoding=encoding, errors="surrogateescape", newline="")

    def as_bytes(self, text: str) -> bytes:
        return text.encode(self._encoding, errors="surrogateescape")

    def blocks(self, skip: int = 0, pieces: int = 1) -> Iterator[tuple[str, float]]:
        """Each with the share of the file read. A line past the limit is cut just beyond it.

        A block after the first is as long as so many `pieces`.
        """
        size = PIECE_SIZE
        with self.open() as file:
            skipped = "".join(file.readline() for _ in range(skip))
            if pieces > 1 and self._encoding == "utf-8":
                # Decoding bytes takes a third of the time of reading text. That is left for what has no line feed.
                with self.path.open("rb") as raw:
                    start = len(self.as_bytes(skipped)) + 3 * (raw.read(3) == codecs.BOM_UTF8)
                    while end := (data := os.pread(raw.fileno(), size, start)).rfind(b"\n") + 1:
                        start, size = start + end, pieces * PIECE_SIZE
                        yield str(memoryview(data)[:end], "utf-8", "surrogateescape"), self._share(start)
                file.seek(start)
            while text := file.read(size):
                size = pieces * PIECE_SIZE
                rest = file.readline(LONGEST_ROW + 1)
                text += rest
                while len(rest) > LONGEST_ROW and not rest.endswith(("\r", "\n")):
                    rest = file.readline(LONGEST_ROW + 1)
                yield text, self._share(file.buffer.tell())
                if not (rest or text).endswith(("\r", "\n")):
                    return  # whatever is appended meanwhile is the rest of this line, not a new one

    def _share(self, place: int) -> float:
        return min(1.0, place / max(1, self.path.stat().st_size))


def in_pieces(block: str) -> Iterator[str]:
    lines = io.StringIO(block, newline="")
    while text := lines.read(PIECE_SIZE):
        yield text + lines.readline()
