"""Tells the user when an `assemble` step's settings do not fit its messages. It has no part in any result."""

import logging
from collections.abc import Mapping

from streamcell.operators.preparation.tag_values import Found, TagValues
from streamcell.stream.batch import Batch
from streamcell.stream.errors import StreamcellError

log = logging.getLogger("streamcell")

_MESSAGES_WATCHED = 5000


class TagWatch:
    """A topic may hold thousands of other tags, so only the end of the sources proves that these never come."""

    def __init__(self, step: str, tags: Mapping[str, str], values: TagValues) -> None:
        self._step, self._unseen, self._values = step, dict(tags), values
        self._messages = 0
        self._mismatch = ""
        self._has_warned_of_order = False
        self.has_matched = False
        self.went_back = 0.0
        """By how many milliseconds the rows' time last did."""

    def see(self, found: Found, batch: Batch, has_matched: bool) -> None:
        self._messages += len(found)
        self.has_matched |= has_matched
        if found and not (self.has_matched or self._mismatch):
            self._mismatch = self._values.example(batch)
            log.warning("%s", self._none_matches(" so far"))
        if self._unseen:
            for name in {name for values in found for name, _ in values} & self._unseen.keys():
                del self._unseen[name]
            if self._messages >= _MESSAGES_WATCHED:
                self._name_unseen()
        if self.went_back and not self._has_warned_of_order:
            self._has_warned_of_order = True
            log.warning(
                "step %s: the messages' time went back by %.0f s, so rows are written again for times that had "
                "theirs. If this is a history listed tag after tag, sort it by time",
                self._step,
                self.went_back / 1000,
            )

    def end(self) -> None:
        if self._mismatch and not self.has_matched:
            raise StreamcellError(self._none_matches(""))
        if self._messages:
            self._name_unseen()

    def _none_matches(self, when: str) -> str:
        return f"no message{when} has any of the tags of step {self._step}: {self._mismatch}"

    def _name_unseen(self) -> None:
        if self._unseen:
            tags = ", ".join(map(repr, sorted(self._unseen.values())[:10]))
            log.warning(
                "step %s has had no message for %s so far; check tags, tag and value", self._step, tags
            )
            self._unseen.clear()
