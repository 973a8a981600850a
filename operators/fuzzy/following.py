"""How tuned rules learn from each label of a stream."""

import math

import numpy as np

from operators.fuzzy.compiling import entry, helper
from operators.fuzzy.filters import (
    LEVEL_DOUBT,
    SLOPE_DOUBT,
    add_to,
    find_gain,
    improve_mix,
    narrow,
)
from operators.fuzzy.firing import Array
from operators.fuzzy.history import LABEL as KEPT_LABEL
from operators.fuzzy.history import LABELS, ROWS, STRAYS, find, needs_attention, remember, slot_of
from operators.fuzzy.lanes import WIDTH, load, multiply_add, spread, store, total
from operators.fuzzy.scaling import CEILING, FLOOR, GAIN, MEAN, ROUNDING
from operators.fuzzy.serving import (
    ADAPTED,
    ALL_MIX,
    FOLLOWERS,
    FORECAST_OF,
    FORECAST_VALUES,
    FORECASTS,
    GAINS,
    HIGHEST,
    IS_BUILT,
    LAST,
    LAST_ROW,
    LEVEL,
    LONG_MEAN,
    LOWEST,
    POINT,
    PRODUCTS,
    RECENT_MEAN,
    SCORED,
    SHARED,
    SLOW_DRIFT,
    SQUARED_ERROR,
    STEADY,
    STEADY_MIX,
    USUAL_AGE,
    Sensor,
    answer,
    choose_mix,
    forecast,
    weight_of,
)
from operators.learning.guard import CONFIRMED, HELD, HELD_LABEL, HELD_RECEIPT, screen
from operators.learning.learner import (
    DUE,
    INPUTS,
    LABEL,
    LARGEST_NUMBER,
    RECEIPT,
    REPLACES,
    ROW,
    SERVED,
    VALUE,
    Floats,
)

# After a receipt's inputs: the sample's age, then each forecast as it was served.
OWN_COLUMNS = 1 + FORECASTS

# A row for each follower, then one for the rules. See `filters`.
TEMPERAMENTS = np.array(
    [
        [10.0, 100.0, 1e-6, 1e-5],  # SLOW_LINE
        [1.0, 100.0, 1e-3, 0.3],  # QUICK_LINE
        [0.1, 1.0, 1e-6, 1e-4],  # SLOW_DRIFT
        [0.1, 1.0, 1e-4, 1e-2],  # MIDDLE_DRIFT
        [0.3, 1.0, 1e-3, 1.0],  # QUICK_DRIFT
        [0.1, 0.1, 1e-4, 1e-4],
        [300.0, 2.0, 50.0, 0.02],
    ]
)
_MEAN_MEMORY = np.array([1.0, 8.0, 500.0])  # labels, for LAST, RECENT_MEAN and LONG_MEAN
_SHORTEST_LEASH = 0.1  # of an input's range: how far one label can widen the frame


@entry()
def advance(
    sensor: Sensor,
    history: Floats,
    guard: Floats,
    inputs: Floats,
    receipts: Floats,
    schedule: Floats,
    answers: Floats,
    fired: Array,
    vectors: Array,
    row: int,
    label: int,
    T: Array,
) -> tuple[int, int]:
    """Go on from `inputs[row]` and `schedule[label]`. Returns where to resume, or (-1, -1) when all is done."""
    width = inputs.shape[1]
    while True:
        while label < len(schedule) and schedule[label, DUE] <= row:
            value, receipt = schedule[label, LABEL], receipts[int(schedule[label, RECEIPT])]
            is_correction = not math.isnan(schedule[label, REPLACES])
            label += 1
            is_usable = abs(value) <= LARGEST_NUMBER
            for j in range(width):
                is_usable &= abs(receipt[INPUTS + j]) <= LARGEST_NUMBER
            verdict = screen(guard, receipt, value, 0.0) if is_usable else HELD
            if verdict == HELD:
                continue
            for turn in range(0 if verdict == CONFIRMED else 1, 2):
                sample, given = (receipt, value) if turn else (guard[HELD_RECEIPT:], guard[HELD_LABEL])
                slot = find(history, sensor.ledger, sample[ROW]) if is_correction or not turn else -1
                _learn(sensor, history, sample, given, slot, fired, vectors, T)
            if needs_attention(history, sensor.ledger):
                return row, label
        if row == len(inputs):
            return -1, -1
        choose_mix(sensor, vectors)
        answer(sensor, inputs, row, answers, fired, vectors)
        receipt = receipts[len(receipts) - len(inputs) + row]
        receipt[ROW], receipt[SERVED] = sensor.ledger[ROWS], answers[row, VALUE]
        for j in range(width):
            receipt[INPUTS + j] = inputs[row, j]
        receipt[INPUTS + width] = sensor.ledger[ROWS] - sensor.notes[LAST_ROW]
        for each in range(FORECASTS):
            is_served = not math.isnan(receipt[SERVED])
            receipt[INPUTS + width + 1 + each] = vectors[FORECAST_VALUES, each] if is_served else math.nan
        sensor.ledger[ROWS] += 1
        row += 1


@helper()
def _learn(
    sensor: Sensor, history: Floats, receipt: Floats, label: float, slot: int, fired: Array, vectors: Array, T: Array
) -> None:
    """`slot` is where the history holds the label that this one corrects, or -1."""
    notes, ledger = sensor.notes, sensor.ledger
    notes[LOWEST] = label if label < notes[LOWEST] else notes[LOWEST]
    notes[HIGHEST] = label if label > notes[HIGHEST] else notes[HIGHEST]
    change = math.nan
    if slot >= 0:
        change, history[slot, KEPT_LABEL] = label - history[slot, KEPT_LABEL], label
    else:
        _score(sensor, receipt, label, vectors, T)
        remember(history, ledger, receipt, label)
        slot = slot_of(int(ledger[LABELS]) - 1)
    count = int(ledger[LABELS])
    if not notes[IS_BUILT] and (count <= 8 or count % 8 == 0):
        _find_frame(sensor, history)
        replay(sensor, history, count, fired, vectors, T)
    else:
        _follow(sensor, history, slot, change, count, fired, vectors, T)


@entry()
def replay(sensor: Sensor, history: Floats, count: int, fired: Array, vectors: Array, T: Array) -> None:
    """Start the filters afresh on the latest `count` labels. A built sensor's lines are not reset."""
    planes, covariances, inputs = sensor.planes, sensor.covariances, sensor.frame.shape[1]
    for plane in range(SLOW_DRIFT if sensor.notes[IS_BUILT] else 0, len(covariances)):
        temperament = T[plane if plane < FOLLOWERS else FOLLOWERS]
        for start in range(0, planes.shape[1], WIDTH):
            if not sensor.notes[IS_BUILT]:
                store(planes, (plane if plane < FOLLOWERS else plane - FOLLOWERS + SHARED, start), spread(0.0))
            for i in range(inputs + 1):
                store(covariances, (plane, i, start), spread(0.0))
        for i in range(inputs + 1):
            covariances[plane, i, i] = temperament[SLOPE_DOUBT if i < inputs else LEVEL_DOUBT]
    labels = int(sensor.ledger[LABELS])
    latest = sensor.notes[LAST_ROW]
    sensor.notes[LAST_ROW] = -1.0 if count else latest
    for number in range(labels - count, labels):
        _follow(sensor, history, slot_of(number), math.nan, number + 1, fired, vectors, T)


@helper()
def _follow(
    sensor: Sensor, history: Floats, slot: int, change: float, count: int, fired: Array, vectors: Array, T: Array
) -> None:
    """Move every plane towards the label at `slot`, the `count`th. With a `change`, it corrects one."""
    planes, covariances, notes = sensor.planes, sensor.covariances, sensor.notes
    inputs, label = sensor.frame.shape[1], history[slot, KEPT_LABEL]
    is_new = math.isnan(change)
    _widen(sensor, history, slot)
    strongest = forecast(sensor, history, slot, np.intp(INPUTS), fired, vectors)
    for j in range(inputs):
        x, support = history[slot, INPUTS + j], sensor.support
        if sensor.frame[FLOOR, j] <= x <= sensor.frame[CEILING, j]:
            support[strongest, 0, j] = x if x < support[strongest, 0, j] else support[strongest, 0, j]
            support[strongest, 1, j] = x if x > support[strongest, 1, j] else support[strongest, 1, j]

    # A label that newer ones have overtaken says less about now, and least to a filter that forgets quickly.
    lateness = (notes[LAST_ROW] - history[slot, ROW]) / (1 + notes[USUAL_AGE] / 16)
    if lateness <= 0:
        lateness, notes[LAST_ROW] = 0.0, history[slot, ROW]
    for follower in range(FOLLOWERS):
        noise = 1 + lateness * T[follower, 3] * 4
        doubt = find_gain(covariances, follower, vectors, POINT, GAINS)
        if is_new:
            miss = label - vectors[FORECAST_VALUES, FORECAST_OF[follower]]
            add_to(planes, follower, vectors, GAINS, miss / (noise + doubt))
            narrow(covariances, follower, vectors, GAINS, 1 / (noise + doubt), T[follower], 1.0)
        else:
            add_to(planes, follower, vectors, GAINS, change / (noise * noise + doubt))
    for term in range(LAST, LONG_MEAN + 1):
        memory = _MEAN_MEMORY[term - LAST]
        rate = 1 / (memory if memory < count else count) if lateness < memory - 1 or not lateness else 0.0
        planes[term, inputs] += rate * (label - notes[LEVEL] - planes[term, inputs] if is_new else change)

    # The rules share one miss, each by its weight and its doubt (a decoupled Kalman filter).
    rules, doubt = len(sensor.support), 1.0
    for rule in range(rules):
        weight = weight_of(fired, rule)
        if weight > T[6, 3]:
            doubt += weight * weight * find_gain(covariances, FOLLOWERS + rule, vectors, POINT, GAINS + rule)
    miss = label - vectors[FORECAST_VALUES, ADAPTED] if is_new else change
    for rule in range(rules):
        weight = weight_of(fired, rule)
        if weight > T[6, 3]:
            add_to(planes, SHARED + rule, vectors, GAINS + rule, weight * miss / doubt)
            if is_new:
                narrow(covariances, FOLLOWERS + rule, vectors, GAINS + rule, weight * weight / doubt, T[FOLLOWERS], weight)


@helper(forceinline=True)
def _widen(sensor: Sensor, history: Floats, slot: int) -> None:
    """Let the frame follow labelled inputs outwards, in steps so short that a wild one does little."""
    frame, is_stray = sensor.frame, False
    for j in range(frame.shape[1]):
        x, floor, ceiling = history[slot, INPUTS + j], frame[FLOOR, j], frame[CEILING, j]
        step = _SHORTEST_LEASH * (ceiling - floor) if frame[GAIN, j] else 0.0
        is_stray |= (x < floor) | (x > ceiling)
        if x < floor + step / 2:
            frame[FLOOR, j] = floor - step
        if x > ceiling - step / 2:
            frame[CEILING, j] = ceiling + step
    sensor.ledger[STRAYS] += is_stray


@helper()
def _score(sensor: Sensor, receipt: Floats, label: float, vectors: Array, T: Array) -> None:
    """Judge the forecasts as they were served, so that the mix suits however late the labels are."""
    notes, mixes, own = sensor.notes, sensor.mixes, INPUTS + sensor.frame.shape[1]
    miss = label - receipt[SERVED]
    if math.isnan(miss):
        return
    count = notes[SCORED] + 1 if notes[SCORED] < T[6, 0] else T[6, 0]
    rate = 1 / (count if count < T[6, 2] else T[6, 2])
    notes[SCORED] = count
    notes[USUAL_AGE] += rate * (receipt[own] - notes[USUAL_AGE])
    notes[SQUARED_ERROR] += rate * (miss * miss - notes[SQUARED_ERROR])
    store(vectors, (GAINS, 0), spread(0.0))
    for each in range(FORECASTS):
        vectors[GAINS, each] = label - receipt[own + 1 + each]
    misses = load(vectors, (GAINS, 0))
    # In units of the usual error, so that one bad spell is not remembered for ever.
    unit = notes[SQUARED_ERROR] + 1e-12 * total(misses * misses) + 1e-200
    for each in range(FORECASTS):
        before = load(mixes, (PRODUCTS + each,))
        store(mixes, (PRODUCTS + each,), multiply_add(misses * vectors[GAINS, each] / unit - before, 1 / count, before))
    for mix in (ALL_MIX, STEADY_MIX):
        improve_mix(mixes[PRODUCTS:], mixes, mix, STEADY if mix else FORECASTS, T[6, 1] / count, vectors, GAINS)


@helper()
def _find_frame(sensor: Sensor, history: Floats) -> None:
    """Before the first rebuild there is one rule, and the scales come from all labels so far."""
    frame, count = sensor.frame, int(sensor.ledger[LABELS])
    for column in range(KEPT_LABEL, history.shape[1]):
        smallest = largest = history[0, column]
        mean = squares = 0.0
        for slot in range(count):
            x = history[slot, column]
            smallest, largest = (x if x < smallest else smallest), (x if x > largest else largest)
            step = x - mean
            mean += step / (slot + 1)
            squares += step * (x - mean)
        if column == KEPT_LABEL:
            sensor.notes[LEVEL] = mean
            continue
        j, deviation = column - INPUTS, math.sqrt(squares / count)
        margin = 0.5 * (largest - smallest) + ROUNDING * abs(mean)
        frame[MEAN, j], frame[FLOOR, j], frame[CEILING, j] = mean, smallest - margin, largest + margin
        frame[GAIN, j] = 1 / deviation if deviation > ROUNDING * abs(mean) + 1e-100 else 0.0
        sensor.support[0, 0, j], sensor.support[0, 1, j] = smallest, largest
