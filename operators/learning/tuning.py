"""The numbers that tune the layers. Each model has one record of them; `benchmarks ablation` shows their worth."""

from dataclasses import dataclass, fields

from streamcell.operators.learning.records import record_type


@dataclass(frozen=True)
class Tuning:
    """Memories are in labels, and errors in the standard deviations that are usual."""

    # Checks
    spike_steps: float = 2.5
    """A spike is this many times an input's largest step."""
    step_memory: float = 5000.0
    """In rows: how long a large step stays usual."""
    frozen_rows: float = 6.0
    frozen_rests: float = 3.0
    """A frozen input has stood still for `frozen_rows` more than this many times its longest rest."""
    resting_labels: float = 16.0
    resting_rows: float = 300.0
    """Labels that agree with a still input, over this many of both, show that it really rests."""
    gap_scans: float = 3.5
    pace_change: float = 0.2
    pace_rows: float = 200.0
    """Rows whose period has changed by this logarithm are suspect, and after so many the dynamics are restated."""
    hole_errors: float = 1.0
    """A filtered input is suspect while the part of it that comes from holes may move the value this far."""
    least_effect: float = 0.3
    """An input that moves the value by fewer errors does not matter."""

    # Screening of labels
    surprise: float = 3.0
    """A label this far from its prediction waits for the next."""
    wander_share: float = 1.05
    """The usual error is at least this share of the offset's own wandering."""
    first_clip: float = 4.0
    clip: float = 7.0
    common_surprises: float = 0.015
    """A lone surprise beyond `clip`, or at first `first_clip`, is dropped. Where this share of labels surprise, it
    is cut to `clip`."""
    dispute: float = 8.0
    """A waiting label this far makes the value suspect."""
    familiar_margin: float = 0.25
    """A lone surprise this share of the labels' range beyond it is wild."""
    absurd_ranges: float = 100.0
    far_ranges: float = 1.0
    """A label whose input lies this many ranges beyond those learned waits too."""
    belying_labels: float = 48.0
    belying_rows: float = 2000.0
    """A far input with usual labels is taken for broken over this many of both, and then for re-ranged."""
    grade_labels: float = 8.0
    """A plant that seems down is at a new grade once so many labels have varied about a plausible level."""
    restless_runs: float = 2.5
    """With this many runs of surprises within `run_memory`, they are upsets and not jumps."""
    run_memory: float = 1000.0
    jump_runs: float = 0.2
    """What a jump counts for among those runs."""
    jump_size: float = 2.5
    """A jump is this many times the wandering of the offset; more as that wandering lasts from label to label."""
    step_spreads: float = 0.5
    step_errors: float = 6.0
    """Just after an input has stepped by `step_spreads`, a jump must be `step_errors` of those usual at such steps."""
    shift_signal: float = 3.5
    """Errors that lean to one side by this many of their usual leanings are a jump too."""
    upset_spreads: float = 2.3
    rare_spreads: float = 4.5
    """A surprise is an upset of the plant if an input is `rare_spreads` from its mean; or `upset_spreads` from it,
    where labels have lately surprised."""
    upset_ranges: float = 6.0
    """An upset's label lies within this many ranges of the labels' mean."""
    bias_gain: float = 0.7
    """While an input has failed, the share of each label's error that the value takes."""
    first_confirmed: float = 1.5
    """Surprises' worth of belief that a surprise lasts only if ordinary errors do."""
    settling_labels: float = 40.0
    """After a jump, its size is the mean of this many labels."""

    # Plane
    plane_memory: float = 2000.0
    slope_pooling: float = 0.02
    """The share of the slopes' common prior variance that even an idle input keeps."""
    crowded_pooling: float = 0.7
    """With no more labels than channels, the weight of the common prior in each slope's own."""

    # Offset
    mix_memory: float = 600.0
    mix_caution: float = 6.0
    """Labels' worth of belief in the first shares."""
    surface_handicap: float = 0.15
    """What the surface must gain over the plane, in squared errors times the root of the labels."""
    transient_handicap: float = 0.3
    error_memory: float = 200.0
    unit_drift: float = 0.03
    """In a fleet: the least share of a label's error that goes to its unit's offset."""

    misfit: float = 6.0
    """In a fleet: a unit whose recent squared errors are this many usual ones teaches the others nothing."""

    # Transients
    has_drifting_planes: float = 1.0
    dense_rows: float = 6.0
    """With at most this many rows to a label, the next error is forecast from the last ones."""
    autoregression_memory: float = 4000.0

    # Limits
    warm_labels: float = 20.0
    input_margin: float = 0.25
    """An input this share of its range beyond what was learned is extrapolating."""
    proving_labels: float = 4.0
    """Far inputs that have been learned stay extrapolating until so many labels in a row were no surprise there."""
    value_margin: float = 0.15
    value_reach: float = 0.3
    """Shares of the labels' range beyond it: where a value stops being good, and where it stops."""
    variance_power: float = 0.35
    """How errors grow with the surface's own variance: less than its root, as the offset takes a part."""

    # Dynamics
    finds_products: float = 1.0
    term_charge: float = 1.0
    """A factor on what the criterion charges for each term."""
    kept_effect: float = 0.5
    """An input that moves the value by this many errors stays as it is, even if the search passes it over."""
    least_improvement: float = 0.08
    dense_improvement: float = 0.5
    """New dynamics must lower the squared error by this share; more if the autoregression already follows them."""


TUNING = record_type(*(field.name for field in fields(Tuning)))
