"""Spins that interact in sets of any size."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfjax.arrays import einsum, inner, scatter_sum, take
from mfjax.models.base import as_parameters, derived
from mfjax.models.spins import Scalar, SpinModel, Spins, check_fields
from mfjax.models.structure import Structure, as_indices, check_scopes, number_subsets


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class HigherOrderIsing(SpinModel):
    """Spins s in {-1, +1} with p(s) ∝ exp(h·s + Σ_C w_C Π_{i∈C} s_i + offset).

    `terms` is a list of (`indices` (T, k), `weights` (..., T)), for T sets of k spins each.
    A set may occur more than once. Leading axes of `h` and the weights broadcast.
    """

    RANKS = {"h": 1, "_weights": 1, "offset": 0}

    h: Float[Array, "*batch n"]
    terms: list[tuple[Int[np.ndarray, "t k"], Float[Array, "*batch t"]]] = derived(
        lambda self: list(zip(self._structure.indices, self._weights))
    )
    offset: Float[Array, " *batch"]

    def __init__(self, h: Any, terms: Any, offset: Any = 0) -> None:
        terms = list(terms)
        if not all(isinstance(term, tuple | list) and len(term) == 2 for term in terms):
            raise ValueError(
                "terms must be a list of pairs (indices, weights), "
                "such as [([[0, 1, 2], [1, 2, 3]], [0.5, -0.2])]."
            )
        named = {f"The weights of terms[{place}]": term[1] for place, term in enumerate(terms)}
        h, *weights = as_parameters(h=h, **named)
        check_fields(h)
        sets = [as_indices(f"terms[{place}][0]", term[0]) for place, term in enumerate(terms)]
        for place, (indices, values) in enumerate(zip(sets, weights)):
            if indices.ndim != 2 or indices.shape[1] == 0 or values.shape[-1:] != indices.shape[:1]:
                raise ValueError(
                    f"terms[{place}] has indices of shape {indices.shape} and weights of shape "
                    f"{values.shape}. For T sets of k spins, give them (T, k) and (..., T)."
                )
        self._store(
            offset, h.dtype, h=h, _weights=weights, _structure=Hypergraph.of(h.shape[-1], *sets)
        )

    def couplings(self, problem: Any) -> "SetCouplings":
        return SetCouplings(self._structure, [weights for _, weights in self.terms])

    def sets(self) -> list[tuple[np.ndarray, Float[Array, "*batch t"]]]:
        return self.terms

    def message_count(self) -> int:
        return 2 * sum(sets.size for sets in self._structure.indices)

    @property
    def arity(self) -> int:
        return max((sets.shape[1] for sets in self._structure.indices), default=0)

    def interaction_entries(self, order: int) -> int:
        subsets = (len(sets) * 2 ** sets.shape[1] for sets in self._structure.indices)
        return 8 * sum(subsets) if order > 1 else self.message_count()

    def _describe(self) -> str:
        return f"{self.size:,} spins, {sum(len(sets) for sets, _ in self.terms):,} terms"


class Hypergraph(Structure):
    def check(self) -> None:
        for place, sets in enumerate(self.indices):
            check_scopes(f"terms[{place}][0][{{}}]".format, sets, self.size)

    @cached_property
    def subsets(self) -> tuple[np.ndarray, int]:
        return number_subsets(self.indices, self.size)


class SetCouplings:
    def __init__(self, graph: Hypergraph, weights: list[Float[Array, " t"]]) -> None:
        self.graph, self.terms = graph, list(zip(graph.indices, weights))

    def energy(self, mean: Spins) -> Scalar:
        return sum(
            (math.prod((take(mean, i) for i in sets.T), start=w).sum() for sets, w in self.terms),
            jnp.zeros_like(mean, shape=()),
        )

    def residual_variance(self, mean: Spins) -> Scalar:
        """Return Σ_S (∂_S H)² Π_{i∈S} v_i, over the sets S of two spins or more."""
        if not self.terms:
            return jnp.zeros_like(mean, shape=())
        derivatives, variances = [], []
        for sets, weights in self.terms:
            derivative, variance = weights[None], jnp.ones_like(weights)[None]
            for spins in np.sort(sets, axis=1).T:
                m = take(mean, spins)
                derivative = jnp.concatenate([derivative * m, derivative])
                variance = jnp.concatenate([variance, variance * (1 - m**2)])
            derivatives.append(derivative.ravel())
            variances.append((derivative * variance).ravel())
        numbers, count = self.graph.subsets
        totals = scatter_sum(jnp.concatenate(derivatives), numbers, count).at[0].set(0)
        return inner(take(totals, numbers), jnp.concatenate(variances))

    def cross_energy(
        self, left: Float[Array, "a p"], right: Float[Array, "b q"]
    ) -> Float[Array, "a b"]:
        def signs(states: Array, first: int, sets: np.ndarray) -> Float[Array, "states t"]:
            members = (sets[:, :, None] == first + np.arange(states.shape[1])).any(axis=1)
            return 1 - 2 * (einsum("si,ti->st", (1 - states) / 2, members.astype(states.dtype)) % 2)

        total = jnp.zeros((len(left), len(right)), left.dtype)
        for sets, weights in self.terms:
            halves = weights * signs(left, 0, sets), signs(right, left.shape[1], sets)
            total += einsum("at,bt->ab", *halves)
        return total
