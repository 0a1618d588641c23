"""Belief propagation through one table that each edge weighs."""

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import (
    Scalar,
    Vector,
)
from mfjax.interactions.base import EdgeProbs
from mfjax.interactions.edge_messages import Send, Table, through_table, with_quickest
from mfjax.interactions.marginals import Deferred, Joints, joint_marginals
from mfjax.interactions.messages import MAX_PRODUCT, SUM_PRODUCT, Semiring
from mfjax.interactions.shared_table import in_blocks
from mfjax.interactions.tables import StateRule
from mfjax.solve.rules import quickly
from mfjax.structure.layout import Block
from mfjax.structure.tables import Side
from mfjax.tuning import FEW_TERMS
from mfjax.variables.categorical import Categorical

if TYPE_CHECKING:
    from mfjax.interactions.weighted_table import WeightedTable


class WeightedRule(StateRule):
    """The messages are a block (K, places) for each end."""

    def __init__(
        self, couplings: "WeightedTable", variables: Categorical, edge_probs: EdgeProbs
    ) -> None:
        self.couplings, self.table, weights = (
            couplings,
            couplings.table,
            couplings.placed(couplings.w),
        )
        given = 1 if edge_probs is None else edge_probs
        self.probs = couplings.placed(given, 1) if jnp.ndim(given) else given  # type: ignore[arg-type]
        self.weights, self.shape = weights / self.probs, (2, len(self.table), len(weights))
        size = len(self.table) * len(weights)
        blocks = [Block(len(self.table), slice(first, first + size)) for first in (0, size)]
        super().__init__(variables, blocks, self.table.dtype)

    def gather(self, values: Vector) -> Vector:
        values = values.reshape(len(self.table), -1)
        return jnp.stack([jnp.hstack(self.couplings.ends(values, end)) for end in (0, 1)]).ravel()

    def collect(self, messages: Vector) -> Vector:
        like = jnp.zeros_like(messages, shape=len(self.variables.owner))
        weighted = self.probs * messages.reshape(self.shape)
        return jax.linear_transpose(self.gather, like)(weighted.ravel())[0]

    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        first, second = self._cavities(messages, field)
        sent = self._sent(semiring, (self.table.T, second), (self.table, first))
        return self.normalised(jnp.stack(sent).ravel())

    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        totals = self._totals(SUM_PRODUCT, messages, self.variables.log_marginals(field))
        return self.couplings.listed(self.probs * totals).sum()

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        return self._totals(MAX_PRODUCT, messages, field).sum()

    def joints(self, messages: Vector, field: Vector) -> Joints:
        return [edge_joints(self.couplings, self.weights, self._cavities(messages, field).mT)]

    def _cavities(self, messages: Vector, field: Vector) -> Float[Array, "2 k places"]:
        return self.cavities(messages, field).reshape(self.shape)

    def _totals(self, semiring: Semiring, messages: Vector, field: Vector) -> Array:
        first, second = self._cavities(messages, field)
        return semiring.reduce(self._sent(semiring, (self.table, first))[0] + second)

    def _sent(self, semiring: Semiring, *senders: tuple[Table, Side]) -> list[Side]:
        def general(table: Table, weights: Array, side: Side) -> Side:
            return in_blocks(partial(through_table, semiring, table), [weights, side], table.size)

        def by(send: Send, weights: Array, senders: tuple) -> list[Side]:
            return [send(table, weights, side) for table, side in senders]

        def quick(weights: Array, senders: tuple) -> list[Side]:
            sent = partial(by, weights=weights, senders=senders)
            return with_quickest(general, semiring, senders[0][0], weights, sent)

        plain = partial(by, general)
        is_small = len(self.table) <= 4 or self.couplings.table_entries < FEW_TERMS
        return (plain if is_small else quickly(quick, plain))(self.weights, senders)


class _Joints(Deferred):
    table: Float[Array, "*batch k k"]
    weights: Float[Array, "*batch e"]
    cavities: list[Float[Array, "*batch e k"]]

    def stack(self) -> Array:
        flat = self.table.reshape(*self.table.shape[:-2], 1, -1)
        return joint_marginals(self.weights[..., None] * flat, self.cavities)


def edge_joints(
    couplings: "WeightedTable", weights: Array, cavities: Float[Array, "2 places k"]
) -> _Joints:
    return _Joints(
        couplings.table, couplings.listed(weights), list(map(couplings.listed, cavities))
    )
