"""Products of any number of spins, which are soft parity checks; and their messages."""

import math
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import Scalar, Vector, einsum, fusion_barrier, inner, log_2cosh, scatter_sum, take
from mfjax.interactions.base import EdgeProbs, Interaction, Scopes
from mfjax.interactions.marginals import Deferred, Joints, joint_marginals
from mfjax.interactions.messages import SUM_PRODUCT, MessageRule, Semiring
from mfjax.interactions.system import System
from mfjax.solve.loop import anywhere
from mfjax.structure.base import check_scopes, number_subsets
from mfjax.structure.hypergraph import Hypergraph, assign_slots, sum_by_vertex
from mfjax.tuning import LANES
from mfjax.variables.spins import Spins

CERTAIN = 1e30  # the cavity field of an observed spin

Edges = Float[Array, "k t"]


class Terms(Hypergraph):
    def check(self) -> None:
        for place, sets in enumerate(self.indices):
            check_scopes(f"terms[{place}][0][{{}}]".format, sets, self.size)

    @cached_property
    def subsets(self) -> tuple[np.ndarray, int]:
        return number_subsets(self.indices, self.size)

    @cached_property
    def ends(self) -> list[Int[np.ndarray, "k t"]]:
        """The spin of each message. Terms of weight 0 fill each group up to whole vectors."""
        return [np.resize(s, (len(s) + -len(s) % LANES, s.shape[1])).T for s in self.indices]

    @cached_property
    def owner(self) -> Int[np.ndarray, " edges"]:
        return np.concatenate([np.zeros(0, np.int32), *(ends.ravel() for ends in self.ends)])

    @cached_property
    def slots(self) -> tuple[Int[np.ndarray, " slots"], Int[np.ndarray, " spill"]]:
        """The message in each slot, or the one past the last; and the owners of the spilt ones."""
        marks = (np.indices(e.shape)[1] < len(s) for e, s in zip(self.ends, self.indices))
        used = np.flatnonzero(np.concatenate([np.zeros(0), *map(np.ravel, marks)]))
        slot, count, spill_owner = assign_slots(self.owner[used], self.size)
        message = np.full(count, len(self.owner), np.int32)
        message[slot] = used
        return message, spill_owner


class Products(Interaction):
    structure: Terms
    weights: list[Float[Array, " t"]]
    empty: Float[Array, " 0"]  # which has the precision, even if there are no terms

    @property
    def variables(self) -> Spins:
        return Spins(self.graph.size)

    @property
    def graph(self) -> Terms:
        return self.structure

    @property
    def scopes(self) -> Scopes:
        return self.graph.indices

    @property
    def message_count(self) -> int:
        return sum(sets.size for sets in self.scopes)

    @property
    def message_entries(self) -> int:
        return 4 * self.message_count

    def series_entries(self, order: int) -> int:
        return 8 * self.table_entries if order > 1 else 2 * self.message_count

    def energy(self, mean: Vector) -> Scalar:
        terms = zip(self.scopes, self.weights)
        means = (math.prod((take(mean, i) for i in sets.T), start=w).sum() for sets, w in terms)
        return sum(means, jnp.zeros_like(mean, shape=()))

    def residual_variance(self, mean: Vector) -> Scalar:
        """Return Σ_S (∂_S H)² Π_{i∈S} v_i, over the sets S of two spins or more."""
        if not self.weights:
            return jnp.zeros_like(mean, shape=())
        derivatives, variances = [], []
        for sets, weights in zip(self.scopes, self.weights):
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

    def log_tables(self) -> list[Float[Array, "t ..."]]:
        terms = zip(self.scopes, self.weights)
        return [_table(w, s.shape[1]).reshape(len(s), *[2] * s.shape[1]) for s, w in terms]

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule | None:
        return ParityRule(self, system.variables) if edge_probs is None else None  # type: ignore[arg-type]

    def cross_energy(
        self, left: Float[Array, "a p"], right: Float[Array, "b q"]
    ) -> Float[Array, "a b"]:
        def signs(states: Array, first: int, sets: np.ndarray) -> Float[Array, "states t"]:
            members = (sets[:, :, None] == first + np.arange(states.shape[1])).any(axis=1)
            return 1 - 2 * (einsum("si,ti->st", (1 - states) / 2, members.astype(states.dtype)) % 2)

        total = jnp.zeros((len(left), len(right)), left.dtype)
        for sets, weights in zip(self.scopes, self.weights):
            halves = weights * signs(left, 0, sets), signs(right, left.shape[1], sets)
            total += einsum("at,bt->ab", *halves)
        return total

    def strengths(self) -> list[Float[Array, " t"]]:
        return [jnp.tanh(jnp.abs(weights)) for weights in self.weights]


class ParityRule(MessageRule):
    """One field from each term to each of its spins: atanh(tanh w Π tanh cavity) of the others."""

    def __init__(self, couplings: Products, spins: Spins) -> None:
        self.graph, self.spins = couplings.graph, spins
        self.weights = [jnp.pad(w, (0, -len(w) % LANES)) for w in couplings.weights]
        self.zero = jnp.zeros(len(self.graph.owner), couplings.dtype)

    def collect(self, messages: Vector) -> Vector:
        (slots, spill_owner), padded = self.graph.slots, jnp.append(messages, 0)
        return sum_by_vertex(
            lambda part: take(padded, slots[part]), len(slots), spill_owner, self.graph.size
        )

    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        groups = zip(self.weights, self._cavities(messages, field))
        sent = jnp.concatenate([self.zero[:0], *(_boxplus(*g, semiring).ravel() for g in groups)])
        return self._to_free(sent)

    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        """Z_term = cosh w Π 2cosh(cavity) (1 + tanh u tanh cavity), at any spin's message u."""
        free, owner = self.spins.where_free(field), self.graph.owner
        cavities, own = fusion_barrier(take(free, owner) - messages), take(log_2cosh(free), owner)
        total = jnp.sum(self._to_free(fusion_barrier(log_2cosh(cavities)) - own))
        for w, cavities in zip(self.weights, self._cavities(messages, field)):
            odds = 2 * jnp.stack([_boxplus(w, cavities, SUM_PRODUCT, 1)[0], cavities[0]])
            agreement = jnp.logaddexp(*(jax.nn.log_sigmoid(s * odds).sum(axis=0) for s in (1, -1)))
            total += jnp.sum(log_2cosh(w) + agreement)
        return total

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        """Every sign has its way, but for the weakest if their product is negative."""
        total = self.zero[:0].sum()
        for w, cavities in zip(self.weights, self._cavities(messages, field)):
            sizes = jnp.abs(signed := jnp.vstack([w, cavities]))
            total += jnp.sum(sizes, where=sizes < CERTAIN / 2)
            total -= jnp.sum((1 - _sign(signed).prod(axis=0)) * sizes.min(axis=0))
        return total

    def joints(self, messages: Vector, field: Vector) -> Joints:
        groups = zip(self.graph.indices, self.weights, self._cavities(messages, field))
        return [_Joints(w[: len(sets)], c.T[: len(sets)]) for sets, w, c in groups]

    def weighted_degree(self) -> Vector:
        return self.collect(lax.optimization_barrier(self.zero + 1))

    def _to_free(self, values: Vector) -> Vector:
        if self.spins.evidence is None:
            return values
        return jnp.where(take(jnp.asarray(self.spins.free), self.graph.owner), values, 0)

    def _cavities(self, messages: Vector, field: Vector) -> list[Edges]:
        field, ends = self.spins.where_observed(CERTAIN, field), self.graph.ends
        parts = jnp.split(messages, np.cumsum([spins.size for spins in ends], dtype=int)[:-1])
        return [
            fusion_barrier(take(field, s) - part.reshape(s.shape)) for s, part in zip(ends, parts)
        ]


def _boxplus(w: Float[Array, " t"], cavities: Edges, semiring: Semiring, rows: int = 0) -> Edges:
    """Combine `w` with all the cavities but each one, or but each of the first `rows`.

    Each is written as the odds e = exp(-2|field|) against its sign, which keep their digits where
    tanh would round to 1. Two of them combine to (e + f) / (1 + e f).
    """
    wanted, sizes = slice(rows or None), (_sign(w) * w, _sign(cavities) * cavities)
    parity = fusion_barrier(math.prod(map(_sign, cavities), start=_sign(w)))
    is_strong = anywhere(jnp.any(sizes[0] > -0.3 * np.log(jnp.finfo(w.dtype).tiny).item()))
    first, odds, shift = lax.cond(
        is_strong, _shifted_odds, lambda *own: (*map(_odds, own), jnp.zeros_like(own[1])), *sizes
    )

    def combined(e: Array, f: Array) -> Array:
        return semiring.add(e, f) / semiring.add(1, e * f)  # type: ignore[arg-type]

    before, after = [first], [0 * first]
    for earlier, later in zip(odds[:-1], odds[:0:-1]):
        before.append(combined(before[-1], earlier))
        after.insert(0, combined(after[0], later))
    others = fusion_barrier(jnp.stack(list(map(combined, before[wanted], after))))
    return fusion_barrier((shift[wanted] - jnp.log(others) / 2) * _sign(cavities[wanted]) * parity)


def _shifted_odds(w: Float[Array, " t"], sizes: Edges) -> tuple[Float[Array, " t"], Edges, Edges]:
    """Move strong fields down before their odds underflow, which only moves each answer down."""
    room = -0.55 * np.log(jnp.finfo(w.dtype).eps).item()
    weakest = second = lax.stop_gradient(w)
    for row in (frozen := lax.stop_gradient(sizes)):
        second, weakest = jnp.minimum(second, jnp.maximum(weakest, row)), jnp.minimum(weakest, row)
    weakest, second = map(fusion_barrier, (weakest, second))
    top = jnp.minimum(second, 2 * room)

    def odds_of(size: Array) -> Array:
        moved = jnp.maximum(size - second + top, jnp.minimum(size, room))
        return _odds(jnp.where(second > top, moved, size))

    shift = jnp.where(frozen == weakest, second - top, jnp.clip(weakest - room, 0, second - top))
    return odds_of(w), odds_of(sizes), shift


def _odds(size: Array) -> Array:
    return jnp.exp(-2 * size)


def _sign(field: Array) -> Array:
    return jnp.where(field < 0, -1, 1).astype(field.dtype)


class _Joints(Deferred):
    w: Float[Array, "*batch t"]
    cavities: Float[Array, "*batch t k"]

    def stack(self) -> Array:
        odds = 2 * self.cavities[..., None] * np.array([-1, 1], self.w.dtype)
        logs = list(jnp.moveaxis(jax.nn.log_sigmoid(odds), -2, 0))
        return joint_marginals(_table(self.w, len(logs)), logs)


def _table(w: Float[Array, "*batch t"], arity: int) -> Float[Array, "*batch t joint"]:
    downs = arity - lax.population_count(jnp.arange(2**arity))
    return w[..., None] * (1 - 2 * (downs % 2)).astype(w.dtype)
