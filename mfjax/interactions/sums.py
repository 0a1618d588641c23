"""Several interactions on the same variables, as one."""

import operator
from collections.abc import Callable, Iterable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.arrays import Flag, Scalar, Vector, added
from mfjax.interactions.base import EdgeProbs, Interaction, Linear, Scopes, Scores
from mfjax.interactions.marginals import Joints
from mfjax.interactions.messages import MessageRule, Semiring
from mfjax.interactions.sweeps import Step
from mfjax.interactions.system import System
from mfjax.structure.hypergraph import Hypergraph, union
from mfjax.variables.base import States, Variables


class Sum(Interaction):
    """Several interactions on the same variables, as one.

    Args:
        parts (list[Interaction]): Each keeps its own kernels.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> bond = model.lower().couplings
        >>> float(mf.Sum([bond, bond]).energy(np.ones(2)))
        1.0
    """

    parts: list[Interaction]

    @property
    def variables(self) -> Variables:
        return self.parts[0].variables

    @property
    def scopes(self) -> Scopes:
        return [scopes for part in self.parts for scopes in part.scopes]

    @property
    def graph(self) -> Hypergraph:
        return union(*(part.graph for part in self.parts))

    @property
    def message_count(self) -> int:
        return sum(part.message_count for part in self.parts)

    @property
    def message_entries(self) -> int:
        return sum(part.message_entries for part in self.parts)

    def series_entries(self, order: int) -> int:
        if order > 1 and self._overlap:
            return super().series_entries(order)
        return sum(part.series_entries(order) for part in self.parts)

    @property
    def may_forbid(self) -> bool:
        return any(part.may_forbid for part in self.parts)

    def has_zeros(self) -> Flag | bool:
        return reduce(operator.or_, (part.has_zeros() for part in self.parts))

    def zeros_met(self, mean: Vector) -> Scalar:
        return added(part.zeros_met(mean) for part in self.parts)

    def energy(self, mean: Vector) -> Scalar:
        return added(part.energy(mean) for part in self.parts)

    def residual_variance(self, mean: Vector) -> Scalar:
        if self._overlap:
            return super().residual_variance(mean)
        return added(part.residual_variance(mean) for part in self.parts)

    def log_tables(self) -> list[Float[Array, "f ..."]]:
        return [stack for part in self.parts for stack in part.log_tables()]

    def tabulated(self) -> System:
        return self.parts[0].tabulated() if len(self.parts) == 1 else super().tabulated()

    def message_rule(self, system: System, edge_probs: EdgeProbs) -> MessageRule | None:
        probs: list = [edge_probs] * len(self.parts)
        if edge_probs is not None and edge_probs.ndim:
            ends = np.cumsum([sum(map(len, part.scopes)) for part in self.parts])
            probs = jnp.split(edge_probs, ends[:-1])
        rules = [
            rule for part, p in zip(self.parts, probs) if (rule := part.message_rule(system, p))
        ]
        if len(rules) < len(self.parts):
            return None
        return Joined(rules) if len(rules) > 1 else rules[0]

    @property
    def sweep_work(self) -> float:
        return self.parts[0].sweep_work if len(self.parts) == 1 else super().sweep_work

    def sweep(self, system: System, states: States, step: Step) -> States:
        sweep = self.parts[0].sweep if len(self.parts) == 1 else super().sweep
        return sweep(system, states, step)

    def scores(self, states: States) -> Scores:
        return Scores(*map(added, zip(*(part.scores(states) for part in self.parts))))

    def influence(self) -> Linear:
        products = [part.influence() for part in self.parts]
        return lambda vector: added(product(vector) for product in products)

    @property
    def _overlap(self) -> bool:
        """Whether factors of different parts share a pair of variables, and so covary."""
        if len(self.parts) == 1:
            return False
        return len(self.graph.pair_counts) < sum(len(part.graph.pair_counts) for part in self.parts)


class Joined(MessageRule):
    """The messages of several rules, one after another."""

    def __init__(self, rules: list[MessageRule]) -> None:
        self.rules, self.zero = rules, _joined(rule.zero for rule in rules)

    def collect(self, messages: Vector) -> Vector:
        return added(self._each(lambda rule, own: rule.collect(own), messages))

    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        return _joined(self._each(lambda rule, own: rule.send(own, field, semiring), messages))

    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        return added(self._each(lambda rule, own: rule.log_z(own, field), messages))

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        return added(self._each(lambda rule, own: rule.peaks(own, field), messages))

    def spread(self, values: Vector) -> Vector:
        return _joined(rule.spread(values) for rule in self.rules)

    def joints(self, messages: Vector, field: Vector) -> Joints:
        return added(self._each(lambda rule, own: list(rule.joints(own, field)), messages))

    def weighted_degree(self) -> Vector:
        return added(rule.weighted_degree() for rule in self.rules)

    def residual(self, field: Vector, old: Vector, new: Vector) -> Scalar:
        return reduce(jnp.maximum, self._each(lambda r, *own: r.residual(field, *own), old, new))

    def relevance(self, of_field: Vector) -> Vector:
        return _joined(rule.relevance(of_field) for rule in self.rules)

    def _each(self, function: Callable, *arrays: Vector) -> list:
        ends = np.cumsum([rule.zero.size for rule in self.rules])[:-1]
        parts = zip(self.rules, *(jnp.split(array, ends) for array in arrays))
        return [function(rule, *(x.reshape(rule.zero.shape) for x in own)) for rule, *own in parts]


def _joined(parts: Iterable[Array]) -> Vector:
    return jnp.concatenate([part.ravel() for part in parts])
