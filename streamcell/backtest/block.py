"""Consecutive rows of a backtest, as the arrays that a sensor takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamcell.connectors.tables import Piece
from streamcell.operators.learning.learner import Floats
from streamcell.operators.soft_sensor.join import NO_CLAIMS
from streamcell.stream.errors import InputError, shown
from streamcell.stream.intake import key_text


@dataclass
class Block:
    inputs: Floats
    labels: Floats
    facts: Floats
    units: Any
    """Each row's key, as a number."""
    progress: float
    claims: Floats = field(default_factory=lambda: NO_CLAIMS)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Block":
        return Block(self.inputs[rows], self.labels[rows], self.facts[rows], self.units[rows], self.progress)

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> "Block":
        parts = zip(*((each.inputs, each.labels, each.facts, each.units) for each in blocks), strict=True)
        inputs, labels, facts, units = map(np.concatenate, parts)
        return cls(inputs, labels, facts, units, blocks[-1].progress)


@dataclass
class Trouble:
    """How often something was wrong, and the first time."""

    count: int = 0
    first: str = ""

    def note(self, count: int, example: str) -> None:
        self.count += count
        self.first = self.first or example


def keys_of(piece: Piece, column: str) -> list[str | InputError]:
    """As a flow spells them."""
    return [
        key_text(value) or InputError(f"its key {column!r} is {'empty' if value is None else shown(value)}")
        for value in piece.column(column)
    ]
