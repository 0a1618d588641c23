"""Belief propagation among pairs of spins."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.arrays import Flag, Scalar, Vector, fusion_barrier, inner, largest, log_2cosh
from mfjax.interactions.base import EdgeProbs, Interaction
from mfjax.interactions.marginals import Joints
from mfjax.interactions.messages import MessageRule, Semiring
from mfjax.interactions.system import System
from mfjax.solve.loop import anywhere
from mfjax.variables.base import Marginals
from mfjax.variables.spins import Spins

if TYPE_CHECKING:
    from mfjax.interactions.pairs import Pairs

# As shares of the largest exponent: a coupling, the couplings of a spin together, and a field
# that saturates all the messages that it sends.
STRONGEST, STRONGEST_SUM, SATURATED = 0.09, 0.45, 0.29


class PairRule(MessageRule):
    """One cavity field for each directed edge."""

    def __init__(self, pairs: "Pairs", system: System, edge_probs: EdgeProbs) -> None:
        assert isinstance(spins := system.variables, Spins)
        self.pairs, self.spins, self.h, w = pairs, spins, system.h, pairs.directed(pairs.entries)
        self.from_observed: Vector | int = 0
        if spins.evidence is not None:
            # An observed spin becomes a field on its neighbours, and loses its edges.
            seen = spins.where_observed(1, jnp.zeros_like(spins.evidence))
            self.from_observed = pairs.multiply(pairs.entries, seen) * (1 - jnp.abs(seen) / 2)
            free = pairs.to_edges(spins.free)  # type: ignore[arg-type]
            w = jnp.where(free & pairs.reverse(free), w, 0)
        self.probs: Array | int = 1 if edge_probs is None else edge_probs
        if jnp.ndim(self.probs):
            self.probs = pairs.directed(pairs.from_scopes(edge_probs))  # type: ignore[arg-type]
        self.w, self.zero = w / self.probs, jnp.zeros_like(w)

    def collect(self, messages: Vector) -> Vector:
        return self.from_observed + self.pairs.to_vertices(self.probs * messages)

    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        """Return atanh(tanh w tanh cavity), in a form that keeps its digits when both saturate."""
        cavity = fusion_barrier(self.pairs.reverse(self.pairs.to_edges(field) - messages))
        along, against = cavity + self.w, cavity - self.w
        leading = jnp.where((along >= 0) == (against >= 0), self.w, cavity)
        above, below = (semiring.add(1, jnp.exp(-2 * jnp.abs(x))) for x in (along, against))  # type: ignore[arg-type]
        return jnp.where(along >= 0, leading, -leading) + jnp.log(above / below) / 2

    def shortcut(self) -> "Odds":
        return Odds(self)

    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        pairs, cavity = self.pairs, self.pairs.to_edges(field) - messages
        other = fusion_barrier(pairs.reverse(cavity))
        # Z_ij = exp(w) 2cosh(cavity + other) + exp(-w) 2cosh(cavity - other)
        alike, unlike = jnp.abs(cavity + other), jnp.abs(cavity - other)
        peak = jax.lax.stop_gradient(jnp.maximum(alike + self.w, unlike - self.w))
        logs = peak + jnp.log(
            jnp.exp(alike + self.w - peak) * (1 + jnp.exp(-2 * alike))
            + jnp.exp(unlike - self.w - peak) * (1 + jnp.exp(-2 * unlike))
        )
        # An edge adds ln(Z_ij / Z_i Z_j), shared between its ends. That is 0 if there is no edge.
        shares = fusion_barrier(logs) / 2 - pairs.to_edges(log_2cosh(field))
        return jnp.sum(pairs.to_vertices(self.probs * shares))

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        cavity = self.pairs.to_edges(field) - messages
        other = self.pairs.reverse(cavity)
        peaks = jnp.maximum(jnp.abs(cavity + other) + self.w, jnp.abs(cavity - other) - self.w)
        return jnp.sum(peaks) / 2

    def joints(self, messages: Vector, field: Vector) -> Joints:
        return [self.pairs.by_scope(self._joints_like_w(messages, field))]

    def factor_marginals(
        self, couplings: Interaction, marginals: Marginals, messages: Vector, field: Vector
    ) -> Float[Array, "... 2 2"]:
        return self._joints_like_w(messages, field)

    def energy(self, marginals: Marginals, factor_marginals: Float[Array, "... 2 2"]) -> Scalar:
        pairs = self.pairs
        unlike = factor_marginals[..., 0, 1] + factor_marginals[..., 1, 0]
        terms = fusion_barrier(pairs.couplings * (1 - 2 * unlike))
        copies = 1 + pairs.IS_COMPLETE  # a full matrix has each pair twice
        return inner(self.h, self.spins.mean_of(marginals)) + terms.sum() / copies

    def weighted_degree(self) -> Vector:
        return self.pairs.to_vertices(self.probs * jnp.abs(jnp.tanh(self.w)))

    def _joints_like_w(self, messages: Vector, field: Vector) -> Float[Array, "... 2 2"]:
        pairs = self.pairs
        field = pairs.to_edges(self.spins.where_observed(jnp.inf, field))
        # P(a, b) = P(b) P(a | b), in which no large number is added to a small one.
        cavity = fusion_barrier(pairs.reverse(field - messages))
        second, first, w = map(pairs.like_w, (field, cavity, self.w))
        signs = np.array([-2, 2], w.dtype).reshape(2, *[1] * w.ndim)
        given = jax.nn.sigmoid(signs * (first + signs[:, None] / 2 * w))
        cells = fusion_barrier(fusion_barrier(jax.nn.sigmoid(signs * second))[:, None] * given)
        return jnp.moveaxis(cells, (0, 1), (-1, -2))


class Odds:
    """The same messages as exp(2u), so that only the spins take an exp and a log."""

    def __init__(self, rule: PairRule) -> None:
        self.rule, self.pairs, self.coupling = rule, rule.pairs, jnp.exp(2 * fusion_barrier(rule.w))
        self.exponent = np.log(jnp.finfo(rule.w.dtype).max).item()

    def would_overflow(self) -> Flag:
        sizes = jnp.abs(self.rule.w) / self.exponent
        return (sizes.max(initial=0) > STRONGEST) | (
            self.pairs.to_vertices(self.rule.probs * sizes).max() > STRONGEST_SUM
        )

    def encoded(self, logs: Vector) -> Vector:
        most = jnp.abs(self.rule.w)  # which no message that is sent can pass
        return jnp.exp(2 * jnp.clip(logs, -most, most))

    def decoded(self, messages: Vector) -> Vector:
        return jnp.log(messages) / 2

    def step(self, messages: Vector, field: Vector, rate: Scalar) -> tuple[Vector, Vector]:
        rule, pairs, most = self.rule, self.pairs, SATURATED * self.exponent
        belief = pairs.to_edges(fusion_barrier(jnp.exp(2 * jnp.clip(field, -most, most))))
        sent = (belief * self.coupling + messages) / (belief + self.coupling * messages)

        def blended() -> Vector:
            # This is a power of new / old to second order, and alike for a spin and its opposite.
            new = fusion_barrier(pairs.reverse(sent))
            least = (new + messages) * jnp.clip(rate - 1, 0, 0.5)  # which limits a leap
            above = jnp.maximum((1 + rate) * new + (1 - rate) * messages, least)
            below = jnp.maximum((1 - rate) * new + (1 + rate) * messages, least)
            return messages * (above / below)

        messages = jax.lax.cond(anywhere(rate != 1), blended, lambda: pairs.reverse(sent))
        if not isinstance(rule.probs, int):
            return messages, rule.h + rule.collect(self.decoded(messages))
        return messages, rule.h + rule.from_observed + self.decoded(pairs.vertex_products(messages))

    def residual(self, field: Vector, old: Vector, new: Vector, rate: Scalar) -> Scalar:
        return largest((new - old) / (new + old)) / rate
