"""Factors with a table each, and their messages."""

from abc import abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import (
    Flag,
    Scalar,
    Vector,
    finite_part,
    inner,
    largest,
    log_root,
    log_sum_exp,
    max_rows,
    scatter_sum,
    sum_rows,
    take,
)
from mfjax.interactions.base import EdgeProbs, Interaction, Scopes, Scores
from mfjax.interactions.lookups import lookups_of, suits_lookups
from mfjax.interactions.marginals import Joints
from mfjax.interactions.messages import MessageRule, Semiring
from mfjax.interactions.sweeps import Step
from mfjax.interactions.system import System
from mfjax.structure.hypergraph import Hypergraph
from mfjax.structure.layout import Block, per_block
from mfjax.structure.tables import (
    Side,
    Table,
    average,
    centred,
    flattened,
    left_variance,
    outer,
    permuted,
    strength,
)
from mfjax.structure.wiring import Group, Wiring
from mfjax.tuning import GATHER_WORK, UPDATE_WORK
from mfjax.variables.base import States, Variables
from mfjax.variables.categorical import Categorical, visible_change


class Tabular(Interaction):
    """Log-tables, in which -inf forbids a joint state."""

    variables: Categorical
    tables: list[Array]

    @property
    def may_forbid(self) -> bool:
        return True

    def has_zeros(self) -> Flag:
        return jnp.array([(table == -jnp.inf).any() for table in self.tables]).any()

    def zeros_met(self, mean: Vector) -> Scalar:
        zeros = [(table == -jnp.inf).astype(table.dtype) for table in self.tables]
        return self.replace(tables=zeros).energy(mean)


class Tables(Tabular):
    """A `Table` for each of `wiring.links`."""

    wiring: Wiring
    flat: Float[Array, " entries"]  # all of them again, in a row

    @property
    def scopes(self) -> Scopes:
        return self.wiring.stacks

    @property
    def graph(self) -> Hypergraph:
        return self.wiring.graph

    def energy(self, mean: Vector) -> Scalar:
        means = map(average, map(finite_part, self.tables), self._sides(mean))
        return sum(map(jnp.sum, means), jnp.zeros_like(mean, shape=()))

    def residual_variance(self, mean: Vector) -> Scalar:
        tables, all_sides = list(map(finite_part, self.tables)), self._sides(mean)
        variances = map(left_variance, tables, all_sides)
        total = sum(map(jnp.sum, variances), jnp.zeros_like(mean, shape=()))
        return total + self._overlap_covariance(tables, all_sides)

    def log_tables(self) -> list[Float[Array, "f ..."]]:
        return self.stacked(self.tables, jnp.zeros(len(self.variables.owner), self.dtype), 0)

    def tabulated(self) -> System:
        return System(self.variables, jnp.zeros(len(self.variables.owner), self.dtype), self)

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule:
        return TableRule(self, system.variables, edge_probs)  # type: ignore[arg-type]

    @property
    def sweep_work(self) -> float:
        if not suits_lookups(self.wiring):
            return super().sweep_work
        gathered = self.message_count + self.table_entries / 4
        return UPDATE_WORK * len(self.variables.owner) + GATHER_WORK * gathered

    def sweep(self, system: System, states: States, step: Step) -> States:
        if not suits_lookups(self.wiring):
            return super().sweep(system, states, step)
        return lookups_of(self.wiring).sweep(self.buffer(system.h), system, states, step)

    def scores(self, states: States) -> Scores:
        rows = jax.vmap(self.variables.values_of)(states)
        return lookups_of(self.wiring).scores(self.buffer(states[0]), rows)

    def buffer(self, fields: Vector) -> Float[Array, " entries"]:
        """Lay out the fields and the tables as `TensorNetwork` says."""
        return jnp.concatenate([jnp.zeros_like(fields[:1]), fields, self.flat])

    def strengths(self) -> list[Float[Array, " f"]]:
        stacks = [jnp.zeros(len(scopes), self.dtype) for scopes in self.scopes]
        for group, table in zip(self.wiring.links, self.tables):
            for stack, part in self._by_stack(group, strength(table, group.shape)):
                stacks[stack] = part
        return stacks

    def stacked(self, links: list[Table], singles: Vector, constant: int) -> list[Array]:
        """Lay out a table for each link, and a value for each state, like the stacks."""
        stacks = [jnp.zeros((0,) + (1,) * scopes.shape[1], self.dtype) for scopes in self.scopes]
        others = [
            self.wiring.layout.gather(singles, g.scopes[:, 0])
            if g.shape
            else jnp.full((1, len(g.scopes)), constant, self.dtype)
            for g in self.wiring.groups
            if len(g.shape) < 2
        ]
        for group, table in zip(self.wiring.groups, others + links):
            for (stack, part), (_, axes) in zip(self._by_stack(group, table), group.sources):
                shape = self.variables.state_counts[self.scopes[stack][0]]
                stacks[stack] = permuted(part, group.shape, np.argsort(axes)).T.reshape(-1, *shape)
        return stacks

    def _by_stack(self, group: Group, values: Array) -> list[tuple[int, Array]]:
        stacks = [stack for stack, _ in group.sources]
        ends = np.cumsum([len(self.scopes[stack]) for stack in stacks])
        return list(zip(stacks, jnp.split(values, ends[:-1], axis=-1)))

    def _sides(self, mean: Vector) -> list[list[Side]]:
        return [[take(mean, states) for states in group.states] for group in self.wiring.links]

    def _overlap_covariance(self, tables: list[Table], all_sides: list[list[Side]]) -> Scalar | int:
        """Factors covary through the part of each that depends on just a set that they share."""
        overlaps, cell_count = self.wiring.overlaps
        if not overlaps:
            return 0
        parts, weighted = [], []
        for group, axes, rows, _ in overlaps:
            sides = [side[:, rows] for side in all_sides[group]]
            others = [axis for axis in range(len(sides)) if axis not in axes]
            part = permuted(tables[group][:, rows], list(map(len, sides)), [*others, *axes])
            shared = [sides[axis] for axis in axes]
            part = centred(average(part, [sides[axis] for axis in others]), shared)
            parts.append(part.ravel())
            weighted.append((outer(jnp.multiply, shared) * part).ravel())
        cells = np.concatenate([overlap.cells.ravel() for overlap in overlaps])
        own = jnp.concatenate(parts)
        totals = take(scatter_sum(own, cells, cell_count), cells)
        return inner(jnp.concatenate(weighted), totals - own)


def tabulate(variables: Variables, scopes: Scopes, stacks: list[Array], dtype: np.dtype) -> System:
    indices = (np.asarray(array, np.int32) for array in (variables.state_counts, *scopes))
    return wired(Wiring.of(variables.size, *indices), stacks, dtype)


def wired(wiring: Wiring, stacks: list[Array], dtype: np.dtype) -> System:
    """Sort the tables of `wiring.stacks` into a constant, fields and links."""

    def part(stack: int, axes: tuple[int, ...]) -> Table:
        shape, flat = stacks[stack].shape[1:], flattened(stacks[stack])
        table = permuted(flat, [shape[a] for a in sorted(axes)], np.argsort(np.argsort(axes)))
        return jnp.broadcast_to(table, (len(table), len(wiring.stacks[stack])))

    variables, links = Categorical(wiring.layout), []
    h, constant = jnp.zeros(len(variables.owner), dtype), jnp.zeros((), dtype)
    for group in wiring.groups:
        table = jnp.concatenate([part(*source) for source in group.sources], axis=1)
        if len(group.shape) > 1:
            links.append(table)
        elif group.shape:
            h += wiring.layout.scatter(table, group.scopes[:, 0])
        else:
            constant += table.sum()
    flat = jnp.concatenate([h[:0], *map(jnp.ravel, links)])
    return System(variables, h, Tables(variables, links, wiring, flat), constant)


class StateRule(MessageRule):
    """Messages with a logarithm for each state, the largest 0. Only zeros can cause a -inf."""

    def __init__(self, variables: Categorical, blocks: list[Block], dtype: np.dtype) -> None:
        self.variables, self.blocks = variables, blocks
        self.zero = jnp.zeros(blocks[-1].place.stop if blocks else 0, dtype)

    @abstractmethod
    def gather(self, values: Vector) -> Vector:
        """Give each message the value of the state that it is for."""

    def cavities(self, messages: Vector, field: Vector) -> Vector:
        return self.gather(field) - finite_part(messages)

    def normalised(self, sent: Vector) -> Vector:
        sent -= finite_part(per_block(self.blocks, max_rows, sent))
        # Around loops with zeros, the log of a probability that is long since 0 can keep doubling.
        # Its overflow would pass for a proof that the state is impossible.
        lowest = -(jnp.finfo(sent.dtype).max ** 0.5)
        return jnp.where((sent < lowest) & (sent > -jnp.inf), lowest, sent)

    def residual(self, field: Vector, old: Vector, new: Vector) -> Scalar:
        """Measure how far a factor's marginal is from its variable's."""
        belief = self.gather(self.variables.log_marginals(field))
        scale = per_block(self.blocks, sum_rows, jnp.exp(belief) * finite_part(new - old))
        return largest(visible_change(belief, new - old - scale))

    def weighted_degree(self) -> Vector:
        # Without the barrier, the compiler would take seconds to fold this constant.
        return self.collect(lax.optimization_barrier(self.zero + 1))

    def relevance(self, of_field: Vector) -> Vector:
        return self.gather(of_field)


class TableRule(StateRule):
    def __init__(self, couplings: Tables, variables: Categorical, edge_probs: EdgeProbs) -> None:
        self.couplings, self.layout = couplings, couplings.wiring.messages
        probs: Array | int = 1 if edge_probs is None else edge_probs
        self.link_probs = [probs] * len(couplings.tables)
        if jnp.ndim(probs):
            rows, given = couplings.wiring.link_rows, lax.optimization_barrier(probs)
            self.link_probs = [take(given, part) for part in rows]
            probs = take(given, self.layout.gathered(lambda group, _: rows[group]))
        super().__init__(variables, self.layout.blocks, couplings.dtype)
        self.probs, self.tables = probs, couplings.tables
        if edge_probs is not None:
            self.tables = list(map(log_root, self.tables, self.link_probs))
        self.arranged = self.layout.arrange(self.tables)

    def gather(self, values: Vector) -> Vector:
        return take(values, self.layout.states)

    def collect(self, messages: Vector) -> Vector:
        return scatter_sum(self.probs * messages, self.layout.states, len(self.variables.owner))

    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        cavities = self.cavities(messages, field)
        return self.normalised(self.layout.send(self.arranged, cavities, semiring.reduce))

    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        sums = map(log_sum_exp, self._log_joints(messages, field))
        return sum(map(jnp.sum, map(jnp.multiply, self.link_probs, sums)), self.zero[:0].sum())

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        """Each edge of a factor sees its largest entry, and one counts it."""
        cavities, layout = self.cavities(messages, field), self.layout
        peaks = per_block(
            self.blocks, max_rows, cavities + layout.send(self.arranged, cavities, max_rows)
        )
        return jnp.sum(peaks, where=layout.gathered(layout.first_entries) == 1)

    def spread(self, values: Vector) -> Vector:
        return jnp.where(self.layout.gathered(lambda *_: 1) == 1, self.gather(values), 0)

    def joints(self, messages: Vector, field: Vector) -> Joints:
        logs = self._log_joints(messages, field)
        links = [jnp.exp(joint - finite_part(log_sum_exp(joint))) for joint in logs]
        return list(self.couplings.stacked(links, self.variables.mean(field), 1))

    def _log_joints(self, messages: Vector, field: Vector) -> list[Table]:
        cavities = self.cavities(messages, self.variables.log_marginals(field))
        return [
            table
            + outer(
                jnp.add, [take(cavities, self.layout.place[index, a]) for a in range(len(shape))]
            )
            for index, (shape, table) in enumerate(zip(self.layout.shapes, self.tables))
        ]
