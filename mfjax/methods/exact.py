"""Exact inference, the reference that approximations are measured against."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import einsum, or_nan
from mfjax.errors import TooLargeError
from mfjax.methods.base import Method, Result
from mfjax.models.base import Model
from mfjax.models.problem import Problem
from mfjax.models.spins import SpinSystem
from mfjax.solve.implicit import Stopping

MOST_SPINS = 32
BLOCK_SPINS = 18  # enumerated at once; the states of the others are scanned


class Exact(Method):
    """Sum over all states, a block at a time."""

    def check(self, model: Model) -> None:
        if model.size > MOST_SPINS:
            raise TooLargeError(
                f"Exact would sum over 2^{model.size} states, and stops at 2^{MOST_SPINS}. "
                "Use an approximation, such as TAP()."
            )

    def workspace(self, model: Model) -> int:
        return 4 * 2 ** min(model.size, BLOCK_SPINS) * model.dtype.itemsize

    def solve(self, problem: Problem, init: Any, stopping: Stopping) -> Result:
        log_z, marginals = _enumerate(problem.without_nan().system())
        finite = [jnp.isfinite(leaf).all() for leaf in (log_z, *jax.tree.leaves(problem.model))]
        valid = jnp.stack(finite).all()
        log_z, marginals, residual = or_nan(valid, (log_z, marginals, jnp.zeros_like(log_z)))
        mean = marginals[:, 1] - marginals[:, 0]
        return Result(mean, marginals, log_z, valid, jnp.int32(0), residual, self)


def _enumerate(system: SpinSystem) -> tuple[Float[Array, ""], Float[Array, "n 2"]]:
    """Split the spins in two, so that a block of states is a matrix and costs a product."""
    n, dtype = len(system.h), system.h.dtype
    inside = min(n, BLOCK_SPINS)
    split = inside // 2

    def states(codes: Array, count: int) -> Float[Array, "states count"]:
        return (2 * (codes[:, None] >> np.arange(count, dtype=np.int32) & 1) - 1).astype(dtype)

    def own_energy(spins: Array, part: slice) -> Array:
        energy = einsum("si,i->s", spins, system.h[part])
        if system.evidence is None:
            return energy
        return jnp.where((spins == -system.evidence[part]).any(axis=1), -jnp.inf, energy)

    def tally(weights: Array, spins: Array) -> Float[Array, "count 2"]:
        return einsum("s,sik->ik", weights, jnp.stack([1 - spins, 1 + spins], axis=-1) / 2)

    @jax.checkpoint
    def block(number: Array) -> tuple[Array, Array]:
        rows = 2 ** (inside - split)
        left = states(jnp.arange(2**split, dtype=jnp.int32), split)
        right = states(number * rows + jnp.arange(rows, dtype=jnp.int32), n - split)
        energy = system.couplings.cross_energy(left, right)
        energy += own_energy(left, slice(split))[:, None] + own_energy(right, slice(split, None))
        peak = lax.stop_gradient(energy.max())
        weights = jnp.exp(energy - jnp.where(peak == -jnp.inf, 0, peak))
        sums = tally(weights.sum(axis=1), left), tally(weights.sum(axis=0), right)
        return peak, jnp.concatenate(sums)

    peaks, sums = lax.map(block, jnp.arange(2 ** (n - inside), dtype=jnp.int32))
    sums = jnp.sum(jnp.exp(peaks - peaks.max())[:, None, None] * sums, axis=0)
    log_z = peaks.max() + jnp.log(sums[0].sum()) + system.offset
    return log_z, sums / sums.sum(axis=1, keepdims=True)
