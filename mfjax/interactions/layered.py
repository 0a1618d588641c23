"""Layers of spins, each coupled to the next by a matrix. Given its neighbours, a layer is free."""

from itertools import pairwise
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfjax.arrays import Scalar, Vector, added, einsum, matmul
from mfjax.interactions import sweeps
from mfjax.interactions.base import Interaction, Reduction, Scopes
from mfjax.interactions.dense import Dense
from mfjax.interactions.pairs import pair_tables
from mfjax.interactions.system import System
from mfjax.solve.noise import uniform
from mfjax.variables.base import States
from mfjax.variables.spins import Spins

Matrices = list[Float[Array, "lower upper"]]
Layers = list[Float[Array, "... units"]]


class Layered(Interaction):
    """The terms also take a mean as `Layers`, so that one layer's field costs only its products."""

    if TYPE_CHECKING:

        @property
        def matrices(self) -> Matrices: ...

    @property
    def sizes(self) -> list[int]:
        return [len(self.matrices[0]), *(w.shape[1] for w in self.matrices)]

    def layers(self, values: Float[Array, "... n"] | Layers) -> Layers:
        if isinstance(values, list):
            return values
        return [values[..., a:b] for a, b in pairwise(np.cumsum([0, *self.sizes]))]

    @property
    def variables(self) -> Spins:
        return Spins(sum(self.sizes))

    @property
    def scopes(self) -> Scopes:
        firsts = pairwise(np.cumsum([0, *self.sizes]))
        pairs = (np.indices(w.shape).reshape(2, -1).T + f for w, f in zip(self.matrices, firsts))
        return [np.concatenate(list(pairs))]

    @property
    def arity(self) -> int:
        return 2

    @property
    def is_forest(self) -> bool:
        return False

    @property
    def is_dense(self) -> bool:
        return True

    @property
    def colours(self) -> Int[np.ndarray, " n"]:
        return np.repeat(np.arange(len(self.sizes)) % 2, self.sizes)

    @property
    def message_count(self) -> int:
        return 2 * sum(w.size for w in self.matrices)

    @property
    def table_entries(self) -> int:
        return 2 * self.message_count

    def series_entries(self, order: int) -> int:
        return 0

    def energy(self, mean: Vector | Layers) -> Scalar:
        return across(self.matrices, self.layers(mean))

    def residual_variance(self, mean: Vector | Layers) -> Scalar:
        return across([w**2 for w in self.matrices], [1 - m**2 for m in self.layers(mean)])

    def dense(self) -> Float[Array, "n n"]:
        first, last = self.sizes[0], self.sizes[-1]
        upper = jnp.pad(jax.scipy.linalg.block_diag(*self.matrices), ((0, last), (first, 0)))
        return upper + upper.T

    def summed_out(self, system: System) -> Reduction:
        """Keep every other layer: the odd or the even ones, whichever have fewer units."""
        sizes, spins = self.sizes, system.variables
        assert isinstance(spins, Spins)
        kept, rest = sorted(
            (range(p, len(sizes), 2) for p in (0, 1)), key=lambda ks: sum(sizes[k] for k in ks)
        )

        def part(vector: Vector, places: range) -> Vector:
            return jnp.concatenate([self.layers(vector)[k] for k in places])

        def spread(vector: Vector, places: range) -> dict[int, Vector]:
            return dict(zip(places, jnp.split(vector, np.cumsum([sizes[k] for k in places])[:-1])))

        def spins_of(places: range) -> Spins:
            seen = None if spins.evidence is None else part(spins.evidence, places)
            return Spins(sum(sizes[k] for k in places), spins.coding, seen)

        def field_on(places: range, mean: Vector) -> Vector:
            others = spread(mean, rest if places is kept else kept)
            fields = [_incoming(self.matrices, others, k) for k in places]
            return part(system.h, places) + jnp.concatenate(fields)

        small, large = spins_of(kept), spins_of(rest)

        def restricted(field: Vector) -> Vector:
            # A start may have its cue in any layer.
            cue = field_on(kept, large.mean(part(field, rest)))
            return small.normalised((part(field, kept) + cue) / 2)

        def extended(field: Vector) -> Vector:
            other = large.normalised(field_on(rest, small.mean(field)))
            both = spread(field, kept) | spread(other, rest)
            return jnp.concatenate([both[k] for k in sorted(both)])

        def energy(mean: Vector) -> Scalar:
            return large.log_normaliser(field_on(rest, mean))

        return Reduction(small, part(system.h, kept), energy, restricted, extended)

    @property
    def sweep_work(self) -> float:
        return sweeps.product_work(self.variables, self.message_count)

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        matrices, count = [step.beta * w for w in self.matrices], len(self.sizes)
        own = system.variables.where_observed(jnp.inf, system.h)  # type: ignore[attr-defined]
        own = self.layers(own if step.held is None else jnp.where(step.held, states * jnp.inf, own))

        def sweep(key: Array, old: Layers) -> Layers:
            layers, keys = dict(enumerate(old)), jax.random.split(key, count)
            for k in *range(0, count, 2), *range(1, count, 2):
                fields = own[k] + _incoming(matrices, layers, k)
                noise = 2 * uniform(keys[k], fields.shape, states.dtype) - 1
                layers[k] = jnp.where(noise < jnp.tanh(fields), 1, -jnp.ones_like(fields))
            return list(layers.values())

        return jnp.hstack(step.repeat(sweep, self.layers(states)))


class Deep(Layered):
    """Any number of layers. Two alone are `Bipartite`, which has further kernels."""

    matrices: Matrices

    def log_tables(self) -> list[Float[Array, "f 2 2"]]:
        return [pair_tables(jnp.concatenate([w.ravel() for w in self.matrices]))]

    def operator(self) -> Dense:
        return Dense(self.dense())

    def series_entries(self, order: int) -> int:
        return sum(self.sizes) ** 2 * (order > 2)

    @property
    def message_entries(self) -> int:
        return 8 * self.table_entries

    @property
    def least_width(self) -> int:
        return max(min(w.shape) for w in self.matrices)


def across(matrices: Matrices, layers: Layers) -> Scalar:
    return added(matmul(matmul(a, w), b) for w, (a, b) in zip(matrices, pairwise(layers)))


def _incoming(matrices: Matrices, layers: dict[int, Array], k: int) -> Array:
    below = [einsum("...i,ij->...j", layers[k - 1], matrices[k - 1])] if k else []
    above = [einsum("...j,ij->...i", layers[k + 1], matrices[k])] if k < len(matrices) else []
    return added(below + above)
