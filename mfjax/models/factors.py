"""How methods see a factor graph: a flat vector of states, and groups of tables.

A table has its factors on the last axis, so that the work on them vectorises.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float

from mfjax.arrays import finite_part, inner, log_sum_exp, scatter_sum, sum_rows, take
from mfjax.models.ports import per_block
from mfjax.models.wiring import Wiring

States = Float[Array, " states"]
Table = Float[Array, "... f"]
Side = Float[Array, "k f"]  # a value for each state of one variable of each factor


def along(side: Side, axis: int, arity: int) -> Table:
    """Shape one side so that it broadcasts against its table."""
    return jnp.expand_dims(side, [other for other in range(arity) if other != axis])


def other_axes(axis: int, arity: int) -> tuple[int, ...]:
    return tuple(other for other in range(arity) if other != axis)


def average(table: Table, sides: list[Side], axes: Iterable[int]) -> Table:
    """Average over the variables on `axes`, which keep length 1."""
    for axis in axes:
        # With few axes, since the CPU's reductions can crash from eight up.
        before, (states, *after, count) = table.shape[:axis], table.shape[axis:]
        blocks = table.reshape(math.prod(before), states, math.prod(after), count)
        table = jnp.sum(blocks * sides[axis][:, None], axis=1).reshape(*before, 1, *after, count)
    return table


def left_variance(table: Table, sides: list[Side]) -> Float[Array, ""]:
    """Add up the variance that each factor has left after its own best additive fit."""
    axes = range(len(sides))
    table -= average(table, sides, axes)
    table -= sum(average(table, sides, other_axes(axis, len(sides))) for axis in axes)
    return average(table**2, sides, axes).sum()


class Factors(NamedTuple):
    """The log-tables of `wiring.links`. Averages take -inf as 0: their support must avoid it."""

    wiring: Wiring
    tables: list[Table]

    def has_zeros(self) -> Bool[Array, ""]:
        return jnp.array([(table == -jnp.inf).any() for table in self.tables]).any()

    def zeros_met(self, mean: States) -> Float[Array, ""]:
        """Return the expected number of factors that are zero."""
        zeros = [(table == -jnp.inf).astype(table.dtype) for table in self.tables]
        return self._replace(tables=zeros).energy(mean)

    def sides_of(self, values: Array) -> list[list[Side]]:
        return [[take(values, states) for states in group.states] for group in self.wiring.links]

    def collect(self, messages: Array) -> States:
        return scatter_sum(messages, self.wiring.ports.states, len(self.wiring.owner))

    def energy(self, mean: States) -> Float[Array, ""]:
        total = jnp.zeros_like(mean, shape=())
        for table, sides in zip(self.tables, self.sides_of(mean)):
            total += average(finite_part(table), sides, range(len(sides))).sum()
        return total

    def residual_variance(self, mean: States) -> Float[Array, ""]:
        """Return the variance of what is left of the tables' sum after the best additive fit."""
        tables, all_sides = [finite_part(table) for table in self.tables], self.sides_of(mean)
        total = sum(map(left_variance, tables, all_sides), jnp.zeros_like(mean, shape=()))
        return total + self._overlap_covariance(tables, all_sides)

    def _overlap_covariance(self, tables: list[Table], all_sides: list[list[Side]]) -> Any:
        """Factors covary through the part of each that depends on just a set that they share."""
        overlaps, cell_count = self.wiring.overlaps
        if not overlaps:
            return 0
        parts, weighted = [], []
        for group, axes, rows, _ in overlaps:
            sides = [side[:, rows] for side in all_sides[group]]
            part = average(tables[group][..., rows], sides, set(range(len(sides))) - set(axes))
            weight = jnp.ones_like(part)
            for axis in axes:
                part -= average(part, sides, [axis])
                weight *= along(sides[axis], axis, len(sides))
            parts.append(part.ravel())
            weighted.append((weight * part).ravel())
        cells = np.concatenate([overlap.cells.ravel() for overlap in overlaps])
        own = jnp.concatenate(parts)
        return inner(
            jnp.concatenate(weighted), take(scatter_sum(own, cells, cell_count), cells) - own
        )


class FactorSystem(NamedTuple):
    """One model, given its evidence. A factorised distribution is written as its log, `field`."""

    h: States  # the one-variable factors, where `allowed`
    couplings: Any  # `Factors`, or a Potts model's `DenseTables`
    offset: Float[Array, ""]
    allowed: Bool[Array, " states"]
    coding: tuple[int, int] = (0, 1)

    @property
    def wiring(self) -> Wiring:
        return self.couplings.wiring

    def per_variable(self, reduce: Callable[..., Array], values: Array) -> Array:
        """Reduce over each variable's states, and give each state the result."""
        return per_block([(b.states, b.place) for b in self.wiring.blocks], reduce, values)

    def where_free(self, values: States) -> States:
        return jnp.where(self.allowed, values, 0)

    def log_marginals(self, field: States) -> States:
        field = jnp.where(self.allowed, field, -jnp.inf)
        return field - finite_part(self.per_variable(log_sum_exp, field))

    def normalised(self, field: States) -> States:
        return self.where_free(self.log_marginals(field))

    def mean(self, field: States) -> States:
        return jnp.exp(self.log_marginals(field))

    def variance_times(self, field: States, vector: States) -> States:
        mean = self.mean(field)
        return mean * (vector - self.per_variable(sum_rows, mean * vector))

    def spread(self, field: States, vector: States) -> States:
        """Multiply by an S for which S Sᵀ is that variance."""
        vector *= jnp.exp(self.log_marginals(field) / 2)
        return vector - self.mean(field) * self.per_variable(sum_rows, vector)

    def marginals(self, field: States) -> Float[Array, "n k"]:
        return self.padded(self.mean(field))

    def expectation(self, field: States) -> Float[Array, " n"]:
        return self.expected_value(self.marginals(field))

    def expected_value(self, marginals: Float[Array, "n k"]) -> Float[Array, " n"]:
        low, high = self.coding
        values = low + (high - low) * np.arange(marginals.shape[1], dtype=marginals.dtype)
        return jnp.sum(marginals * values, axis=1)

    def padded(self, values: States) -> Float[Array, "n k"]:
        wiring = self.wiring
        zeros = jnp.zeros((wiring.size, wiring.blocks[-1].states), values.dtype)
        return zeros.at[wiring.owner, wiring.value].set(values, unique_indices=True)

    def field_of(self, marginals: Float[Array, "n k"]) -> States:
        flat = marginals[self.wiring.owner, self.wiring.value]
        return jnp.log(jnp.maximum(flat, jnp.finfo(flat.dtype).tiny))

    def uncoupled_log_z(self, field: States, mean: States) -> Float[Array, ""]:
        return inner(mean, self.h - self.normalised(field))

    def from_user(self, mean: Float[Array, "n ..."]) -> States:
        """Convert from the means that users see: P(state 1), or marginals past two states."""
        if mean.ndim == 1:
            mean = jnp.stack([1 - mean, mean], axis=1)
        return mean[self.wiring.owner, self.wiring.value]

    def to_user(self, mean: States) -> Float[Array, "n ..."]:
        marginals = self.padded(mean)
        return marginals if marginals.shape[1] > 2 else marginals[:, 1:].sum(axis=1)

    def marginals_of(self, mean: States) -> Float[Array, "n k"]:
        return self.padded(mean)

    # A state is written as the means of the distribution that is sure of it.

    def state_of(self, values: Float[Array, " n"]) -> States:
        return (take(values, self.wiring.owner) == self.wiring.value).astype(self.h.dtype)

    def values_of(self, state: States) -> Float[Array, " n"]:
        return self.expected_value(self.padded(state))

    def is_possible(self, state: States) -> Bool[Array, ""]:
        return jnp.all(self.allowed | (state == 0)) & (self.couplings.zeros_met(state) == 0)

    def noise(self, key: Array, chains: int) -> Float[Array, "chains states"]:
        return jax.random.gumbel(key, (chains, len(self.h)), self.h.dtype)

    def draw(self, noise: Array, fields: Float[Array, "chains states"]) -> Array:
        scores = jnp.where(self.allowed, fields + noise, -jnp.inf)
        parts = []
        for block in self.wiring.blocks:
            best = scores[:, block.place].reshape(len(noise), block.states, -1).argmax(axis=1)
            parts.append(jax.nn.one_hot(best, block.states, axis=1, dtype=fields.dtype))
        return jnp.concatenate([part.reshape(len(noise), -1) for part in parts], axis=1)

    def completed(self, key: Array, rows: Float[Array, "chains n"]) -> Array:
        """Return states that follow `rows` where those are allowed, and are drawn elsewhere."""
        certainty = jnp.finfo(rows.dtype).max / 2
        return self.draw(
            self.noise(key, len(rows)), self.h + certainty * jax.vmap(self.state_of)(rows)
        )

    def entropy_of_mean(self, mean: States) -> Float[Array, ""]:
        return jnp.sum(entr(mean))


def factor_system(wiring: Wiring, stacks: list[Array], offset: Array, problem: Any) -> FactorSystem:
    h, tables = jnp.zeros(len(wiring.owner), offset.dtype), []
    for group in wiring.groups:
        parts = [_factors_last(stacks[stack], axes) for stack, axes in group.sources]
        table = jnp.concatenate(parts, axis=-1)
        if len(group.shape) > 1:
            tables.append(table)
        elif group.shape:
            h += scatter_sum(table, group.states[0], len(h))
        else:
            offset += table.sum()
    return conditioned(h, Factors(wiring, tables), offset, problem)


def conditioned(h: States, couplings: Any, offset: Array, problem: Any) -> FactorSystem:
    wiring, allowed = couplings.wiring, h != -jnp.inf
    if problem.evidence is not None:
        seen = take(problem.evidence, wiring.owner)
        allowed &= jnp.isnan(seen) | (seen == wiring.value)
    if problem.support is not None:
        allowed &= problem.support
    h = jnp.where(allowed, h, 0)
    if problem.tilt is not None and problem.tilt.ndim == 1:
        h += take(problem.tilt, wiring.owner) * wiring.value.astype(h.dtype)
    elif problem.tilt is not None:
        h += problem.tilt[wiring.owner, wiring.value]
    return FactorSystem(h, couplings, offset, allowed)


def _factors_last(stack: Array, axes: tuple[int, ...]) -> Table:
    dropped = [axis for axis in range(1, stack.ndim) if axis - 1 not in axes]
    table = stack.transpose(*(axis + 1 for axis in axes), 0, *dropped)
    return table.reshape(table.shape[: len(axes) + 1])


def as_stacks(wiring: Wiring, tables: list[Table], dtype: Any) -> list[Array]:
    """Lay out one table for each of `wiring.groups` as the model stores them."""
    stacks = [jnp.zeros((0,) + (1,) * scopes.shape[1], dtype) for scopes in wiring.stacks]
    for group, table in zip(wiring.groups, tables):
        start = 0
        for stack, axes in group.sources:
            scopes = wiring.stacks[stack]
            part = table[..., start : start + len(scopes)].transpose(len(axes), *np.argsort(axes))
            stacks[stack] = part.reshape(len(scopes), *wiring.cardinalities[scopes[0]])
            start += len(scopes)
    return stacks
