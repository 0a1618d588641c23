"""Belief propagation: the Bethe and tree-reweighted approximations, whose state is messages."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mfjax.arrays import Flag, Scalar, Vector, finite_part, is_traced
from mfjax.errors import UnsupportedError
from mfjax.interactions.base import EdgeProbs, Interaction
from mfjax.interactions.messages import MAX_PRODUCT, SUM_PRODUCT, Semiring
from mfjax.interactions.system import System
from mfjax.methods.base import Method, MethodEquation, Result, Start
from mfjax.models.base import Model, Outline
from mfjax.models.checks import as_real
from mfjax.models.problem import Problem
from mfjax.solve.implicit import Root, Stopping
from mfjax.solve.propagation.anderson import window
from mfjax.solve.propagation.network import blend
from mfjax.solve.propagation.schedule import propagate
from mfjax.solve.solvers import Solver
from mfjax.variables.base import Marginals

STRONG = 100.0
MAX_PRODUCT_STEPS = 500


class Network:
    """Variables, and a rule for the messages that the factors send them."""

    def __init__(
        self, system: System, edge_probs: EdgeProbs = None, semiring: Semiring = SUM_PRODUCT
    ) -> None:
        self.is_forest = edge_probs is None and system.couplings.is_forest
        rule = system.couplings.message_rule(system, edge_probs)
        if rule is None:
            system = system.tabulated()
            rule = system.couplings.message_rule(system, edge_probs)
        assert rule is not None
        self.system, self.variables, self.rule = system, system.variables, rule
        self.semiring, self.change = semiring, system.variables.change
        self.shortcut, self.is_convex = rule.shortcut, rule.IS_CONVEX

    def field(self, messages: Vector) -> Vector:
        return self.variables.belief(self.system.h + self.rule.collect(messages))

    def send(self, messages: Vector, field: Vector) -> Vector:
        return self.rule.send(messages, field, self.semiring)

    def update(self, messages: Vector) -> Vector:
        return self.send(messages, self.field(messages))

    def messages_for(self, marginals: Marginals) -> Vector:
        if self.rule.IS_CONVEX:
            return self.rule.zero
        return finite_part(
            self.send(self.rule.zero, finite_part(self.variables.field_of(marginals)))
        )

    def log_z(self, messages: Vector) -> Scalar:
        total = self.system.h + self.rule.collect(messages)
        return self.variables.log_normaliser(total) + self.rule.log_z(messages, total)

    def residual(self, field: Vector, old: Vector, new: Vector) -> Scalar:
        return self.rule.residual(field, old, new)

    def is_constrained(self) -> Flag | bool:
        return self.rule.IS_CONVEX or self.system.couplings.has_zeros()

    def weighted_degree(self) -> Vector:
        return self.rule.weighted_degree()

    def relevance(self, field: Vector) -> Vector:
        of_field = self.variables.relevance(field)
        return jnp.append(self.rule.relevance(of_field), of_field * (not self.rule.IS_CONVEX))


class Bethe(Method):
    """Loopy belief propagation, or sum-product, and the Bethe estimate of ln Z. Exact on trees.

    Its fixed points are the stationary points of Σ_C ⟨ln ψ_C⟩ + Σ_i H(q_i) - Σ_C D(q_C ‖ Π q_i),
    over beliefs q that agree on each variable (Yedidia, Freeman and Weiss, 2005).

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> result = mf.infer(model, mf.Bethe())
        >>> round(float(result.log_z), 3), result.factor_marginals.shape
        (1.526, (2, 2, 2, 2))
    """

    MAX_STEPS = 10_000
    FINDS_FACTOR_MARGINALS = True

    is_hopeful: bool = dataclasses.field(default=False, init=False)

    def counting_numbers(self, couplings: Interaction) -> EdgeProbs:
        """Return the weight of each factor's entropy, or None if they are all 1."""
        return None

    def check(self, outline: Outline) -> None:
        outline.couplings.require_listed()

    def has_several_optima(self, outline: Outline) -> bool:
        return outline.couplings.HAS_MEAN_FIELD

    def entries(self, outline: Outline) -> int:
        messages = outline.couplings.message_count
        own = (8 + 2 * window(messages)) * messages + outline.couplings.message_entries
        return super().entries(outline) + own

    def hopeful(self, model: Model) -> "Bethe | None":
        return None if model.outline.couplings.is_forest else self.replace(is_hopeful=True)

    def favoured(self, problem: Problem, solver: Solver) -> Vector:
        """Max-product often cycles, so it takes a fixed number of damped steps."""
        system = problem.system()
        network = Network(system, self.counting_numbers(system.couplings), MAX_PRODUCT)
        messages = lax.fori_loop(
            0,
            MAX_PRODUCT_STEPS,
            lambda _, old: blend(old, network.update(old), 0.5),
            network.rule.zero,
        )
        return system.variables.mean_of(network.variables.marginals(network.field(messages)))

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        equation = BetheEquation(self, problem)
        network = equation.without_nan().network()
        start = network.rule.zero
        if init is not None and init.messages is not None and len(init.messages) == start.size:
            # What was certain there need not be here, so it is only very likely.
            given = jnp.nan_to_num(init.messages, posinf=STRONG, neginf=-STRONG)
            start = given.reshape(start.shape)
        elif init is not None:
            start = network.messages_for(init.marginals)
        root = solver.solve(equation, start)
        root = root._replace(
            converged=root.converged & jnp.isfinite(root.log_z),
            residual=jnp.where(root.log_z == -jnp.inf, 0, root.residual),
        )

        field, outline = network.field(root.state), problem.model.outline
        marginals = network.variables.marginals(field)
        joints = network.rule.factor_marginals(outline.couplings, marginals, root.state, field)
        mean = outline.variables.expected_value(marginals)
        if network.variables.coding == outline.variables.coding:
            mean = network.variables.expectation(field)  # which keeps the digits of a small one
        if (energy := network.rule.energy(marginals, joints)) is None:
            energy = equation.without_nan().energy(root.state)
        return Result.at(
            root,
            mean,
            marginals,
            factor_marginals=joints,
            messages=root.state.ravel(),
            entropy=root.log_z - energy,
        )


class TreeReweighted(Bethe):
    """Tree-reweighted belief propagation on pairwise models. Its converged ln Z is an upper bound.

    It is `Bethe` with each edge's D(q_ij ‖ q_i q_j) multiplied by that edge's probability ρ_ij,
    which makes the problem concave (Wainwright, Jaakkola and Willsky, 2005).

    Args:
        edge_probs (Array | None): How often each edge lies in a spanning forest, drawn from some
            distribution: one number, an array like the couplings `w` of spins, or one number for
            each factor. By default they come from a few forests that cover the edges evenly.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.TreeReweighted(0.5)).log_z), 3)
        1.62
    """

    edge_probs: Array | None = None

    def __post_init__(self) -> None:
        if self.edge_probs is None:
            return
        probs = vars(self)["edge_probs"] = 1.0 * as_real("edge_probs", self.edge_probs)
        if not is_traced(probs) and not np.all((probs >= 0) & (probs <= 1)):
            raise ValueError("edge_probs must lie from 0 to 1, and be above 0 on each edge.")

    @property
    def name(self) -> str:
        return "trw"

    def counting_numbers(self, couplings: Interaction) -> EdgeProbs:
        if self.edge_probs is None and couplings.is_forest:
            return None
        given = None if self.edge_probs is None else jnp.asarray(self.edge_probs)
        return couplings.edge_probs(given).astype(couplings.dtype)

    def has_several_optima(self, outline: Outline) -> bool:
        return False

    def check(self, outline: Outline) -> None:
        super().check(outline)
        if outline.couplings.arity > 2 or not outline.couplings.HAS_MEAN_FIELD:
            raise UnsupportedError("a pairwise model")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'' if self.edge_probs is None else 'edge_probs'})"


class BetheEquation(MethodEquation):
    """messages = send(messages)."""

    method: Bethe

    def network(self) -> Network:
        system = self.problem.system()
        return Network(system, self.method.counting_numbers(system.couplings))

    def find_root(self, start: Vector, stopping: Stopping) -> Root:
        root = propagate(BetheEquation.network, self, start, stopping, self.method.is_hopeful)
        log_z = jnp.where(self.has_nan(), jnp.nan, self.log_z(root.state))
        return root._replace(log_z=log_z, converged=root.converged & jnp.isfinite(log_z))

    def update(self, state: Vector) -> Vector:
        return finite_part(self.network().update(state))

    def stepper(self, damping: float | Scalar) -> Callable[[Vector], Vector]:
        update = self.network().update
        if isinstance(damping, int):
            return update
        return lambda old: blend(old, update(old), 1 - damping).astype(old.dtype)

    def assessed(self, state: Vector) -> tuple[Scalar, Scalar]:
        network, old = lax.stop_gradient(self).network(), lax.stop_gradient(state)
        return self.log_z(state), network.residual(network.field(old), old, network.update(old))

    def log_z(self, state: Vector) -> Scalar:
        return self.network().log_z(state)

    @jax.checkpoint
    def energy(self, state: Vector) -> Scalar:
        """Return the mean log-weight."""
        return self.problem.in_beta(lambda warm: self.replace(problem=warm).log_z(state))[1]
