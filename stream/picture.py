"""Pictures in records. Connectors make them and steps read them."""

from abc import ABC, abstractmethod
from typing import Any


class Picture(ABC):
    """A frame or a still. Like other binary input, a sink writes it only if its `fields` list it."""

    @abstractmethod
    def pixels(self) -> Any:
        """Upright, as an av.VideoFrame or a uint8 array. It may decode, so call it off the event loop.

        Raises InputError if the picture is damaged or past the size limit.
        """

    @abstractmethod
    def encoded(self) -> bytes:
        """As a JPEG or PNG file."""


class ResultBytes(bytes):
    """Binary data that a step made. Unlike plain `bytes` from the input, sinks write it by default."""
