"""One key's samples that wait for late labels, and its labels that wait for their samples."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from streamcell.operators.jit import kernel
from streamcell.operators.learning.learner import RECEIPT, Floats
from streamcell.operators.preparation.watermark import new_clock
from streamcell.operators.soft_sensor import matching
from streamcell.operators.soft_sensor.labels import FIRST, ID, INSTANT, TIME, WINDOW
from streamcell.operators.soft_sensor.matching import (
    ARRIVAL,
    AT_TIME,
    BLOCK,
    CLAIM_WIDTH,
    DEADLINE,
    KIND,
    MET,
    OF_ROW,
    OLDEST,
    SAMPLE_FATE,
    SAMPLE_WIDTH,
    SERIAL,
    STORED_SAMPLE_WIDTH,
    WAITING,
    WHERE,
    WITH_ID,
)
from streamcell.operators.soft_sensor.meter import LEARNED
from streamcell.stream.errors import InputError

NO_CLAIMS = np.empty((0, CLAIM_WIDTH))
# For each target and sample: its label so far, and the value that hold-last had for it.
GIVEN, HOLD = range(2)
_ID_RANGE = 2.0**53
_PAGE = 512


class Join:
    """Rows `oldest` to `end` of its arrays are waiting. A labelled sample stays, for it may be corrected."""

    def __init__(self, receipt_widths: Sequence[int]) -> None:
        self.samples = np.empty((0, SAMPLE_WIDTH))
        self.receipts = [np.empty((0, width)) for width in receipt_widths]
        self.notes = np.empty((len(receipt_widths), 2, 0))
        self.oldest = self.end = 0
        self.first_row = 0
        """The row number, in its key, of the arrays' first row."""
        self.clock = new_clock()
        self.early = NO_CLAIMS
        self._claims_seen = 0
        self._make_room(0)

    def take(self, inputs: Floats, facts: Floats, claims: Floats, rules: Floats) -> Floats:
        """Add samples and claims. Returns the claims that are decided, and maybe others, sorted by MET.

        An OF_ROW claim's WHERE is one of these samples. The caller writes their receipts.
        """
        if self.end + len(facts) > len(self.samples):
            self._make_room(len(facts))
        start = self.end
        self.end += len(facts)
        moments = matching.enter(self.samples, self.clock, rules, self.oldest, start, inputs, facts)
        matching.index(self.samples, self._blocks, self._buckets, start, self.end)
        self.oldest = int(moments[-1, OLDEST])
        if len(claims):
            claims[:, SERIAL] = np.arange(self._claims_seen, self._claims_seen + len(claims))
            claims[:, WHERE] += start * (claims[:, KIND] == OF_ROW)
            self._claims_seen += len(claims)
        if len(self.early):
            claims = np.concatenate([self.early, claims]) if len(claims) else self.early
        if not len(claims):
            return claims
        matching.match(claims, self.samples, self._blocks, self._buckets, rules, moments, start)
        is_waiting = claims[:, MET] == WAITING
        if is_waiting.all():
            self.early, claims = claims, NO_CLAIMS
        else:
            self.early, claims = claims[is_waiting], claims[~is_waiting]
        self.early[:, ARRIVAL] = 0
        return claims[np.argsort(claims[:, MET], kind="stable")]

    def mean_receipt(self, target: int, event: Floats, rules: Floats) -> Floats:
        """The receipt of a label that describes several samples; NaN if none of them can be used."""
        rows = slice(int(event[FIRST]), int(event[RECEIPT]) + 1)
        times, is_member = self.samples[rows, TIME], self.samples[rows, SAMPLE_FATE] == LEARNED
        if not math.isnan(event[INSTANT]):
            is_member &= (event[INSTANT] - rules[WINDOW] < times) & (times <= event[INSTANT])
        members = self.receipts[target][rows][is_member]
        if not len(members):
            return np.full((1, members.shape[1]), np.nan)
        mean: Floats = members.mean(axis=0, keepdims=True)
        return mean

    def state(self) -> dict[str, Any]:
        rows = slice(self.oldest, self.end)
        return {
            "samples": self.samples[rows, :STORED_SAMPLE_WIDTH],
            "receipts": [_pages(receipts[rows]) for receipts in self.receipts],
            "notes": self.notes[:, :, rows],
            "clock": self.clock,
            "early": self.early[:, :MET],
            "claims_seen": self._claims_seen,
        }

    def restore(self, state: dict[str, Any], rows_seen: int) -> None:
        count = len(state["samples"])
        self._make_room(count)
        self.samples[:count, :STORED_SAMPLE_WIDTH] = state["samples"]
        for receipts, stored in zip(self.receipts, state["receipts"], strict=True):
            for first, (is_short, short, long) in zip(range(0, count, _PAGE), stored, strict=True):
                page = receipts[first : min(first + _PAGE, count)]
                page[:, is_short], page[:, ~is_short] = short, long
        self.notes[:, :, :count], self.clock[:] = state["notes"], state["clock"]
        self.early = np.zeros((len(state["early"]), CLAIM_WIDTH))
        self.early[:, :MET] = state["early"]
        self.end, self.first_row, self._claims_seen = count, rows_seen - count, int(state["claims_seen"])
        kinds, serials = self.early[:, KIND], self.early[:, SERIAL]
        ids = np.concatenate([self.samples[:count, ID], self.early[kinds == WITH_ID, WHERE]])
        if not (
            np.isin(kinds, (AT_TIME, WITH_ID)).all()
            and not self.early[:, ARRIVAL].any()
            and not (np.isnan(self.early[:, WHERE]).any() or ((ids < 0) | (ids > _ID_RANGE)).any())
            and (np.diff(serials, append=self._claims_seen) >= 1).all()
        ):
            raise InputError("its waiting labels are not valid")
        matching.index(self.samples, self._blocks, self._buckets, 0, count)

    def _make_room(self, extra: int) -> None:
        """Move the waiting samples to the front of arrays that have room for `extra` more, and to spare."""
        rows, count = slice(self.oldest, self.end), self.end - self.oldest
        size = count + extra + max(count // 4, extra // 2, 8)
        if size <= len(self.samples) <= 2 * size:
            size = len(self.samples)
        samples, notes = np.empty((size, SAMPLE_WIDTH)), np.full((len(self.receipts), 2, size), np.nan)
        samples[:count], notes[:, :, :count] = self.samples[rows], self.notes[:, :, rows]
        self.samples, self.notes = samples, notes
        for target, old in enumerate(self.receipts):
            if len(old) != size:
                self.receipts[target] = np.empty((size, old.shape[1]))
            # Flat views may overlap without a copy being made.
            self.receipts[target][:count].ravel()[:] = old[rows].ravel()
        if len(self.early):
            self.early[:, WHERE] -= self.oldest * (self.early[:, KIND] == OF_ROW)
        self.first_row += self.oldest
        self.oldest, self.end = 0, count
        self._blocks = np.full((size // BLOCK + 1, 2), (np.inf, -np.inf))
        self._buckets = np.full(size, -1, np.int32)
        matching.index(samples, self._blocks, self._buckets, 0, count)
        self.nbytes = sum(array.nbytes for array in (samples, notes, self._buckets, *self.receipts))


def _pages(receipts: Floats) -> list[object]:
    """Each page is made only as it is packed."""
    return [partial(_page, receipts[first : first + _PAGE]) for first in range(0, len(receipts), _PAGE)]


def _page(receipts: Floats) -> tuple[Any, Any, Floats]:
    """Columns that lose nothing by it take four bytes."""
    with np.errstate(over="ignore", invalid="ignore"):
        short = receipts.astype(np.float32)
    is_short = (short == receipts).all(axis=0)
    return is_short, short.compress(is_short, axis=1), receipts.compress(~is_short, axis=1)


def new_claims(
    arrivals: Any, kind: int, where: Any, target: Any, labels: Floats, deadlines: Any = math.nan
) -> Floats:
    claims = np.zeros((len(labels), CLAIM_WIDTH))
    for column, values in enumerate((arrivals, kind, where, target, labels)):
        claims[:, column] = values
    claims[:, DEADLINE] = deadlines
    return claims


def id_numbers(values: Sequence[Any]) -> Floats:
    """A 53-bit hash of each id as text, so that 7, 7.0 and "7" are one id. NaN where there is none."""
    kinds = set(map(type, values))
    texts = values if kinds == {str} else list(map(str if kinds == {int} else _id_text, values))
    codes = np.frombuffer(bytearray("".join(texts), "utf-32-le", "surrogatepass"), np.uint32)
    return _hashes(codes, np.fromiter(map(len, texts), np.int64, len(texts)))


def _id_text(value: object) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    return "" if value is None else str(value)


@kernel()
def _hashes(codes: Any, lengths: Any) -> Floats:
    """Stored state holds these numbers, so the function must never change."""
    numbers = np.empty(len(lengths))
    start = 0
    for row in range(len(lengths)):
        mixed = np.uint64(0xCBF29CE484222325)
        for place in range(start, start + lengths[row]):
            mixed = (mixed ^ np.uint64(codes[place])) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
        mixed *= np.uint64(0xBF58476D1CE4E5B9)
        numbers[row] = mixed >> np.uint64(11) if lengths[row] else math.nan
        start += lengths[row]
    return numbers
