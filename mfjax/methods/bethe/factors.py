"""Messages from factors to variables, as logarithms whose largest entry is 0.

A message of -inf rules its state out for good, and only zeros in the tables can cause one.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.arrays import finite_part, largest, log_sum_exp, take
from mfjax.models.factor_graph import FactorTables
from mfjax.models.factors import FactorSystem, Side, States, Table, along, as_stacks, other_axes
from mfjax.solve.implicit import Vector

Scalar = Float[Array, ""]


class FactorNetwork:
    def __init__(self, system: FactorSystem, reweighted: bool) -> None:
        self.system, self.wiring, factors = system, system.wiring, system.couplings
        self.chances: list[Any] = [1] * len(factors.tables)
        self.end_chances: Any = 1
        if reweighted and factors.tables:
            self.chances = [chances.astype(system.h.dtype) for chances in self.wiring.tree_chances]
            counts = [sum(group.shape) for group in self.wiring.links]
            self.end_chances = np.concatenate(list(map(np.tile, self.chances, counts)))
        self.factors = factors._replace(
            tables=[t / c for t, c in zip(factors.tables, self.chances)]
        )

    def silence(self) -> Vector:
        return jnp.zeros_like(self.system.h, shape=len(self.wiring.ends))

    def field(self, messages: Vector) -> States:
        total = self.system.h + self.factors.collect(self.end_chances * messages)
        return jnp.where(self.system.allowed, total, -jnp.inf)

    def messages_for(self, marginals: Float[Array, "n k"]) -> Vector:
        return finite_part(self.send(self.silence(), finite_part(self.system.field_of(marginals))))

    def send(self, messages: Vector, field: States) -> Vector:
        def to_axis(table: Table, cavities: list[Side], axis: int) -> Side:
            others = other_axes(axis, len(cavities))
            sent = log_sum_exp(_joint(table, cavities, others), others)
            return sent - finite_part(sent.max(axis=0))

        sent = self.factors.to_ends(to_axis, self._cavities(field, messages))
        # Around loops with zeros, the log of a probability that is long since 0 can keep doubling.
        # Its overflow would pass for a proof that the state is impossible.
        lowest = -(jnp.finfo(sent.dtype).max ** 0.5)
        return jnp.where((sent < lowest) & (sent > -jnp.inf), lowest, sent)

    def residual(self, field: States, old: Vector, new: Vector) -> Scalar:
        """Measure how far a factor's marginal is from its variable's.

        A solution may lie at probability 0, where the logs never settle. So an unlikely state
        counts by its probability, unless its log is rising fast and may yet tip a neighbour.
        """
        belief = take(self.system.log_marginals(field), self.wiring.ends)
        change = jnp.where(belief == -jnp.inf, 0, new - old)
        centred = [
            (side - jnp.sum(jnp.exp(weights) * finite_part(side), axis=0)).ravel()
            for group in zip(self.factors.sides(change), self.factors.sides(belief))
            for side, weights in zip(*group)
        ]
        change = jnp.concatenate(centred) if centred else change
        vanished = belief + jnp.maximum(change, 0) < np.log(jnp.finfo(old.dtype).tiny).item()
        relative = jnp.clip(change, -1, 1)
        visible = jnp.maximum(jnp.exp(belief) * jnp.abs(relative), relative**3)
        return largest(jnp.where(change == -jnp.inf, 1, jnp.where(vanished, 0, visible)))

    def stiffness(self) -> States:
        return self.factors.collect(self.end_chances + self.silence())

    def importance(self, field: States) -> Vector:
        weights = jnp.sqrt(self.system.mean(field))
        return jnp.concatenate([take(weights, self.wiring.ends), weights])

    def log_z(self, messages: Vector) -> Scalar:
        field = self.field(messages)
        total = self.system.offset
        for block in self.wiring.blocks:
            total += log_sum_exp(field[block.place].reshape(block.states, -1), 0).sum()
        for chances, joint in zip(self.chances, self._joints(field, messages)):
            total += jnp.sum(chances * log_sum_exp(joint, tuple(range(joint.ndim - 1))))
        return total

    def marginals(self, field: States) -> Float[Array, "n k"]:
        return self.system.marginals(field)

    def expectation(self, field: States) -> Float[Array, " n"]:
        return self.system.expectation(field)

    def factor_marginals(self, messages: Vector) -> FactorTables:
        field, tables = self.field(messages), []
        for group in self.wiring.groups[: len(self.wiring.groups) - len(self.wiring.links)]:
            constant = jnp.ones(len(group.scopes), field.dtype)
            tables.append(take(self.system.mean(field), *group.states) if group.shape else constant)
        for joint in self._joints(field, messages):
            tables.append(
                jnp.exp(joint - finite_part(log_sum_exp(joint, tuple(range(joint.ndim - 1)))))
            )
        return FactorTables(as_stacks(self.wiring, tables, field.dtype), self.wiring)

    def _cavities(self, field: States, messages: Vector) -> Vector:
        return take(field, self.wiring.ends) - finite_part(messages)

    def _joints(self, field: States, messages: Vector) -> list[Table]:
        """Return each factor's log-belief, which sums to Z_factor / Π Z_variable."""
        sides = self.factors.sides(self._cavities(self.system.log_marginals(field), messages))
        return [_joint(t, s, tuple(range(len(s)))) for t, s in zip(self.factors.tables, sides)]


def _joint(table: Table, cavities: list[Side], axes: tuple[int, ...]) -> Table:
    return sum((along(cavities[axis], axis, len(cavities)) for axis in axes), table)
