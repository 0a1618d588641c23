"""One table that a group of factors shares. No array has an entry of it for each factor."""

import math
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector, einsum, finite_part, log_root, log_sum_exp, max_rows
from mfjax.interactions.base import EdgeProbs, Scopes
from mfjax.interactions.marginals import Deferred, Joints, joint_marginals
from mfjax.interactions.messages import MessageRule, Semiring
from mfjax.interactions.system import System
from mfjax.interactions.tables import StateRule, Tabular
from mfjax.structure.hypergraph import Hypergraph
from mfjax.structure.layout import Block
from mfjax.structure.tables import (
    Side,
    average,
    facing,
    flattened,
    left_variance,
    outer,
)
from mfjax.tuning import BLOCK_ENTRIES
from mfjax.variables.categorical import Categorical


class SharedTable(Tabular):
    structure: Hypergraph  # of one group

    @property
    def stack(self) -> Float[Array, "1 ..."]:
        return self.tables[0]

    @property
    def graph(self) -> Hypergraph:
        return self.structure

    @property
    def scopes(self) -> Scopes:
        return self.graph.indices

    def sides(self, values: Vector) -> list[Side]:
        return [self.variables.layout.gather(values, column) for column in self.scopes[0].T]

    def series_entries(self, order: int) -> int:
        if order > 1 and self._overlap:
            return super().series_entries(order)
        return 4 * self.message_count + self.message_entries

    @property
    def message_entries(self) -> int:
        return 8 * min(self.table_entries, max(BLOCK_ENTRIES, self.stack.size))

    def energy(self, mean: Vector) -> Scalar:
        table, sides = finite_part(self.stack), self.sides(mean)

        def means(first: Side, *others: Side) -> Float[Array, " f"]:
            return average(einsum("ar,af->rf", table.reshape(len(first), -1), first), others)[0]

        return in_blocks(means, sides, table.size // len(sides[0]) * (len(sides) > 2)).sum()

    def residual_variance(self, mean: Vector) -> Scalar:
        if self._overlap:
            return super().residual_variance(mean)
        table, sides = flattened(finite_part(self.stack)), self.sides(mean)
        return in_blocks(lambda *sides: left_variance(table, sides), sides, len(table)).sum()

    def log_tables(self) -> list[Float[Array, "1 ..."]]:
        return self.tables

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule:
        return SharedRule(self, system.variables, edge_probs)  # type: ignore[arg-type]

    @property
    def _overlap(self) -> bool:
        """Whether factors share a pair of variables, and so covary."""
        return bool((self.graph.pair_counts > 1).any())


class SharedRule(StateRule):
    """The messages are a block (K, factors) for each axis of the table."""

    def __init__(
        self, couplings: SharedTable, variables: Categorical, edge_probs: EdgeProbs
    ) -> None:
        self.couplings, count = couplings, len(couplings.scopes[0])
        self.table, self.shape = flattened(couplings.stack), couplings.stack.shape[1:]
        self.factor_probs = None if edge_probs is None else jnp.broadcast_to(edge_probs, count)
        ends = (count * np.cumsum([0, *self.shape])).tolist()
        blocks = list(map(Block, self.shape, map(slice, ends, ends[1:])))
        super().__init__(variables, blocks, self.table.dtype)

    def gather(self, values: Vector) -> Vector:
        return jnp.concatenate(self.couplings.sides(values)).ravel()

    def collect(self, messages: Vector) -> Vector:
        probs = 1 if self.factor_probs is None else self.factor_probs
        sides = (probs * messages[place].reshape(states, -1) for states, place in self.blocks)
        return reduce(
            jnp.add, map(self.variables.layout.scatter, sides, self.couplings.scopes[0].T)
        )

    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        def block(probs: Array | None, *sides: Side) -> Float[Array, "states f"]:
            def to(axis: int) -> Side:
                others = outer(jnp.add, sides[:axis] + sides[axis + 1 :])[:, None]
                return semiring.reduce(
                    log_root(facing(self.table, self.shape, axis), probs) + others
                )

            return jnp.concatenate(list(map(to, range(len(sides)))))

        inputs = [self.factor_probs, *self._sides(messages, field)]
        return self.normalised(in_blocks(block, inputs, len(self.table)).ravel())

    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        def block(probs: Array | None, *sides: Side) -> Float[Array, " f"]:
            sums = log_sum_exp(log_root(self.table, probs) + outer(jnp.add, sides))
            return sums if probs is None else probs * sums

        inputs = [self.factor_probs, *self._sides(messages, self.variables.log_marginals(field))]
        return in_blocks(block, inputs, len(self.table)).sum()

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        def block(*sides: Side) -> Float[Array, " f"]:
            return max_rows(self.table + outer(jnp.add, sides))

        return in_blocks(block, self._sides(messages, field), len(self.table)).sum()

    def joints(self, messages: Vector, field: Vector) -> Joints:
        cavities = [side.T for side in self._sides(messages, field)]
        return [_Joints(self.table.T, self.factor_probs, cavities)]

    def _sides(self, messages: Vector, field: Vector) -> list[Side]:
        cavities = self.cavities(messages, field)
        return [cavities[place].reshape(states, -1) for states, place in self.blocks]


class _Joints(Deferred):
    table: Float[Array, "*batch 1 joint"]
    probs: Float[Array, "*batch f"] | None
    cavities: list[Float[Array, "*batch f k"]]

    def stack(self) -> Array:
        probs = None if self.probs is None else self.probs[..., None]
        return joint_marginals(log_root(self.table, probs), self.cavities)


def in_blocks(function: Callable[..., Array], inputs: list, entries: int) -> Array:
    """Apply a function that needs `entries` for each factor, along last axes, a block at a time."""
    count = inputs[-1].shape[-1]
    blocks = min(count, math.ceil(count * entries / BLOCK_ENTRIES))
    if blocks <= 1:
        return function(*inputs)
    width = math.ceil(count / blocks)

    def split(values: Array) -> Array:
        padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -count % width)], mode="edge")
        return jnp.moveaxis(padded.reshape(*values.shape[:-1], -1, width), -2, 0)

    answers = lax.map(jax.checkpoint(lambda some: function(*some)), jax.tree.map(split, inputs))
    return jnp.moveaxis(answers, 0, -2).reshape(*answers.shape[1:-1], -1)[..., :count]
