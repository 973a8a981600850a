"""Labels that `predict_learn` was given and may not learn yet."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamcell.operators.learning.learner import (
    CONTEXT,
    DUE,
    LABEL,
    REPLACES,
    SCHEDULE_WIDTH,
    Floats,
    Learner,
)
from streamcell.operators.learning.states import checked, require


@dataclass
class WaitingLabels:
    """Each label, its sample's context, and how many more samples are answered before it is learned."""

    labels: Floats
    contexts: Floats
    due: Floats

    @classmethod
    def none(cls, learner: Learner) -> "WaitingLabels":
        return cls(np.empty(0), np.empty((0, learner.context_width)), np.empty(0))

    @classmethod
    def restore(cls, state: dict[str, Any], learner: Learner) -> "WaitingLabels":
        due = checked(state["due"], (None,), "waiting labels")
        if "receipts" in state:  # format 1
            old = checked(state["receipts"], (len(due), None), "waiting labels", finite=False)
            state = state | {"contexts": learner.migrated_contexts(old)}
        require((due >= 0).all(), "waiting labels")
        return cls(
            checked(state["labels"], due.shape, "waiting labels", finite=False),
            checked(state["contexts"], (len(due), learner.context_width), "waiting labels", finite=False),
            due,
        )

    def advance(self, learner: Learner, inputs: Floats, labels: Floats, delay: int) -> Floats:
        """Answer `inputs`, learn each label `delay` samples after its own, and keep those not yet due."""
        count, carried = len(inputs), len(self.labels)
        contexts = np.empty((carried + count, learner.context_width))
        contexts[:carried] = self.contexts
        labelled = np.flatnonzero(~np.isnan(labels))
        schedule = np.empty((carried + len(labelled), SCHEDULE_WIDTH))
        schedule[:, DUE] = np.concatenate([self.due, labelled + (delay + 1.0)])
        schedule[:, CONTEXT] = np.concatenate([np.arange(carried), carried + labelled])
        schedule[:, LABEL] = np.concatenate([self.labels, labels[labelled]])
        schedule[:, REPLACES] = np.nan
        if carried:
            schedule = schedule[np.argsort(schedule[:, DUE], kind="stable")]
        ready = np.searchsorted(schedule[:, DUE], count, side="right")
        answers = learner.advance(inputs, contexts, schedule[:ready])
        later = schedule[ready:]
        self.labels = later[:, LABEL].copy()
        self.contexts = contexts[later[:, CONTEXT].astype(np.intp)]
        self.due = later[:, DUE] - count
        return answers
