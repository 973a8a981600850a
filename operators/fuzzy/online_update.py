"""How tuned rules learn from each label of a stream."""

import math

import numpy as np

from streamcell.operators.fuzzy.filters import (
    LEVEL_DOUBT,
    LEVEL_DRIFT,
    SLOPE_DOUBT,
    add_to,
    find_gain,
    improve_mix,
    narrow,
)
from streamcell.operators.fuzzy.firing import FIRST, WIDTH, Array, constant, load, spread
from streamcell.operators.fuzzy.history import LABEL as KEPT_LABEL
from streamcell.operators.fuzzy.history import LABELS, ROWS, STRAYS, find, needs_attention, remember, slot_of
from streamcell.operators.fuzzy.scaling import CEILING, FLOOR, GAIN, MEAN, ROUNDING
from streamcell.operators.fuzzy.serving import (
    ADAPTED,
    ALL_MIX,
    AS_BUILT,
    BACKLOG,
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
    MIX,
    POINT,
    PRODUCTS,
    SCORED,
    SHARED,
    SQUARED_ERROR,
    STEADY,
    STEADY_MIX,
    USUAL_AGE,
    Sensor,
    answer,
    choose_mix,
    fire_rules,
    forecast,
    weight_of,
)
from streamcell.operators.jit import inlined, inner, lean
from streamcell.operators.learning.guard import CONFIRMED, HELD, HELD_LABEL, HELD_RECEIPT, screen
from streamcell.operators.learning.learner import (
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
from streamcell.operators.simd import fma, store, total

# After a receipt's inputs: the sample's age, then each forecast as it was served.
OWN_COLUMNS = 1 + FORECASTS

# With fewer labels than this and no rules, the filters start again at the next label, or pair of labels.
YOUNG = 16

# A row for each follower, then one for every rule's shift. `filters` names the columns.
TEMPERAMENTS = np.array(
    [
        [10.0, 100.0, 1e-6, 1e-5],  # SLOW_LINE
        [1.0, 100.0, 1e-3, 0.05],  # QUICK_LINE
        [0.1, 1.0, 1e-6, 1e-4],  # SLOW_DRIFT
        [0.1, 1.0, 1e-4, 1e-2],  # MIDDLE_DRIFT
        [0.3, 1.0, 1e-3, 3.0],  # QUICK_DRIFT
        [0.2, 0.2, 1e-4, 1e-4],
    ]
)
# The slopes' and the level's before the first rebuild, when every plane starts from nothing.
_EARLY_DOUBTS = np.array([[4.0, 100.0], [0.4, 100.0], *[[1.0, 1.0]] * 4])
_FIRST_INPUT = constant(INPUTS)
_MEAN_MEMORY = np.array([1.0, 8.0, 500.0])  # labels, for LAST, RECENT_MEAN and LONG_MEAN
_MIX_MEMORY, _ERROR_MEMORY = 400.0, 20.0  # labels
_CAUTION, _FIRST_CAUTION = (
    4.0,
    6.0,
)  # labels' worth of belief in equal shares: in any mix, and in a new model's
# By forecast, in labels' worth of squared error. While labels are few, planes that follow them are the best bet,
# and forecasts that ignore the inputs the worst.
_HANDICAPS = np.pad([0.0, 0, -8, 20, -5, 0, -6, 0, 20, 20], (0, WIDTH - FORECASTS))
_FAINTEST = 0.05  # a rule with less weight does not learn the label
_LEASH = 0.1  # of an input's range: how far one label can widen the frame


@lean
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
) -> tuple[int, int]:
    """Go on from `inputs[row]` and `schedule[label]`. Without receipts, the rows are only queries.

    Returns where to resume once the history has had attention, or (-1, -1) when all is done. Helpers are
    called from here, not from each other: each level of calls is compiled anew with all those below it.
    """
    notes, ledger = sensor.notes, sensor.ledger
    choose_mix(sensor, vectors)
    while True:
        is_label = label < len(schedule) and schedule[label, DUE] <= row
        corrected, change = -1, math.nan
        if is_label and not notes[BACKLOG]:
            value, receipt = schedule[label, LABEL], receipts[int(schedule[label, RECEIPT])]
            is_correction = not math.isnan(schedule[label, REPLACES])
            label += 1
            is_usable = abs(value) <= LARGEST_NUMBER
            for j in range(inputs.shape[1]):
                is_usable &= abs(receipt[INPUTS + j]) <= LARGEST_NUMBER
            verdict = screen(guard, receipt, value, 0.0) if is_usable else HELD
            if verdict == HELD:
                continue
            for turn in range(0 if verdict == CONFIRMED else 1, 2):
                sample, given = (receipt, value) if turn else (guard[HELD_RECEIPT:], guard[HELD_LABEL])
                notes[LOWEST] = given if given < notes[LOWEST] else notes[LOWEST]
                notes[HIGHEST] = given if given > notes[HIGHEST] else notes[HIGHEST]
                slot = find(history, ledger, sample[ROW]) if is_correction or not turn else -1
                if slot >= 0:
                    corrected, change = slot, given - history[slot, KEPT_LABEL]
                    history[slot, KEPT_LABEL] = given
                else:
                    _score(sensor, sample, given, vectors)
                    remember(history, ledger, sample, given)
                    notes[BACKLOG] += 1
            if not notes[IS_BUILT] and (
                ledger[LABELS] <= YOUNG + 1 or ledger[LABELS] % 8 == 0 or corrected >= 0
            ):
                _start_again(sensor, history)
                corrected, change = -1, math.nan

        if notes[BACKLOG] or corrected >= 0:
            while notes[BACKLOG] or corrected >= 0:
                count = int(ledger[LABELS] - notes[BACKLOG]) + (corrected < 0)
                slot = slot_of(count - 1) if corrected < 0 else corrected
                _widen(sensor, history[slot])
                strongest = fire_rules(sensor, history, slot, _FIRST_INPUT, fired, vectors)
                forecast(sensor, fired, vectors)
                _follow(sensor, history[slot], change, count, strongest, fired, vectors)
                notes[BACKLOG] -= corrected < 0
                corrected, change = -1, math.nan
            choose_mix(sensor, vectors)
            if needs_attention(history, ledger):
                return row, label
        elif row == len(inputs):
            return -1, -1
        else:
            strongest = fire_rules(sensor, inputs, row, FIRST, fired, vectors)
            if len(receipts) or vectors[MIX, AS_BUILT] != 1:
                forecast(sensor, fired, vectors)
            answer(sensor, inputs, row, strongest, vectors, answers)
            if len(receipts):
                receipt = receipts[len(receipts) - len(inputs) + row]
                _write_receipt(sensor, inputs[row], answers[row, VALUE], vectors, receipt)
                choose_mix(sensor, vectors)
            row += 1


@inner
def _write_receipt(sensor: Sensor, sample: Floats, value: float, vectors: Array, receipt: Floats) -> None:
    own = INPUTS + len(sample)
    receipt[ROW], receipt[SERVED] = sensor.ledger[ROWS], value
    for j in range(len(sample)):
        receipt[INPUTS + j] = sample[j]
    receipt[own] = sensor.ledger[ROWS] - sensor.notes[LAST_ROW]
    for each in range(FORECASTS):
        receipt[own + 1 + each] = value if math.isnan(value) else vectors[FORECAST_VALUES, each]
    sensor.ledger[ROWS] += 1


@inner
def _follow(
    sensor: Sensor, sample: Floats, change: float, count: int, strongest: int, fired: Array, vectors: Array
) -> None:
    """Move every plane towards the `count`th label, after `forecast`. With a `change`, it corrects one."""
    planes, covariances, notes = sensor.planes, sensor.covariances, sensor.notes
    inputs, label = sensor.frame.shape[1], sample[KEPT_LABEL]
    is_new = math.isnan(change)
    for j in range(inputs):
        x, support = sample[INPUTS + j], sensor.support
        if sensor.frame[FLOOR, j] <= x <= sensor.frame[CEILING, j]:
            support[strongest, 0, j] = x if x < support[strongest, 0, j] else support[strongest, 0, j]
            support[strongest, 1, j] = x if x > support[strongest, 1, j] else support[strongest, 1, j]

    # A label that newer ones have overtaken says less about now, and least to a filter that forgets quickly.
    lateness = (notes[LAST_ROW] - sample[ROW]) / (1 + notes[USUAL_AGE] / 16)
    if lateness <= 0:
        lateness, notes[LAST_ROW] = 0.0, sample[ROW]
    for follower in range(FOLLOWERS):
        noise = 1 + lateness * math.sqrt(TEMPERAMENTS[follower, LEVEL_DRIFT])
        noise *= noise
        doubt = find_gain(covariances, follower, vectors, POINT, GAINS)
        if is_new:
            miss = label - vectors[FORECAST_VALUES, FORECAST_OF[follower]]
            add_to(planes, follower, vectors, GAINS, miss / (noise + doubt))
            narrow(covariances, follower, vectors, GAINS, 1 / (noise + doubt), TEMPERAMENTS[follower], 1.0)
        else:
            add_to(planes, follower, vectors, GAINS, change / (noise * (1 + doubt)))
    for term in range(LAST, LONG_MEAN + 1):
        memory = _MEAN_MEMORY[term - LAST]
        rate = 1 / (memory if memory < count else count)
        rate *= 0.0 if term == LAST and lateness else 1 / (1 + lateness * rate) / (1 + lateness * rate)
        planes[term, inputs] += rate * (label - notes[LEVEL] - planes[term, inputs] if is_new else change)

    # The rules share one miss, each by its weight and its doubt (a decoupled Kalman filter).
    rules, doubt = len(sensor.support), 1.0
    for rule in range(rules):
        weight = weight_of(fired, rule)
        if weight > _FAINTEST:
            doubt += weight * weight * find_gain(covariances, FOLLOWERS + rule, vectors, POINT, GAINS + rule)
    miss = label - vectors[FORECAST_VALUES, ADAPTED] if is_new else change
    for rule in range(rules):
        weight = weight_of(fired, rule)
        if weight > _FAINTEST:
            add_to(planes, SHARED + rule, vectors, GAINS + rule, weight * miss / doubt)
            if is_new:
                share = weight * weight / doubt
                narrow(covariances, FOLLOWERS + rule, vectors, GAINS + rule, share, TEMPERAMENTS[-1], weight)


@inlined
def _widen(sensor: Sensor, sample: Floats) -> None:
    """Let the frame follow labelled inputs outwards, in steps so short that a wild one does little."""
    frame, is_stray = sensor.frame, False
    for j in range(frame.shape[1]):
        x, floor, ceiling = sample[INPUTS + j], frame[FLOOR, j], frame[CEILING, j]
        step = _LEASH * (ceiling - floor) if frame[GAIN, j] else 0.0
        is_stray |= (x < floor) | (x > ceiling)
        if x < floor + step / 2:
            frame[FLOOR, j] = floor - step
        if x > ceiling - step / 2:
            frame[CEILING, j] = ceiling + step
    sensor.ledger[STRAYS] += is_stray


@inner
def _score(sensor: Sensor, receipt: Floats, label: float, vectors: Array) -> None:
    """Judge the forecasts as they were served, so that the mix suits however late the labels are."""
    notes, mixes, own = sensor.notes, sensor.mixes, INPUTS + sensor.frame.shape[1]
    miss = label - receipt[SERVED]
    if math.isnan(miss):
        return
    count = notes[SCORED] + 1 if notes[SCORED] < _MIX_MEMORY else _MIX_MEMORY
    rate = 1 / (count if count < _ERROR_MEMORY else _ERROR_MEMORY)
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
        products = misses * vectors[GAINS, each] / unit
        store(mixes, (PRODUCTS + each,), fma(products - before, 1 / count, before))
    youth = 1 / min(sensor.ledger[LABELS] + 1, _MIX_MEMORY)
    caution, handicaps = _CAUTION / count + _FIRST_CAUTION * youth, load(_HANDICAPS, 0) * youth
    for mix in (ALL_MIX, STEADY_MIX):
        members = STEADY if mix else FORECASTS
        improve_mix(mixes[PRODUCTS:], mixes, mix, members, caution, handicaps, vectors, GAINS)


@inner
def _start_again(sensor: Sensor, history: Floats) -> None:
    """Before the first rebuild: take the scales from all labels so far, and follow those labels again."""
    frame, planes, covariances = sensor.frame, sensor.planes, sensor.covariances
    count, inputs = int(sensor.ledger[LABELS]), frame.shape[1]
    sensor.notes[BACKLOG], sensor.notes[LAST_ROW] = count, -1.0
    for start in range(0, planes.shape[1], WIDTH):
        for plane in range(len(planes)):
            store(planes, (plane, start), spread(0.0))
        for plane in range(len(covariances)):
            for i in range(inputs + 1):
                store(covariances, (plane, i, start), spread(0.0))
    for plane in range(len(covariances)):
        for i in range(inputs + 1):
            covariances[plane, i, i] = _EARLY_DOUBTS[plane, SLOPE_DOUBT if i < inputs else LEVEL_DOUBT]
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
