"""Two layers of spins: given the smaller, the other sums itself exactly."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.arrays import einsum, inner, log_2cosh, matmul
from mfjax.interactions.base import ExactEngine
from mfjax.interactions.system import System
from mfjax.solve.blocks import (
    GROUP,
    ExactAnswer,
    Tally,
    choose_in_blocks,
    normalised,
    spin_states,
    sum_blocks,
)
from mfjax.solve.choice import Choice, Chooser
from mfjax.tuning import BLOCK_ENTRIES
from mfjax.variables.spins import Spins


def engine(small: int, large: int) -> ExactEngine:
    length = _block_length(small, large)
    entries = 8 * length * (small + large) + 8 * min(GROUP, 2**small // length) * small * large
    return ExactEngine(small + math.log2(small + large), entries, _solve, _choose)


class _Layers:
    def __init__(self, system: System, maximise: bool = False) -> None:
        w, spins = system.couplings.operator().entries, system.variables
        assert isinstance(spins, Spins)
        small, large = np.split(np.arange(spins.size), [len(w)])
        if len(small) > len(large):
            w, small, large = w.T, large, small
        self.w, self.h, self.small, self.large, self.maximise = w, system.h, small, large, maximise
        self.seen = None if spins.evidence is None else spins.where_observed(1, 0 * system.h)
        self.length = _block_length(len(small), len(large))
        self.count = 2 ** len(small) // self.length

    def fields(self, codes: Array) -> tuple[Float[Array, "s small"], Float[Array, "s large"]]:
        states = spin_states(codes, len(self.small), self.w.dtype)
        return states, einsum("si,ij->sj", states, self.w) + self.h[self.large]

    def block(self, number: Array) -> tuple[Array, Tally]:
        states, fields = self.fields(number * self.length + jnp.arange(self.length))
        sums = jnp.abs(fields) if self.maximise else log_2cosh(fields)
        odds = jnp.exp(-2 * jnp.where(fields < 0, -fields, fields))
        down, up = (jnp.where((fields < 0) == low, 1, odds) / (1 + odds) for low in (True, False))
        energy = matmul(states, self.h[self.small])
        if self.seen is not None:
            given = self.seen[self.large]
            sums = jnp.where(given == 0, sums, given * fields)
            down, up = jnp.where(given == 0, down, given < 0), jnp.where(given == 0, up, given > 0)
            energy = jnp.where((states == -self.seen[self.small]).any(axis=1), -jnp.inf, energy)

        def tally(weights: Array) -> list[Array]:
            sides = weights[:, None] * (1 - states) / 2, weights[:, None] * (1 + states) / 2
            cells = [[einsum("si,sj->ij", side, p) for p in (down, up)] for side in sides]
            return [jnp.stack([*cells[0], *cells[1]], axis=-1)]

        return energy + matmul(sums, jnp.ones_like(self.w[0])), tally


def _solve(system: System) -> ExactAnswer:
    layers = _Layers(system)
    log_z, _, (pairs,) = sum_blocks(layers.block, layers.count)
    pairs = pairs.reshape(*layers.w.shape, 2, 2)
    pairs = pairs if layers.small[0] == 0 else pairs.transpose(1, 0, 3, 2)
    marginals = normalised(jnp.concatenate([pairs[:, 0].sum(axis=2), pairs[0].sum(axis=1)]))
    products = pairs[..., 0, 0] + pairs[..., 1, 1] - pairs[..., 0, 1] - pairs[..., 1, 0]
    energy = inner(system.h, system.variables.mean_of(marginals))
    return ExactAnswer(log_z, energy + inner(system.couplings.entries, products), marginals, pairs)


def _choose(system: System, chooser: Chooser) -> Choice:
    layers = _Layers(system, maximise=chooser.key is None)
    total, chosen = choose_in_blocks(layers.block, layers.count, chooser.stream(0))
    states, fields = layers.fields(chosen[:, 0] * layers.length + chosen[:, 1])
    others = chooser.stream(1).pick(jnp.stack([-fields, fields])) == 1
    if layers.seen is not None:
        others = jnp.where(layers.seen[layers.large] == 0, others, layers.seen[layers.large] > 0)
    both = [states > 0, others]
    return Choice(total, jnp.hstack(both if layers.small[0] == 0 else both[::-1]))


def _block_length(small: int, large: int) -> int:
    return 2 ** min(small, max(8, (BLOCK_ENTRIES // large).bit_length() - 1))
