"""One table on the edges of a graph, times a weight for each edge.

On a lattice an edge has a place at every site, with weight 0 where there is none, so that the
neighbours are found by shifts.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import (
    Scalar,
    Vector,
    added,
    einsum,
    finite_part,
    fusion_barrier,
    inner,
    sum_rows,
    take,
)
from mfjax.interactions import chains, grids
from mfjax.interactions.base import EdgeProbs, ExactEngine, Interaction, Relaxed, Scopes
from mfjax.interactions.edge_messages import Table, through_table
from mfjax.interactions.marginals import Joints, LazyTables
from mfjax.interactions.messages import MAX_PRODUCT, SUM_PRODUCT, MessageRule
from mfjax.interactions.pairs import quadratic
from mfjax.interactions.system import System
from mfjax.interactions.weighted_rule import WeightedRule, edge_joints
from mfjax.solve.blocks import ExactAnswer
from mfjax.solve.choice import Choice, Chooser
from mfjax.structure.graph import Graph
from mfjax.structure.tables import Side, pair_variances
from mfjax.tuning import BLOCK_ENTRIES
from mfjax.variables.base import Marginals
from mfjax.variables.categorical import Categorical


class WeightedTable(Interaction):
    variables: Categorical
    structure: Graph
    w: Float[Array, " e"]
    table: Table

    @property
    def graph(self) -> Graph:
        return self.structure

    @property
    def scopes(self) -> Scopes:
        return self.graph.indices

    def series_entries(self, order: int) -> int:
        return 2 * order * self.message_count

    @property
    def message_entries(self) -> int:
        return 8 * min(self.table_entries, max(BLOCK_ENTRIES, self.table.size))

    def energy(self, mean: Vector) -> Scalar:
        if self.graph.diagonals:
            field = jax.tree_util.Partial(partial(_lattice_field, self.graph.diagonals.offsets))
            return quadratic(field, (self.placed(self.w), self.table), mean) / 2
        marginals = mean.reshape(len(self.table), -1)
        products = self._products(marginals, einsum("ab,bn->an", self.table, marginals))
        return inner(self.placed(self.w), products)

    def residual_variance(self, mean: Vector) -> Scalar:
        variances = pair_variances(self.table, mean.reshape(len(self.table), -1), self._products)
        return inner(self.placed(self.w) ** 2, variances)

    def log_tables(self) -> list[Float[Array, "e k k"]]:
        return [self.w[:, None, None] * self.table]

    def strengths(self) -> list[Float[Array, " e"]]:
        even = jnp.full((len(self.table), 1), 1 / len(self.table), self.w.dtype)
        variance = pair_variances(self.table, even, lambda a, b: sum_rows(a * b))
        return [jnp.tanh(abs(self.w) * jnp.sqrt(jax.nn.relu(variance)))]

    def arranged(self, marginals: Marginals, joints: Joints) -> LazyTables:
        return LazyTables(joints[0])

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule | None:
        return WeightedRule(self, system.variables, edge_probs) if self.w.size else None  # type: ignore[arg-type]

    def exact_engine(self, maximise: bool) -> ExactEngine | None:
        if not (diagonals := self.graph.diagonals) or not diagonals.is_chain:
            return None
        entries = 16 * len(self.variables.owner) + self.message_entries
        return ExactEngine(math.log2(self.table_entries), entries, _chain_sums, _chain_choice)

    @property
    def least_width(self) -> int:
        """A full grid's is its shorter side, and each missing edge takes off at most 1."""
        shape = self.graph.grid_shape
        return min(shape) - (2 * math.prod(shape) - sum(shape) - self.w.size) if shape else 0

    @property
    def has_relaxation(self) -> bool:
        return bool(self.graph.grid_shape)

    def relaxed(self, system: System) -> Relaxed:
        shape, own = self.graph.grid_shape, _own(system)
        across, down = self.placed(self.w).reshape(2, *shape)
        grid = grids.Grid(own.reshape(-1, *shape).swapaxes(0, 1), down, across, self.table)
        labels, bound = grids.best_labels(grid)
        return Relaxed(labels.ravel().astype(own.dtype), bound)

    def placed(self, values: Float[Array, " e"], absent: int = 0) -> Float[Array, " places"]:
        if not (diagonals := self.graph.diagonals):
            return values
        padded = jnp.pad(values, (0, 1), constant_values=absent)
        return fusion_barrier(take(padded, jax.lax.optimization_barrier(diagonals.edges.ravel())))

    def listed(self, values: Float[Array, "places ..."]) -> Float[Array, "e ..."]:
        return take(values, self.graph.diagonals.places) if self.graph.diagonals else values

    def ends(self, values: Float[Array, "k n"], end: int) -> list[Side]:
        """Read the values at one end of each place, in a part for each offset."""
        if diagonals := self.graph.diagonals:
            return _shifted(values, [end * offset for offset in diagonals.offsets])
        if not self.w.size:
            return [values[:, :0]]
        return [self.variables.layout.gather(values.ravel(), self.graph.edges[:, end])]

    def _products(self, first: Float[Array, "k n"], second: Float[Array, "k n"]) -> Array:
        pairs = zip(self.ends(first, 0), self.ends(second, 1))
        return jnp.concatenate([(a * b).sum(axis=0) for a, b in pairs])


def _shifted(values: Float[Array, "... n"], offsets: Sequence[int]) -> list[Float[Array, "... n"]]:
    """Give each site the value that lies each offset ahead, or 0."""
    before, after, size = max(0, -min(offsets)), max(0, *offsets), values.shape[-1]
    padded = fusion_barrier(jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(before, after)]))
    return [padded[..., before + offset :][..., :size] for offset in offsets]


def _lattice_field(
    offsets: tuple[int, ...], parameters: tuple[Array, Table], mean: Vector
) -> Vector:
    weights, table = parameters[0].reshape(len(offsets), -1), parameters[1]
    marginals, back = mean.reshape(len(table), -1), [-offset for offset in offsets]
    ahead = _shifted(einsum("ab,bn->an", table, marginals), offsets)
    behind = _shifted(einsum("ab,bn->an", table.T, marginals), back)
    arriving = [_shifted(row, [offset])[0] for row, offset in zip(weights, back)]
    return fusion_barrier(added(map(jnp.multiply, [*weights, *arriving], ahead + behind))).ravel()


def _own(system: System) -> Float[Array, "k n"]:
    return system.variables.log_table(system.h).T


def _chain(system: System) -> tuple[WeightedTable, chains.Chain]:
    assert isinstance(couplings := system.couplings, WeightedTable)
    return couplings, chains.Chain(_own(system).T, couplings.placed(couplings.w), couplings.table)


def _chain_sums(system: System) -> ExactAnswer:
    couplings, chain = _chain(system)
    log_z, cavities, (marginals, agreements, _) = chains.summed(chain)
    energy = inner(marginals, finite_part(chain.own)) + inner(agreements, chain.weights)
    joints = couplings.arranged(marginals, [edge_joints(couplings, chain.weights, cavities)])
    return ExactAnswer(log_z, energy, marginals, joints)


def _chain_choice(system: System, chooser: Chooser) -> Choice:
    _, chain = _chain(system)
    semiring = MAX_PRODUCT if chooser.key is None else SUM_PRODUCT
    ahead, total = chain.messages(partial(through_table, semiring), True)
    lanes = chains.Chain(chain.own[..., None], chain.weights[:, None], chain.table)
    ahead = jnp.broadcast_to(ahead[..., None], (*ahead.shape, chooser.draws))
    return Choice(total, lanes.chosen(ahead, chooser).T)
