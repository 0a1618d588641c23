"""Enumerate the states of spins."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import einsum
from mfjax.methods.exact.blocks import Tally, spin_states, sum_blocks
from mfjax.models.spins import SpinModel, SpinSystem

BLOCK_SPINS = 18  # enumerated at once; the states of the others are scanned


def log2_work(model: SpinModel) -> float:
    return model.size


def entries(model: SpinModel) -> int:
    return 4 * 2 ** min(model.size, BLOCK_SPINS)


def solve(system: SpinSystem) -> tuple[Array, Array, Array]:
    """Split the spins in two, so that a block of states is a matrix and costs a product."""
    n, dtype = len(system.h), system.h.dtype
    inside = min(n, BLOCK_SPINS)
    split = inside // 2

    def own_energy(spins: Array, part: slice) -> Array:
        energy = einsum("si,i->s", spins, system.h[part])
        if system.evidence is None:
            return energy
        return jnp.where((spins == -system.evidence[part]).any(axis=1), -jnp.inf, energy)

    def tally(weights: Array, spins: Array) -> Float[Array, "count 2"]:
        return einsum("s,sik->ik", weights, jnp.stack([1 - spins, 1 + spins], axis=-1) / 2)

    def block(number: Array) -> tuple[Array, Tally]:
        rows = 2 ** (inside - split)
        left = spin_states(jnp.arange(2**split, dtype=jnp.int32), split, dtype)
        right = spin_states(number * rows + jnp.arange(rows, dtype=jnp.int32), n - split, dtype)
        energy = system.couplings.cross_energy(left, right)
        energy += own_energy(left, slice(split))[:, None] + own_energy(right, slice(split, None))
        return energy, lambda weights: jnp.concatenate(
            [tally(weights.sum(axis=1), left), tally(weights.sum(axis=0), right)]
        )

    log_z, marginals = sum_blocks(block, 2 ** (n - inside))
    return log_z + system.offset, marginals[:, 1] - marginals[:, 0], marginals
