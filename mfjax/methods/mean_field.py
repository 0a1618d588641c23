"""Methods whose state is the means. Each is a free energy, and the rest is derived here."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import Flag, Scalar, Vector, finite_part, inner, or_nan, select
from mfjax.interactions.base import Reduction
from mfjax.interactions.system import System
from mfjax.methods.base import Method, MethodEquation, Result, Start, require_mean_field
from mfjax.methods.feasible import Support, find_support
from mfjax.models.base import Outline
from mfjax.models.problem import Problem
from mfjax.solve.batch import matrix_of
from mfjax.solve.descent import Evaluate, Point, descend, sweep
from mfjax.solve.implicit import Root, Stopping, measure
from mfjax.solve.linear import Linear, conjugate_gradients
from mfjax.solve.matrices import positive_inverse
from mfjax.solve.memory import sparing
from mfjax.solve.solvers import Solver
from mfjax.variables.base import Variables


class Hint(NamedTuple):
    """What an interaction finds on the way, and would be costly to find again."""

    entropy_change: Scalar
    start: Vector | None = None  # of its own search, at a point nearby


class MeanField(Method):
    """The base of the approximations that are a free energy of the means m.

    G(m) = -(entropy + h·m + interaction). A subclass defines `interaction` and nothing else: the
    equation, its solver, the covariance and the gradients are derived from it.

    Examples:
        >>> import mfjax as mf
        >>> class Weiss(mf.MeanField):
        ...     def interaction(self, system, mean):
        ...         return system.couplings.energy(mean)
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, Weiss()).log_z), 3)
        1.413
    """

    def interaction(self, system: System, mean: Vector) -> Scalar:
        """Return what the couplings add to ln Z at fixed means."""
        raise NotImplementedError

    def free_energy(self, system: System, mean: Vector) -> Scalar:
        energy = inner(system.h, mean) + self.interaction(system, mean)
        return -(system.variables.entropy_of_mean(mean) + energy)

    def effective_field(self, system: System, mean: Vector) -> Vector:
        """Return the field that the couplings exert."""
        return jax.grad(partial(self.interaction, system))(mean)

    def entropy_change(self, problem: Problem, mean: Vector) -> Scalar:
        """Return what the couplings add to the entropy at fixed means."""
        value, energy = problem.in_beta(lambda warm: self.interaction(warm.system(), mean))
        return value - energy

    def hinted_interaction(
        self, system: System, mean: Vector, hint: Hint | None
    ) -> tuple[Scalar, Hint | None]:
        """Like `interaction`, for one whose work can be reused."""
        return self.interaction(system, mean), None

    def approached(self, problem: Problem, start: Vector) -> Vector:
        """Return a field from which the descent is cheaper."""
        return start

    def first_hint(self, mean: Vector) -> Hint | None:
        return None

    @property
    def is_multilinear(self) -> bool:
        """Whether the interaction is linear in each variable's mean."""
        return False

    def check(self, outline: Outline) -> None:
        require_mean_field(outline)

    def has_several_optima(self, outline: Outline) -> bool:
        return True

    def root(self, problem: Problem, init: Start | None, solver: Solver) -> tuple[Root, Problem]:
        """Return the solution, and the problem with the support that it was found on."""
        equation, start, support = _posed(self, problem, init)
        return _judged(solver.solve(equation, start), equation, support), equation.problem

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        equation, start, support = _posed(self, problem, init)
        root, entropy = solver.run(_root_and_entropy, solver, equation, start)
        variables = equation.problem.system().variables
        beliefs = sparing(
            lambda field: (variables.expectation(field), variables.marginals(field)), start
        )
        return Result.at(_judged(root, equation, support), *beliefs(root.state), entropy=entropy)

    def covariance(
        self, problem: Problem, init: Start | None, solver: Solver
    ) -> tuple[Float[Array, "s s"], Flag]:
        root, response, problem = self.response(problem, init, solver)
        variables = problem.model.variables
        _, to_user = jax.linearize(lambda mean: variables.to_user(mean).ravel(), response[0])
        both_sides = jax.vmap(to_user, out_axes=1)
        return both_sides(both_sides(response)), root.converged

    def response(
        self, problem: Problem, init: Start | None, solver: Solver
    ) -> tuple[Root, Float[Array, "state state"], Problem]:
        """Invert the Hessian V⁻¹ - A as S (I - Sᵀ A S)⁻¹ Sᵀ, with V = S Sᵀ, which stays finite."""
        root, problem = self.root(problem, init, solver)
        field, problem = jnp.where(root.converged, root.state, 0), problem.without_nan()
        deviation = partial(problem.system().variables.deviation_times, field)
        _, curvature = _operators((MeanFieldEquation(self, problem), field))
        transposed = jax.linear_transpose(deviation, field)
        feedback = matrix_of(
            lambda change: transposed(curvature(deviation(change)))[0],
            field,
            self.workspace(problem.model),
        )
        hessian = jnp.eye(len(field), dtype=field.dtype) - jnp.where(root.converged, feedback, 0)
        both_sides = jax.vmap(deviation, out_axes=1)
        return root, both_sides(both_sides(positive_inverse(hessian)[0])), problem


class MeanFieldEquation(MethodEquation):
    """field = h + effective_field(mean(field))."""

    method: MeanField

    def landscape(self) -> Evaluate:
        system = self.problem.system()
        return _landscape(
            system.variables, system.h, partial(self.method.hinted_interaction, system)
        )

    def reduction(self) -> Reduction | None:
        system = self.problem.system()
        return system.couplings.summed_out(system) if self.method.is_multilinear else None

    def reduced_landscape(self) -> Evaluate:
        variables, h, energy, *_ = self.reduction()  # type: ignore[misc]
        return _landscape(variables, h, lambda mean, _: (energy(mean), None))

    def find_root(self, start: Vector, stopping: Stopping) -> Root:
        outline, landscape = self.problem.model.outline, MeanFieldEquation.landscape
        start = self.method.approached(self.problem, start)
        if self.method.is_multilinear and outline.couplings.may_forbid:
            colours = outline.couplings.colours[outline.variables.owner]
            root = sweep(landscape, colours, self, start, stopping)
        elif reduction := self.reduction():
            landscape = MeanFieldEquation.reduced_landscape
            root = descend(landscape, self, reduction.restricted(start), stopping)
            root = root._replace(state=reduction.extended(root.state))
        else:
            root = descend(landscape, self, start, stopping, self.method.first_hint(start))
        return root._replace(converged=root.converged & jnp.isfinite(root.log_z))

    def update(self, state: Vector) -> Vector:
        return self._update(self.problem.system(), state)

    def stepper(self, damping: float | Scalar) -> Callable[[Vector], Vector]:
        system = self.problem.system()

        def step(old: Vector) -> Vector:
            new = self._update(system, old)
            if not isinstance(damping, int):
                new = system.variables.mixed(old, new, (jnp.log(damping), jnp.log1p(-damping)))
            return new.astype(old.dtype)

        return step

    def assessed(self, state: Vector) -> tuple[Scalar, Scalar]:
        point = self.landscape()(state, None)
        return point.log_z, jax.lax.stop_gradient(point).residual

    def log_z(self, state: Vector) -> Scalar:
        system = self.problem.system()
        mean = system.variables.mean(state)
        return system.uncoupled_log_z(state, mean) + self.method.interaction(system, mean)

    def entropy_change(self, state: Vector) -> Scalar:
        return self.method.entropy_change(self.problem, self.problem.system().variables.mean(state))

    def solve_linear(self, state: Vector, target: Vector, tol: float, transposed: bool) -> Vector:
        # J = A V, so (I - J)⁻¹ = I + A C and its transpose is I + C A, with C the covariance.
        _, curvature = _operators((self, state))
        covariance = partial(conjugate_gradients, _operators, (self, state), tol=tol)
        if transposed:
            return target + covariance(
                curvature(self.problem.system().variables.where_free(target))
            )
        return target + curvature(covariance(target))

    def _update(self, system: System, field: Vector) -> Vector:
        mean = system.variables.mean(field)
        return system.variables.where_free(system.h + self.method.effective_field(system, mean))


def _landscape(variables: Variables, h: Vector, interaction: Callable) -> Evaluate:
    with_slope = jax.value_and_grad(interaction, has_aux=True)

    def evaluate(field: Vector, hint: Hint | None) -> Point:
        field, mean, entropy = variables.distribution(field)
        (energy, hint), slope = with_slope(mean, hint)
        value = entropy + inner(h, mean) + energy
        return Point(field, mean, variables.normalised(h + slope) - field, value, hint)

    return evaluate


def _posed(
    method: MeanField, problem: Problem, init: Start | None
) -> tuple[MeanFieldEquation, Vector, Support | None]:
    """Return the equation, on a support that avoids every zero, and the field to start from."""
    if (support := find_support(problem, init)) is not None:
        problem = problem.tilted(jnp.where(support.box, 0, -jnp.inf).astype(problem.model.dtype))
    system = problem.without_nan().system()
    start = system.h
    if init is not None:
        usual = jnp.isnan(system.variables.mean_of(init.marginals))
        start = jnp.where(usual, start, system.variables.field_of(finite_part(init.marginals)))
    return MeanFieldEquation(method, problem), system.variables.normalised(start), support


def _root_and_entropy(
    solver: Solver, equation: MeanFieldEquation, start: Vector
) -> tuple[Root, Scalar]:
    root = solver.solve(equation, start)
    known, field = root.hint and root.hint.entropy_change, finite_part(root.state)
    change = measure(MeanFieldEquation.entropy_change, equation, field, known)
    variables = equation.problem.system().variables
    return root._replace(hint=None), sparing(lambda field: variables.distribution(field)[2], field)(
        field
    ) + change


def _judged(root: Root, equation: MeanFieldEquation, support: Support | None) -> Root:
    """Without a support the bound is -inf. The residual says whether that is the truth."""
    if support is None:
        return root
    high, broken = jnp.full_like(root.residual, jnp.inf), equation.has_nan()
    missed = root._replace(
        log_z=or_nan(~broken, -high),
        converged=jnp.bool_(False),
        residual=jnp.where(support.impossible, 0, high),
    )
    return select(support.found & ~broken, root, missed)


def _operators(point: tuple[MeanFieldEquation, Vector]) -> tuple[Linear, Linear]:
    """Return V = d mean / d field, and A, the Hessian of the interaction."""
    (equation, field), system = point, point[0].problem.system()
    variables, slope = system.variables, partial(equation.method.effective_field, system)
    _, curvature = jax.linearize(slope, variables.mean(field))
    return partial(variables.variance_times, field), lambda x: variables.where_free(curvature(x))
