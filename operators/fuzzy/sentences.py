"""Rules and explanations in the user's names and units."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Condition:
    """Fully true from `low` to `high`, and half true at `half_low` and `half_high`. An open side is infinite."""

    name: Hashable
    low: float
    high: float
    half_low: float
    half_high: float
    step: float = field(default=0.0, repr=False)  # differences smaller than this are not printed

    def __str__(self) -> str:
        step = min(self.step, (self.low - self.half_low) / 4 if math.isfinite(self.low) else math.inf)
        step = min(step, (self.half_high - self.high) / 4 if math.isfinite(self.high) else math.inf)
        low, high, half_low, half_high = (
            rounded(edge, step) for edge in (self.low, self.high, self.half_low, self.half_high)
        )
        if math.isinf(self.low):
            return f"{self.name} is below {high} (half at {half_high})"
        if math.isinf(self.high):
            return f"{self.name} is above {low} (half at {half_low})"
        place = f"near {low}" if low == high else f"between {low} and {high}"
        return f"{self.name} is {place} (half at {half_low} and {half_high})"


@dataclass(frozen=True, repr=False)
class Rule:
    """Where the conditions hold, the target is `intercept + sum(slopes[name] * x[name])`.

    The attributes are exact. The sentence is rounded, and leaves out slopes too small to matter.
    """

    number: int  # its place in `rules()`, and the `<output>_rule` of a stream
    conditions: tuple[Condition, ...]
    slopes: Mapping[Hashable, float]
    intercept: float
    share: float  # of the remembered rows, those in which it is the strongest
    sentence: str

    def __repr__(self) -> str:
        return self.sentence


@dataclass(frozen=True)
class Firing:
    """A rule's part in one value: the value is the sum of `weight * value` over the rules that fired."""

    rule: Rule
    weight: float
    value: float


@dataclass(frozen=True, repr=False)
class Explanation:
    """How one sample got its value. `firings` has the strongest rule first."""

    value: float | None
    quality: str
    firings: tuple[Firing, ...]

    def __repr__(self) -> str:
        if self.value is None:
            return f"No value ({self.quality})."
        lines = [f"{self.value:.6g} ({self.quality})"]
        shown = [firing for firing in self.firings if firing.weight >= 0.02]
        lines += [f"{f.weight:4.0%} rule {f.rule.number} gives {f.value:.6g}: {f.rule}" for f in shown]
        if rest := self.firings[len(shown) :]:
            lines.append(f"{sum(firing.weight for firing in rest):4.0%} from {len(rest)} weaker rule(s)")
        return "\n".join(lines)


def rounded(number: float, step: float) -> str:
    """With just enough digits to tell apart numbers that differ by `step`."""
    if not math.isfinite(number) or not 0 < step < math.inf:
        return f"{number:.6g}"
    return f"{round(number, -math.floor(math.log10(step))) + 0.0:.15g}"


def formula(
    names: Sequence[Hashable],
    slopes: Sequence[float],
    intercept: float,
    centre: Sequence[float],
    spreads: Sequence[float],
    tolerance: float,
) -> str:
    """A plane as text, for inputs near `centre` that vary by `spreads`.

    Terms are left out while together they move the value by less than `tolerance`. What is left out or
    rounded away goes into the constant, so that the text is right at the centre.
    """
    effects = [abs(slope) * spread for slope, spread in zip(slopes, spreads, strict=True)]
    terms, omitted = {}, 0.0
    for j in sorted(range(len(names)), key=effects.__getitem__):
        omitted = math.hypot(omitted, effects[j])
        shown = 0.0
        if omitted > tolerance or effects[j] > tolerance / 2:
            digits = rounded(abs(slopes[j]), min(abs(slopes[j]) / 100, tolerance / spreads[j] / 10))
            digits = f"{float(digits):.6g}"
            shown = math.copysign(float(digits), slopes[j])
            terms[j] = f" {'+' if shown > 0 else '-'} {digits} * {names[j]}"
        intercept += (slopes[j] - shown) * centre[j]
    return rounded(intercept, tolerance / 10) + "".join(terms[j] for j in sorted(terms))


def sentence(premises: Sequence[object], target: Hashable, conclusion: str, is_alone: bool) -> str:
    if not premises:
        return f"{'Always' if is_alone else 'In the background everywhere'}, {target} = {conclusion}."
    return f"If {' and '.join(map(str, premises))}, then {target} = {conclusion}."
