"""The field names that a scan looks for, in a hash table with open addressing."""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np

from streamcell.connectors.packed.primitives import DATA, NUMBER, compiled_for, word
from streamcell.stream.jit import inlined
from streamcell.stream.packed import padded

UNWANTED = -1
_ENTRY = np.dtype([("start", np.int64), ("length", np.int64), ("column", np.int64)])
ENTRIES = numba.from_dtype(_ENTRY)[::1]
_MIXER = 0x2545F4914F6CDD1D


@inlined
def _part(data: Any, at: int, left: int) -> int:
    return word(data, at) if left >= 8 else word(data, at) & ((1 << 8 * left) - 1)  # type: ignore[no-any-return]


@inlined
def place_of(spellings: Any, entries: Any, data: Any, start: int, length: int) -> int:
    """The entry of the name that is spelt there, or the empty one where it would be."""
    place, done = length, 0
    while done < length:
        place = (place ^ _part(data, start + done, length - done)) * _MIXER
        place ^= place >> 32
        done += 8
    while True:
        place = (place + 1) & (len(entries) - 1)
        entry = entries[np.uint64(place)]
        if entry["column"] == UNWANTED:
            return place
        if entry["length"] == length:
            done, known = 0, entry["start"]
            while done < length and _part(data, start + done, length - done) == _part(
                spellings, known + done, length - done
            ):
                done += 8
            if done >= length:
                return place


@compiled_for(DATA, ENTRIES, NUMBER, NUMBER)
def _free_place(spellings: Any, entries: Any, start: int, length: int) -> int:
    return place_of(spellings, entries, spellings, start, length)


class Names:
    """It never changes, for a step's thread and the event loop may both be scanning."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.columns = {name: column for column, name in enumerate(dict.fromkeys(names))}
        spelt = [name.encode(errors="surrogatepass") for name in self.columns]
        self.spellings = padded(*spelt)
        self.entries = np.full(8 << len(spelt).bit_length(), UNWANTED, _ENTRY)
        start = 0
        for column, length in enumerate(map(len, spelt)):
            self.entries[_free_place(self.spellings, self.entries, start, length)] = start, length, column
            start += length
