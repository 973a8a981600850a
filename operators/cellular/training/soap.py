"""SOAP (Vyas and others, 2024): Adam in the eigenbases of each weight matrix's gradient covariances.

Neighbouring pixels are so alike that plain Adam creeps; these matrices are small enough to rotate cheaply.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

_MOMENTUM = 0.9
_MEMORY = 0.99
_TURN_EVERY = 20


class _Moments(NamedTuple):
    mean: jax.Array
    power: jax.Array  # in the rotated basis
    row_covariance: jax.Array
    column_covariance: jax.Array
    row_basis: jax.Array
    column_basis: jax.Array


def scale_by_soap() -> optax.GradientTransformation:
    def start(weights: Any) -> tuple[jax.Array, list[_Moments]]:
        moments = []
        for matrix in map(_as_matrix, jax.tree.leaves(weights)):
            zeros, rows, columns = jnp.zeros_like(matrix), *map(jnp.eye, matrix.shape)
            moments.append(_Moments(zeros, zeros, 0 * rows, 0 * columns, rows, columns))
        return jnp.zeros((), jnp.int32), moments

    def update(gradients: Any, state: Any, _weights: Any = None) -> tuple[Any, Any]:
        count = state[0] + 1
        leaves, tree = jax.tree.flatten(gradients)
        moments = [_observe(old, _as_matrix(leaf)) for old, leaf in zip(state[1], leaves, strict=True)]
        steps = [_step(new, count).reshape(leaf.shape) for new, leaf in zip(moments, leaves, strict=True)]
        moments = jax.lax.cond(count % _TURN_EVERY == 1, lambda: list(map(_turn, moments)), lambda: moments)
        return jax.tree.unflatten(tree, steps), (count, moments)

    return optax.GradientTransformation(start, update)


def _as_matrix(weights: jax.Array) -> jax.Array:
    return weights.reshape(-1, weights.shape[-1])


def _observe(old: _Moments, gradient: jax.Array) -> _Moments:
    return old._replace(
        mean=_MOMENTUM * old.mean + (1 - _MOMENTUM) * gradient,
        power=_MEMORY * old.power + (1 - _MEMORY) * (old.row_basis.T @ gradient @ old.column_basis) ** 2,
        row_covariance=_MEMORY * old.row_covariance + gradient @ gradient.T,
        column_covariance=_MEMORY * old.column_covariance + gradient.T @ gradient,
    )


def _step(moments: _Moments, count: jax.Array) -> jax.Array:
    rows, columns = moments.row_basis, moments.column_basis
    scale = jnp.sqrt(moments.power / (1 - _MEMORY**count)) + 1e-7
    return rows @ (rows.T @ moments.mean @ columns / scale) @ columns.T


def _turn(old: _Moments) -> _Moments:
    rows, columns = jnp.linalg.eigh(old.row_covariance)[1], jnp.linalg.eigh(old.column_covariance)[1]
    power = (rows.T @ old.row_basis) ** 2 @ old.power @ (old.column_basis.T @ columns) ** 2
    return old._replace(power=power, row_basis=rows, column_basis=columns)
