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
    hole_errors: float = 1.0
    """A filtered input is suspect while the part of it that comes from holes may move the value this far."""
    least_effect: float = 0.3
    """An input that moves the value by fewer errors does not matter."""

    # Screening of labels
    surprise: float = 3.0
    """A label this far from its prediction waits for the next."""
    clip: float = 4.5
    """A lone surprise is learned as if it were only this far."""
    dispute: float = 8.0
    """A waiting label this far makes the value suspect."""
    familiar_margin: float = 0.25
    """A lone surprise this share of the labels' range beyond it is wild."""
    absurd_ranges: float = 100.0
    far_ranges: float = 1.0
    """A label whose input lies this many ranges beyond those learned waits too."""
    restless_runs: float = 2.5
    """With this many runs of surprises within `run_memory`, they are upsets and not jumps."""
    run_memory: float = 300.0
    settling_labels: float = 40.0
    """After a jump, its size is the mean of this many labels."""

    # Plane
    plane_memory: float = 2000.0
    slope_pooling: float = 0.02
    """The share of the slopes' common prior variance that even an idle input keeps."""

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

    # Transients
    has_drifting_planes: float = 1.0
    dense_rows: float = 6.0
    """With at most this many rows to a label, the next error is forecast from the last ones."""
    autoregression_memory: float = 4000.0

    # Limits
    warm_labels: float = 20.0
    input_margin: float = 0.25
    """An input this share of its range beyond what was learned is extrapolating."""
    value_margin: float = 0.15
    value_reach: float = 0.3
    """Shares of the labels' range beyond it: where a value stops being good, and where it stops."""
    variance_power: float = 0.35
    """How errors grow with the surface's own variance: less than its root, as the offset takes a part."""

    # Dynamics
    finds_products: float = 1.0
    least_improvement: float = 0.08
    """New dynamics must lower the squared error by this share."""


TUNING = record_type(*(field.name for field in fields(Tuning)))
