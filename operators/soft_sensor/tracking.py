"""What happens around a learner's call: its schedule of labels before, and the note of what was served after."""

import math

import numpy as np

from streamcell.operators.learning import learner
from streamcell.operators.learning.learner import DEVIATION, OFFSET, QUALITY, REASON, VALUE, Floats
from streamcell.operators.soft_sensor.drift import follow_drift
from streamcell.operators.soft_sensor.layouts import (
    BAD_SAMPLE,
    CORRECTED,
    FROZEN,
    HELD,
    LEARNED,
    MATCHED,
    REPEATED,
    SUSPECT_SAMPLE,
    Struct,
    Structs,
)
from streamcell.stream.jit import inner, quick
from streamcell.stream.quality import BAD_INPUT, GOOD, STALE, SUSPECT, WARMING_UP

SCHEDULE_WIDTH = learner.SPAN + 1
_OUTCOMES = {"learned": LEARNED, "corrected": CORRECTED, "held": HELD, "ignored": SUSPECT_SAMPLE}
_OUTCOME_OF = tuple(_OUTCOMES[name] for name in learner.OUTCOME_NAMES)
# How far a sample can stand for a label that describes several.
_UNUSABLE, _LAST, _SUSPECT, _TRUSTED = range(4)
_MISS = 3.0  # deviations
_CONTRADICTED, _MISS_WEIGHT = 0.35, 0.15  # so that it takes three misses in a row


@inner
def _is_member(label: Struct, sample: Struct, rules: Struct) -> bool:
    """Whether a label describes this one of the samples from its first to its last."""
    is_windowed = rules.window and not math.isnan(label.instant)
    return bool(not is_windowed or label.instant - rules.window < sample.time <= label.instant)


def schedule_of(labels: Structs, samples: Structs, served: Structs, rules: Struct, done: int) -> Floats:
    entries = np.empty((len(labels), SCHEDULE_WIDTH))
    return entries[: schedule(labels, samples, served, rules, done, entries)]


@quick
def schedule(
    labels: Structs, samples: Structs, served: Structs, rules: Struct, done: int, entries: Floats
) -> int:
    """Give matched labels to their samples. Those for the learner stay MATCHED, and get an entry. Returns how many.

    `done` of the call's samples are answered already.
    """
    found = 0
    for label in labels:
        if label.outcome != MATCHED:
            continue
        own = served[label.last]
        if own.is_labelled:
            label.replaces = own.label
        own.label, own.is_labelled = label.label, True
        members = frozen = suspect = 0
        for row in range(label.first, label.last + 1):
            if _is_member(label, samples[row], rules):
                members += 1
                frozen += samples[row].barred == FROZEN
                suspect += samples[row].barred == SUSPECT_SAMPLE
        if label.replaces == label.label:
            label.outcome = REPEATED
        elif frozen or not rules.learns:
            label.outcome = FROZEN
        elif 2 * suspect >= members:
            label.outcome = SUSPECT_SAMPLE
        else:
            entry = entries[found]
            entry[learner.DUE], entry[learner.CONTEXT] = label.met // 2 - done, label.last
            entry[learner.LABEL], entry[learner.REPLACES] = label.label, label.replaces
            entry[learner.SPAN] = members
            found += 1
    return found


@inner
def _trust(label: Struct, row: int, samples: Structs, served: Structs, rules: Struct) -> int:
    if served[row].quality == BAD_INPUT or samples[row].barred or not _is_member(label, samples[row], rules):
        return _LAST if row == label.last else _UNUSABLE
    return _SUSPECT if served[row].quality == SUSPECT else _TRUSTED


@inner
def _usable_members(label: Struct, samples: Structs, served: Structs, rules: Struct) -> tuple[int, int]:
    """The label's samples that had a value, less the suspect ones if those are few; failing that, its last.

    Returns their least trust, and their number.
    """
    usable = trusted = 0
    for row in range(label.first, label.last + 1):
        trust = _trust(label, row, samples, served, rules)
        usable, trusted = usable + (trust >= _SUSPECT), trusted + (trust == _TRUSTED)
    if 2 * trusted > usable:
        return _TRUSTED, trusted
    return _SUSPECT if usable else _LAST, max(usable, 1)


@quick
def mean_context(
    label: Struct, samples: Structs, served: Structs, contexts: Floats, rules: Struct, mean: Floats
) -> None:
    """For a label that describes several samples. `mean` must be zeros."""
    least, count = _usable_members(label, samples, served, rules)
    for row in range(label.first, label.last + 1):
        if _trust(label, row, samples, served, rules) >= least:
            for column in range(len(mean)):
                mean[column] += contexts[row, column]
    for column in range(len(mean)):
        mean[column] /= count


@inner
def _compare(label: Struct, samples: Structs, served: Structs, rules: Struct) -> None:
    """Put beside a label what was served for its sample, or on average for its samples."""
    own = served[label.last]
    label.time, label.held_last, label.mean = samples[label.last].time, own.held_last, own.mean
    label.value, label.deviation, label.offset, label.quality = (
        own.value,
        own.deviation,
        own.offset,
        own.quality,
    )
    if label.first != label.last:
        least, count = _usable_members(label, samples, served, rules)
        label.value, label.deviation, label.offset, label.quality = 0.0, 0.0, 0.0, GOOD
        for row in range(label.first, label.last + 1):
            if _trust(label, row, samples, served, rules) >= least:
                label.value += served[row].value / count
                label.deviation += served[row].deviation / count
                label.offset += served[row].offset / count
                label.quality = max(label.quality, served[row].quality)
    label.new_offset = label.offset
    label.is_scored = math.isnan(label.replaces) and not math.isnan(label.value + label.held_last)


@inner
def _note_label(state: Struct, label: Struct) -> None:
    if label.outcome in (LEARNED, CORRECTED, HELD):
        # Two times, so that one bad clock cannot make a label look old.
        state.learned_at, state.learned_before = state.last_time, state.time_before
    if label.row >= state.held_row:
        state.held_last, state.held_row = label.label, label.row
    if label.outcome != HELD and math.isnan(label.replaces):
        before = state.mean if state.count else 0.0
        state.count += 1
        state.mean = before + (label.label - before) / state.count


@inner
def track(
    state: Struct,
    rules: Struct,
    labels: Structs,
    outcomes: Floats,
    samples: Structs,
    served: Structs,
    answers: Floats,
    start: int,
    done: int,
    first_row: int,
    cold_rows: int,
) -> None:
    """Go through answers and their labels in order, to note what was served, by the rivals too, and what is stale.

    The answers are for the samples from `start + done` on. `first_row` is the first sample's number in its key,
    and `outcomes` are the learner's.
    """
    taken = scheduled = 0
    for place in range(len(answers) + 1):
        while taken < len(labels) and labels[taken].met // 2 <= done + place:
            label = labels[taken]
            taken += 1
            if label.last < 0:
                continue
            _compare(label, samples, served, rules)
            label.row = first_row + label.last
            if label.outcome == MATCHED:
                label.outcome = _OUTCOME_OF[int(outcomes[scheduled, learner.OUTCOME])]
                if not math.isnan(outcomes[scheduled, learner.LABEL_OFFSET]):
                    label.new_offset = outcomes[scheduled, learner.LABEL_OFFSET]
                scheduled += 1
                if label.outcome == SUSPECT_SAMPLE and label.quality == BAD_INPUT:
                    label.outcome = BAD_SAMPLE
            if label.outcome != REPEATED:
                _note_label(state, label)
            if label.outcome == FROZEN and not (rules.learns or samples[label.last].barred):
                is_miss = abs(label.label - label.value) > _MISS * label.deviation
                state.misses += _MISS_WEIGHT * (is_miss - state.misses)
        if place == len(answers):
            break
        note_sample(state, rules, samples[start + done + place], answers[place], done + place < cold_rows)
        note_served(served[start + done + place], state, answers[place])


@quick
def track_joined(
    state: Struct, drift: Struct, fleet: Struct, rules: Struct, labels: Structs, outcomes: Floats, samples: Structs,
    served: Structs, answers: Floats, start: int, done: int, first_row: int, cold_rows: int,
) -> None:  # fmt: skip
    track(state, rules, labels, outcomes, samples, served, answers, start, done, first_row, cold_rows)
    follow_drift(drift, fleet, labels, rules.learns)


@inner
def note_served(served: Struct, state: Struct, answer: Floats) -> None:
    served.value, served.deviation, served.offset = answer[VALUE], answer[DEVIATION], answer[OFFSET]
    served.quality, served.held_last, served.mean = answer[QUALITY], state.held_last, state.mean


@inner
def note_sample(state: Struct, rules: Struct, sample: Struct, answer: Floats, is_cold: bool) -> None:
    state.time_before, state.last_time = state.last_time, sample.time
    if math.isnan(state.learned_at):
        state.learned_at = sample.time
    limit_quality(answer, state, rules, sample.inherited, is_cold)


@inner
def limit_quality(answer: Floats, state: Struct, rules: Struct, inherited: int, is_cold: bool) -> None:
    """Lower an answer's quality for what its learner cannot know. The learner's reason then no longer applies."""
    time, limit = state.last_time, rules.max_label_age
    is_stale = abs(time - state.learned_at) > limit and not abs(time - state.learned_before) <= limit
    is_null = not math.isfinite(answer[VALUE])
    least = max(inherited, WARMING_UP if is_cold or is_null else STALE if is_stale else GOOD)
    if state.misses > _CONTRADICTED and not rules.learns and answer[QUALITY] < SUSPECT:
        answer[QUALITY], answer[REASON], answer[learner.CULPRIT] = SUSPECT, learner.CONTRADICTED, -1
    if least > answer[QUALITY]:
        answer[QUALITY], answer[REASON] = least, 0


@quick
def limit_qualities(answers: Floats, state: Struct, rules: Struct, samples: Structs, is_cold: bool) -> None:
    for row in range(len(answers)):
        limit_quality(answers[row], state, rules, samples[row].inherited, is_cold)
