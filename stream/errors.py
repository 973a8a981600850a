"""Errors that a user can mend. The command line prints them as one line."""


class StreamcellError(Exception):
    """A mistake or a refusal. The message names the cause and the mend."""


class InputError(StreamcellError, ValueError):
    """An argument, file, record or setting that cannot be used."""
