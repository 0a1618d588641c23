"""Add up the weights of states a block at a time, without overflow."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import finite_part, safe_log

Tally = Callable[[Array], Float[Array, "n k"]]


def spin_states(codes: Array, count: int, dtype: np.dtype) -> Float[Array, "states count"]:
    return (2 * (codes[:, None] >> np.arange(count, dtype=np.int32) & 1) - 1).astype(dtype)


def sum_blocks(
    block: Callable[[Array], tuple[Array, Tally]], count: int
) -> tuple[Float[Array, ""], Float[Array, "n k"]]:
    """Return ln Z and the marginals.

    `block(number)` gives the log-weights of some states, and how to turn weights into marginals.
    """

    @jax.checkpoint
    def scaled(number: Array) -> tuple[Array, Array]:
        energy, tally = block(number)
        peak = lax.stop_gradient(energy).max()
        return peak, tally(jnp.exp(energy - finite_part(peak)))

    peaks, sums = lax.map(scaled, jnp.arange(count, dtype=jnp.int32))
    peak = finite_part(peaks.max())
    sums = jnp.sum(jnp.exp(peaks - peak)[:, None, None] * sums, axis=0)
    totals = sums.sum(axis=1, keepdims=True)
    return peak + safe_log(totals[0, 0]), sums / jnp.where(totals == 0, 1, totals)
