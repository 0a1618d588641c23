"""Couplings w_ij = Σ_p w_p ξ_pi ξ_pj among spins, as in a Hopfield net, without their matrix."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, einsum, inner, matmul
from mfjax.interactions import sweeps
from mfjax.interactions.base import EdgeProbs, Linear
from mfjax.interactions.dense import AllPairs, Dense
from mfjax.interactions.messages import MessageRule
from mfjax.interactions.system import System
from mfjax.solve.matrices import positive_inverse
from mfjax.variables.base import States
from mfjax.variables.spins import Spins

MAX_EXPANDED = 256  # spins, up to which the dense matrix is cheap, and sturdier to invert


class LowRank(AllPairs):
    patterns: Float[Array, "p n"]
    w: Float[Array, " p"]
    diagonal: Vector  # that the sum over the patterns has, and the couplings lack

    @classmethod
    def of(cls, patterns: Float[Array, "p n"], w: Float[Array, " p"]) -> Self:
        return cls(patterns, w, matmul(w, patterns**2))

    @property
    def variables(self) -> Spins:
        return Spins(self.patterns.shape[1])

    def series_entries(self, order: int) -> int:
        return 4 * self.patterns.size if order > 1 else 0

    def energy(self, mean: Vector) -> Scalar:
        return (inner(self.w, matmul(self.patterns, mean) ** 2) - inner(self.diagonal, mean**2)) / 2

    def residual_variance(self, mean: Vector) -> Scalar:
        if len(self.w) > self.variables.size:
            return self.operator().residual_variance(mean)
        variance = 1 - mean**2
        both = inner(jnp.outer(self.w, self.w), self._overlaps(variance) ** 2)
        return (both - jnp.sum((self.diagonal * variance) ** 2)) / 2

    @property
    def has_log_det(self) -> bool:
        return self.variables.size > max(MAX_EXPANDED, 2 * len(self.w))

    def log_det(self, variance: Vector, shift: Vector) -> Scalar:
        """By the determinant lemma. Negative weights go first: they keep the matrix definite."""
        own = shift + variance * self.diagonal
        overlaps, one = self._overlaps(variance / (1 + own)), jnp.eye(len(self.w), dtype=own.dtype)
        # A weight that is not positive is a difference of two that are, so its root is smooth.
        taken = lax.stop_gradient(jnp.where(self.w > 0, 0, 1e-3 / len(own) - 2 * self.w))
        down, up = jnp.sqrt(taken), jnp.sqrt(self.w + taken)
        inverse, negative = positive_inverse(one + down * overlaps * down[:, None])
        overlaps -= einsum("ap,pq,bq->ab", overlaps * down, inverse, overlaps * down)
        _, positive = positive_inverse(one - up * overlaps * up[:, None])
        return jnp.sum(jnp.log1p(own)) + negative + positive

    def operator(self) -> Dense:
        return Dense.of(einsum("pi,pj->ij", self.w[:, None] * self.patterns, self.patterns))

    def log_tables(self) -> list[Float[Array, "f 2 2"]]:
        return self.operator().log_tables()

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule:
        return self.operator().message_rule(system, edge_probs)

    def cross_energy(
        self, left: Float[Array, "a p"], right: Float[Array, "b q"]
    ) -> Float[Array, "a b"]:
        return self.operator().cross_energy(left, right)

    @property
    def sweep_work(self) -> float:
        return sweeps.product_work(self.variables, 4 * self.patterns.size)

    def sweep(self, system: System, states: States, step: sweeps.Step) -> States:
        couplings = sweeps.Factored(step.beta * self.w * self.patterns.T, self.patterns)
        return sweeps.in_turn(system, couplings, states, step)

    def influence(self) -> Linear:
        if not self.has_log_det:
            return self.operator().influence()
        sizes, w = jnp.abs(self.patterns), jnp.abs(self.w)  # which bound the couplings
        return lambda vector: matmul(w * matmul(sizes, vector), sizes)

    def _overlaps(self, weights: Vector) -> Float[Array, "p p"]:
        return einsum("pi,qi->pq", self.patterns * weights, self.patterns)
