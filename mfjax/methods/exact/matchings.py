"""Sum over matchings a row at a time, remembering only which columns are taken."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import log_sum_exp, take
from mfjax.models.matchings import Matchings, MatchingSystem


def log2_work(model: Matchings) -> float:
    return min(model.mean_shape) + math.log2(model.size) + 2


def entries(model: Matchings) -> int:
    return 6 * sum(model.mean_shape) * 2 ** min(model.mean_shape)


def solve(system: MatchingSystem) -> tuple[Array, Array, Array]:
    def log_z(log_weights: Array) -> Float[Array, ""]:
        rows, columns = log_weights.shape
        given = system._replace(log_weights=log_weights)
        return _log_z(given if rows >= columns else given.transposed())

    value, mean = jax.value_and_grad(log_z)(system.log_weights)
    return value + system.offset, mean, jnp.stack([1 - mean.ravel(), mean.ravel()], axis=1)


def _log_z(system: MatchingSystem) -> Float[Array, ""]:
    bits = 2 ** np.arange(len(system.column_slack), dtype=np.int32)[:, None]
    sets = jnp.arange(2 ** len(bits), dtype=jnp.int32)

    @jax.checkpoint
    def add_row(sums: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        matched = jnp.where(sets & bits, take(sums, sets ^ bits) + row[0][:, None], -jnp.inf)
        return log_sum_exp(jnp.concatenate([matched, sums[None] + row[1]])), None

    nothing_taken = jnp.full_like(system.log_weights, -jnp.inf, shape=len(sets)).at[0].set(0)
    sums, _ = lax.scan(add_row, nothing_taken, (system.log_weights, system.row_slack))
    return log_sum_exp(sums + jnp.where(sets & bits, 0, system.column_slack[:, None]).sum(0))
