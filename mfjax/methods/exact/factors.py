"""Enumerate the states of a factor graph."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mfjax.arrays import matmul, take
from mfjax.methods.exact.blocks import Tally, sum_blocks
from mfjax.models.factor_graph import FactorGraph
from mfjax.models.factors import FactorSystem
from mfjax.models.wiring import Wiring

BLOCK_ENTRIES = 2**20


def log2_work(model: FactorGraph) -> float:
    return np.log2(model.cardinalities).sum() + math.log2(_entries_per_state(model.wiring))


def entries(model: FactorGraph) -> int:
    return 4 * _block_length(model.wiring) * _entries_per_state(model.wiring)


def solve(system: FactorSystem) -> tuple[Array, Array, Array]:
    wiring, length = system.wiring, _block_length(system.wiring)
    total = math.prod(wiring.cardinalities.tolist())
    radices = wiring.cardinalities[:, None]
    places = np.cumprod(radices, axis=0, dtype=np.int32) // radices
    own = jnp.where(system.allowed, system.h, -jnp.inf)

    def block(number: Array) -> tuple[Array, Tally]:
        codes = number * length + jnp.arange(length, dtype=jnp.int32)
        digits = codes // places % radices
        chosen = take(digits, wiring.owner) == wiring.value[:, None]
        energy = jnp.where(chosen, own[:, None], 0).sum(axis=0)
        for group, table in zip(wiring.links, system.couplings.tables):
            factors = np.arange(len(group.scopes))[:, None]
            energy += table[*(take(digits, column) for column in group.scopes.T), factors].sum(0)

        def tally(weights: Array) -> Array:
            return system.padded(matmul(chosen.astype(weights.dtype), weights))

        return jnp.where(codes < total, energy, -jnp.inf), tally

    log_z, marginals = sum_blocks(block, math.ceil(total / length))
    return log_z + system.offset, system.expected_value(marginals), marginals


def _entries_per_state(wiring: Wiring) -> int:
    return int(wiring.cardinalities.sum()) + sum(group.scopes.size for group in wiring.links)


def _block_length(wiring: Wiring) -> int:
    most = max(16, BLOCK_ENTRIES // _entries_per_state(wiring))
    return min(most, math.prod(wiring.cardinalities.tolist()))
