"""The refit of the `ridge` solver: a basis from a sample of the nodes and a few whole regions.

Adam descends the regions' loss, one block of neighbouring nodes a step, so the work is fixed in advance.
"""

# mypy: warn-return-any=False

import numpy as np

from streamcell.operators.learning.factor import WIDTH, factor_size, padded
from streamcell.operators.learning.learner import Floats
from streamcell.operators.learning.refit import Job
from streamcell.operators.rbf import basis as b
from streamcell.operators.rbf.descent import LOGS, apply, block_loss, descend, places_of
from streamcell.operators.rbf.regions import NODE_INPUTS, NODE_LABEL, NODE_ROW
from streamcell.operators.simd import aligned_zeros

# Of A0 to FAST.
_USUAL = np.log([0.1, 0.5, 0.2, 0.1, 0.03, 0.05, 0.02, 0.05, 0.1, 1 / 1500, 1 / 20])
_LEAST = np.log([1e-12] * 9 + [1e-6, 1e-3])
_MOST = np.log([1e5] * 8 + [10, 0.1, 2])

_OUTGROWN = 3  # times the span of an input's bounds
_BLOCK = 160  # nodes
_PENALTIES = np.logspace(-6, 1.5, 16)[:, None]  # on the trend, for each label


def unsettled(settings: Floats) -> Floats:
    """A start from which a refit soon finds drift, however still the stream has been."""
    settings = settings.copy()
    if len(settings):
        settings[b.BG : b.BM + 1] = np.maximum(settings[b.BG : b.BM + 1], settings[b.AG : b.AM + 1] - 1)
        settings[b.B0 : LOGS - 1] = np.maximum(settings[b.B0 : LOGS - 1], _USUAL[b.B0 : -1] - 1)
    return settings


def tune(job: Job) -> tuple[Floats, Floats]:
    """A basis, and the settings from which the next refit starts.

    `sample` holds nodes from everywhere, and `nodes` those of a few regions, `counts` in each. `basis` is the
    one in use and `settings` are its settings, or empty. The optimiser takes `steps` steps.
    """
    sample = job["sample"]
    old = b.columns(job["basis"])[:, : -b.PROJECTIONS]
    is_outgrown = np.ptp(sample[:, NODE_INPUTS:], axis=0) > _OUTGROWN * (old[b.HIGH] - old[b.LOW])
    # The few labels on new ground must count in every fold of the trend's validation.
    order = np.argsort(sample[:, NODE_ROW], kind="stable")
    basis = frame(
        sample[np.concatenate([order[fold::4] for fold in range(4)]) if is_outgrown.any() else order]
    )
    problem = Problem(basis, _blocks(job), is_timed=np.ptp(sample[:, NODE_ROW]) > 0)
    settings = job["settings"] if len(job["settings"]) else problem.usual
    settings = np.clip(settings, problem.least, problem.most)
    # An input that was idle says little as yet, so what was learned without it still holds.
    for axis in np.flatnonzero(is_outgrown).tolist():
        weights, projections = places_of(axis, problem.n_inputs)
        settings[weights], settings[projections] = problem.usual[weights] - 6, 0
    order = np.random.default_rng(len(job["nodes"])).permutation(len(problem.blocks))
    moments = np.zeros((2, len(settings)))
    for step in range(steps := job["steps"]):
        gradient = problem.loss(settings, order[step % len(order)])[1]
        if not descend(settings, gradient, problem.limits, moments, step, steps):
            # Only rounding gives such a slope: the nodes are too dense for so little noise.
            problem.least[b.NOISE] = settings[b.NOISE] = min(np.log(10 * basis[b.NOISE]), _MOST[b.NOISE])
    apply(basis, settings, problem.w_scale)
    _weigh_cuts(basis)
    return basis, settings


def cut_merit(ordered: Floats) -> float:
    """Near 0 for an input with a few levels, as on a grid: slabs of two or three cannot interpolate across it."""
    levels = int(np.count_nonzero(ordered[1:] > ordered[:-1])) + 1
    return 1.0 if levels <= 2 else min(levels / 12, 1.0) ** 8


def _blocks(job: Job) -> list[Floats]:
    """The regions, halved until each is cheap enough for one step."""
    pending = np.split(job["nodes"], np.cumsum(job["counts"][:-1]))
    table = b.columns(job["basis"])[:, : -b.PROJECTIONS]
    blocks = []
    while pending:
        block = pending.pop()
        if len(block) <= _BLOCK:
            blocks.append(block)
        else:
            inputs = block[:, NODE_INPUTS:]
            variation = (inputs.std(axis=0) * table[b.PER_SCALE]) ** 2 * table[b.CUT_WEIGHT]
            axis = np.argmax(variation * [cut_merit(ordered) for ordered in np.sort(inputs.T)])
            pending += np.array_split(block[np.argsort(inputs[:, axis], kind="stable")], 2)
    return [block for block in blocks if len(block)]


def frame(sample: Floats) -> Floats:
    """A basis with the inputs' centres, scales, bends and bounds, and the trend."""
    inputs, labels = np.ascontiguousarray(sample[:, NODE_INPUTS:].T), sample[:, NODE_LABEL]
    n_inputs = len(inputs)
    basis = np.zeros(b.basis_size(n_inputs))
    table = b.columns(basis)[:, :n_inputs]

    # The few values that lie very far from the rest must not set a scale. A stream's have passed its checks.
    is_table = len(labels) >= 8 and sample[-1, NODE_ROW] < 0
    ordered, trim = np.sort(inputs), max(1, len(labels) // 100) * is_table
    low, median, high = (ordered[:, [place]] for place in (trim, len(labels) // 2, -1 - trim))
    tame = np.where((np.abs(inputs - median) <= 10 * (high - low)) | (high == low), inputs, median)
    least, most = tame.min(axis=1), tame.max(axis=1)
    varies = most - least > 1e-13 * np.abs(most) + 1e-150
    table[b.LOW], table[b.HIGH] = 2 * least - most, 2 * most - least
    table[b.CENTRE] = centre = tame.mean(axis=1)
    np.divide(1.0, tame.std(axis=1), out=table[b.PER_SCALE], where=varies)
    z = (tame - centre[:, None]) * table[b.PER_SCALE][:, None]

    # The bend is steepest at the end where the values crowd.
    table[b.PIVOT] = np.where((z * z * z).mean(axis=1) > -0.2, low[:, 0], high[:, 0])
    reach = np.abs(median[:, 0] - table[b.PIVOT]) * table[b.PER_SCALE]
    table[b.PER_REACH] = table[b.PER_SCALE] / np.maximum(reach, 0.2)
    w = _bend(table, tame)
    np.divide(1.0, w.std(axis=1), out=table[b.W_MIX], where=varies)

    level = labels.mean()
    slopes = _ridge(z, labels - level)
    basis[b.AMPLITUDE] = np.var(labels - slopes @ z) + 1e-9 * labels.var()
    table[b.TREND] = slopes
    basis[b.LEVEL] = level
    basis[b.AMPLITUDE] += (1e-13 * level) ** 2 + 1e-200
    return basis


def _bend(table: Floats, inputs: Floats) -> Floats:
    v = (inputs - table[b.PIVOT][:, None]) * table[b.PER_REACH][:, None]
    return v / (1 + np.abs(v))


def _ridge(features: Floats, labels: Floats) -> Floats:
    """Slopes under the penalty that best predicts held-out stretches of time: neighbouring rows err alike."""
    penalties = len(labels) * _PENALTIES
    gram, moments = features @ features.T, features @ labels

    def slopes(gram: Floats, moments: Floats) -> Floats:
        spectrum, axes = np.linalg.eigh(gram)
        return (moments @ axes / (np.maximum(spectrum, 0) + penalties)) @ axes.T

    errors = np.zeros(len(penalties))
    for part, wanted in zip(np.array_split(features, 4, axis=1), np.array_split(labels, 4), strict=True):
        errors += ((slopes(gram - part @ part.T, moments - part @ wanted) @ part - wanted) ** 2).sum(axis=1)
    # Of penalties that do about as well, the largest.
    return slopes(gram, moments)[np.flatnonzero(errors <= errors.min() * (1 + 5 / len(labels)))[-1]]


def _weigh_cuts(basis: Floats) -> None:
    """How fast the surface changes along each input, which picks the axis of a cut."""
    table = b.columns(basis)
    n_inputs = table.shape[1] - b.PROJECTIONS
    gaussian, matern = basis[b.AG] + basis[b.BG], basis[b.AM] + basis[b.AH] + basis[b.BM]
    weights = gaussian * table[b.GAUSSIAN_WEIGHT] + matern * table[b.MATERN_WEIGHT]
    table[b.CUT_WEIGHT, :n_inputs] = (
        weights[:n_inputs] + weights[n_inputs:] @ table[b.PROJECTION :, :n_inputs] ** 2
    )


class Problem:
    """The blocks' loss plus a prior, as a function of the optimiser's settings."""

    def __init__(self, basis: Floats, blocks: list[Floats], is_timed: bool) -> None:
        self.basis, self.table, self.blocks = basis, b.columns(basis), blocks
        self.axes = axes = self.table.shape[1]
        self.n_inputs = n_inputs = axes - b.PROJECTIONS
        self.w_scale = self.table[b.W_MIX, :n_inputs].copy()
        self.prepared: dict[int, tuple[Floats, Floats, Floats, Floats]] = {}
        self.nodes = sum(map(len, blocks))
        capacity = padded(max(map(len, blocks)))
        self.factor = aligned_zeros(factor_size(capacity))
        self.scratch = aligned_zeros(4, padded(max(capacity, axes + 1)))

        # One projection starts along the trend, and the others at fixed, unrelated directions.
        directions = (
            np.cos(np.outer(np.arange(b.PROJECTIONS), np.arange(n_inputs) + 0.5) * 1.9) / n_inputs**0.5
        )
        slopes = self.table[b.TREND, :n_inputs]
        directions[0] = slopes / (np.linalg.norm(slopes) + 1e-300)
        weights = np.log(np.repeat([0.25 / n_inputs, 0.1], [n_inputs, b.PROJECTIONS]))
        self.usual = np.concatenate(
            [_USUAL, [0.8], weights, weights + 1, np.full(n_inputs, 0.1), 0.5 * directions.ravel()]
        )
        sizes = [1, 2 * axes, n_inputs, n_inputs * b.PROJECTIONS]
        self.limits = np.empty((3, len(self.usual)))
        unit, self.least, self.most = self.limits
        unit[:] = np.append(np.ones(LOGS), np.repeat([0.3, 1, 0.3, 0.4 / n_inputs**0.5], sizes))
        self.least[:] = np.append(_LEAST, np.repeat([0, -20, 0, -10], sizes))
        self.most[:] = np.append(_MOST, np.repeat([1, 9, 1.2, 10], sizes))
        if not is_timed:
            self.most[b.B0 : b.NOISE] = self.least[b.B0 : b.NOISE]

    def loss(self, settings: Floats, block: int) -> tuple[float, Floats]:
        """One block's loss with its share of the prior, and the gradient."""
        apply(self.basis, settings, self.w_scale)
        prepared, gradient = self.prepared.get(block) or self._prepare(block), np.empty(len(settings))
        space = self.factor, self.scratch, np.zeros((len(self.basis), WIDTH)), np.zeros(len(prepared[2]))
        share = max(len(self.blocks[block]) / self.nodes, 0.2)
        return block_loss(self.basis, settings, self.usual, share, prepared, space, gradient), gradient

    def _prepare(self, block: int) -> tuple[Floats, Floats, Floats, Floats]:
        """What no setting changes, as arrays of groups of eight nodes by fields by lanes."""
        nodes, table = self.blocks[block], self.table[:, : self.n_inputs]
        groups = np.resize(nodes, (padded(len(nodes)) // WIDTH, WIDTH, nodes.shape[1])).transpose(0, 2, 1)
        inputs = np.ascontiguousarray(groups[:, NODE_INPUTS:])
        z = np.clip(
            (inputs - table[b.CENTRE, :, None]) * table[b.PER_SCALE, :, None], -b.FARTHEST, b.FARTHEST
        )
        points = aligned_zeros(len(groups), self.axes + 1, WIDTH)
        points[:, -1] = groups[:, NODE_ROW]
        bounded = np.clip(nodes[:, NODE_INPUTS:], table[b.LOW], table[b.HIGH]) - table[b.CENTRE]
        targets = nodes[:, NODE_LABEL] - self.basis[b.LEVEL] - bounded * table[b.PER_SCALE] @ table[b.TREND]
        self.prepared[block] = z, _bend(table, inputs) * self.w_scale[:, None] - z, points.ravel(), targets
        return self.prepared[block]
