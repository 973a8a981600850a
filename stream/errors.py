"""Errors that a user can fix. The command line prints them as one line."""

import reprlib

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 60, 60


class StreamcellError(Exception):
    """A mistake or a refusal. The message names the cause and the fix."""


class InputError(StreamcellError, ValueError):
    """An argument, file, record or setting that cannot be used."""


class SettingError(InputError):
    """A wrong setting. The message starts with where it is, such as `lags[0]`, so a command can name its option."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(where, problem)
        self.where, self.problem = where, problem

    def __str__(self) -> str:
        return self.where + self.problem


class SimulatedCrash(StreamcellError):
    """Ends a run without a checkpoint, as `kill -9` would."""


class UnreadableRecord(InputError):
    """What a source delivers in place of a record that it could not read. The dead letter keeps `original`."""

    def __init__(self, reason: str, original: bytes | None = None) -> None:
        super().__init__(reason)
        self.original = original


def is_about_the_record(error: BaseException) -> bool:
    """Whether an error in a step or a codec is put down to the record in hand. Any other stops the flow."""
    return isinstance(error, InputError) or not isinstance(error, StreamcellError | MemoryError)


def shown(value: object) -> str:
    """A user's value for a message. `repr` would fail on one that is nested deeply enough."""
    return f"{_BRIEF.repr(value):.80}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
