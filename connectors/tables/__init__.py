"""Tables as people save them: CSV, TSV, xlsx and JSON Lines, read in pieces."""

from streamcell.connectors.tables.piece import Piece
from streamcell.connectors.tables.table import Table

__all__ = ["Piece", "Table"]
