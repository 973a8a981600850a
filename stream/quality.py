"""How far a value can be trusted. A step's output is never better than its inputs."""

# From best to worst. A suspect value is served, but should not be acted on unchecked.
GOOD, STALE, EXTRAPOLATING, SUSPECT, WARMING_UP, BAD_INPUT = range(6)
QUALITY_NAMES = ("good", "stale", "extrapolating", "suspect", "warming_up", "bad_input")
