"""A codec: the fixed binary frames that PLCs and radio sensors send."""

import struct

from streamcell import Codec, InputError


class Packed(Codec):
    """`layout` gives each field its code in Python's `struct` module, as in {"unit": "H", "level": "d"}."""

    def __init__(self, layout: dict[str, str], byte_order: str = ">") -> None:
        self.names = list(layout)
        try:
            self.frame = struct.Struct(byte_order + "".join(layout.values()))
        except struct.error as error:
            raise InputError(f"the layout is not valid: {error}") from None

    async def decode(self, values, headers):
        return [
            dict(zip(self.names, self.frame.unpack(value), strict=True))
            if len(value or b"") == self.frame.size
            else InputError(f"the frame has {len(value or b'')} bytes, not {self.frame.size}")
            for value in values
        ]

    async def encode(self, records):
        # If one raises, the engine finds out which, and makes it a dead letter.
        return [self.frame.pack(*(record[name] for name in self.names)) for record in records]
