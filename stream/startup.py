"""A new flow holds back all output until it has met a usable record, so that fixing a setting loses nothing."""

import logging

from streamcell.stream.contracts import TaskContext
from streamcell.stream.errors import StreamcellError

log = logging.getLogger("streamcell")

TRIAL_RECORDS = 100


class StartupCheck:
    def __init__(self, task: TaskContext, has_started: bool) -> None:
        self._task, self._flow = task, task.flow
        self._set(has_started or task.has_started)
        self.unusable = 0
        self._first_reason = ""
        self._error: BaseException | None = None

    @property
    def is_holding(self) -> bool:
        return not self.has_started and self.unusable > 0

    def note(self, samples: int, problem: str | None = None, error: BaseException | None = None) -> None:
        """Take a batch's outcome: why none of its samples was usable, if so, and what a step last raised."""
        # What one partition has shown of the settings holds for the others too.
        is_proven = bool(self._task.started)
        if problem is None or is_proven:
            # Labels and queries alone prove nothing about the samples, but what they gave need not wait.
            self._set(bool(samples or (is_proven and self.unusable)))
            return
        if not self.unusable:
            self._first_reason = problem
            log.warning("flow %s holds its output until a record is usable: %s", self._flow.name, problem)
        self.unusable += samples
        self._error = error
        if self.unusable >= TRIAL_RECORDS:
            raise self.failure()

    def failure(self) -> BaseException:
        """A step's own error is raised as it is, for its traceback."""
        message = (
            f"flow {self._flow.name} could use none of its first {self.unusable} records: {self._first_reason}. "
            f"Nothing was committed, so fix the {'step' if self._error else 'configuration'} and run again"
        )
        if self._error is None or isinstance(self._error, StreamcellError | OSError):
            failure = StreamcellError(message)
            failure.__cause__ = self._error
            return failure
        self._error.add_note(message)
        return self._error

    def _set(self, has_started: bool) -> None:
        self.has_started = has_started
        if has_started:
            self._task.started.add(self._task.number)
