import doctest
import itertools

import numpy as np
import pytest

from streamcell.operators.cellular import network as module
from streamcell.operators.cellular.network import CellularNetwork
from streamcell.stream.errors import InputError


def around(cells, boundary):
    padded = np.pad(cells, 1, mode="edge") if boundary is None else np.pad(cells, 1, constant_values=boundary)
    height, width = cells.shape
    return np.dstack([padded[i : i + height, j : j + width] for i in range(3) for j in range(3)])


def integrate(net, inputs, state, steps, time_step):
    u = around(inputs, net.boundary)
    drive = u @ net.b1 + np.einsum("hwk,km,hwm->hw", u, net.b2, u) + net.bias
    for _ in range(steps):
        y = around(np.clip(state, -1, 1), net.boundary)
        state = state + time_step * (-state + y @ net.a1 + np.einsum("hwk,km,hwm->hw", y, net.a2, y) + drive)
    return state


@pytest.mark.parametrize("boundary", [None, -1.0, 0.3])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (8, 8), (13, 71)])
def test_states_follow_the_equation(shape, boundary):
    rng = np.random.default_rng(0)
    net = CellularNetwork(*rng.normal(0, 0.2, (2, 9)), *rng.normal(0, 0.05, (2, 9, 9)), 0.1, boundary)
    inputs, initial = rng.uniform(-1, 1, (2, 3, *shape))
    result = net.settle(inputs, 2 * initial, max_time=1.5, time_step=0.05)
    expected = [
        integrate(net, u, 2 * x, round(result.time / 0.05), 0.05)
        for u, x in zip(inputs, initial, strict=True)
    ]
    assert result.time > 1
    np.testing.assert_allclose(result.state, expected, atol=1e-5)
    np.testing.assert_array_equal(result.output, np.clip(result.state, -1, 1))


def test_chua_and_yangs_hole_filler_spreads_across_the_whole_grid():
    filler = CellularNetwork(
        a1=[[0, 1, 0], [1, 3, 1], [0, 1, 0]], b1=[0, 0, 0, 0, 4, 0, 0, 0, 0], bias=-1, boundary=0
    )
    filled = np.pad(np.ones((5, 5)), 4, constant_values=-1)
    ring = filled.copy()
    ring[5:8, 5:8] = -1
    result = filler.settle(ring, initial=1, max_time=100)
    assert result.settled
    assert result.time < 100
    np.testing.assert_array_equal(result.output, filled)
    np.testing.assert_array_equal(np.clip(integrate(filler, ring, result.state, 500, 0.1), -1, 1), filled)


def test_an_oscillator_is_reported_as_not_settled():
    oscillator = CellularNetwork(a1=[0, 0, 0, -2, 1.5, 2, 0, 0, 0], boundary=0)
    result = oscillator.settle(np.zeros((1, 2)), initial=0.1, max_time=50)
    assert (result.settled, result.time) == (False, pytest.approx(50))


def test_energy_never_rises_under_symmetric_feedback():
    rng = np.random.default_rng(1)
    a1, a2 = rng.normal(0, 0.3, 9), np.zeros((9, 9))
    for triple in itertools.combinations([(0, 0), (0, 1), (1, 0), (1, 1)], 3):
        weight = rng.normal(0, 0.3)
        for own, *others in itertools.permutations(triple):
            a2[tuple(3 * (i - own[0]) + j - own[1] + 4 for i, j in others)] = weight
    net = CellularNetwork(
        a1 + a1[::-1], rng.normal(0, 0.2, 9), a2, rng.normal(0, 0.05, (9, 9)), 0.1, boundary=0
    )
    inputs, state = rng.uniform(-1, 1, (2, 12, 12))

    nudge = np.zeros((12, 12))
    nudge[5, 6], output = 0.05, state * 0.9
    slope = (net.energy(inputs, output + nudge) - net.energy(inputs, output - nudge)) / 0.1
    assert slope == pytest.approx(-(integrate(net, inputs, output, 1, 1.0) - output)[5, 6], abs=1e-3)

    energies = []
    for _ in range(100):
        state, output, *_ = net.settle(inputs, state, max_time=0.1, time_step=0.02)
        energies.append(net.energy(inputs, output))
    assert np.diff(energies).max() < 1e-4
    assert energies[-1] < energies[0] - 10


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: CellularNetwork(a1=[1, 2]), "a1 must have 9 weights"),
        (lambda: CellularNetwork(b2=np.full((9, 9), np.nan)), "b2 must be finite"),
        (lambda: CellularNetwork(boundary=3), "between -1 and 1"),
        (lambda: CellularNetwork().settle([[0, 255]]), "inputs must lie between -1 and 1"),
        (lambda: CellularNetwork().settle([0, 1]), "height x width"),
        (lambda: CellularNetwork().settle([[0, 1]], initial=[[0], [1]]), "the inputs' shape"),
        (lambda: CellularNetwork().settle([[0, 1]], time_step=0), "time_step"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_the_worked_example():
    assert doctest.testmod(module).failed == 0
