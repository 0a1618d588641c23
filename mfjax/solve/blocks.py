"""Add up the weights of states a block at a time, without overflow."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from mfjax.arrays import Scalar, einsum, finite_part, safe_log
from mfjax.solve.choice import Choice, Chooser

GROUP = 128  # blocks whose sums are held at once

# From weights to joint marginals, each with its states on the last axis, and not yet normalised.
Tally = Callable[[Array], list[Float[Array, "... states"]]]
Block = Callable[[Array], tuple[Array, Tally]]  # from its number, the log-weights of some states
Sums = tuple[Float[Array, ""], list[Array]]  # a log-scale, and a tally on that scale


class ExactAnswer(NamedTuple):
    log_z: Float[Array, ""]
    energy: Float[Array, ""]  # the mean log-weight
    marginals: Float[Array, "n k"]
    factor_marginals: PyTree[Array] = None


def spin_states(codes: Array, count: int, dtype: np.dtype) -> Float[Array, "states count"]:
    return (2 * (codes[:, None] >> np.arange(count, dtype=np.int32) & 1) - 1).astype(dtype)


def sum_blocks(block: Block, count: int) -> tuple[Scalar, Scalar, list[Array]]:
    """Return ln Z, the mean log-weight and the marginals, from a power of two of blocks."""

    def summed(count: int, first: Array) -> Sums:
        if count == 1:
            energy, tally = block(first)
            peak = lax.stop_gradient(energy).max()
            weights = jnp.exp(energy - finite_part(peak))
            return peak, [jnp.sum(weights * finite_part(energy)), *tally(weights)]
        each = max(1, count // GROUP)
        starts = first + jnp.arange(0, count, each, dtype=jnp.int32)
        peaks, sums = lax.map(jax.checkpoint(partial(summed, each)), starts)
        scales = jnp.exp(peaks - finite_part(peaks.max()))
        return peaks.max(), [einsum("b,b...->...", scales, part) for part in sums]

    peak, (energy, *sums) = summed(count, jnp.int32(0))
    total = sums[0].reshape(-1, sums[0].shape[-1])[0].sum()
    energy /= jnp.where(total == 0, 1, total)
    return finite_part(peak) + safe_log(total), energy, list(map(normalised, sums))


def choose_in_blocks(block: Block, count: int, chooser: Chooser) -> Choice:
    """Choose states, each as the number of its block and its place in the flattened block."""

    def within(number: Array) -> Choice:
        total, places = chooser.stream(number).among(block(number)[0].ravel())
        return Choice(total, jnp.stack([jnp.full_like(places, number), places], axis=1))

    def merged(old: Choice, number: Array) -> tuple[Choice, None]:
        return chooser.stream(~number).either(old, within(number)), None

    first = within(jnp.int32(0))
    return lax.scan(merged, first, jnp.arange(1, count, dtype=np.int32))[0] if count > 1 else first


def normalised(weights: Array, axis: int = -1) -> Array:
    totals = weights.sum(axis=axis, keepdims=True)
    return weights / jnp.where(totals == 0, 1, totals)
