"""Tables as people save them: CSV, TSV, xlsx and JSON Lines, read in pieces."""

from connectors.tables.piece import Piece
from connectors.tables.table import Table

__all__ = ["Piece", "Table"]
