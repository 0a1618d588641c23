"""Methods that test their own answers. Each has converged only if its `error` is small."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, finite_part, inner, or_nan
from mfjax.errors import TooLargeError
from mfjax.methods.base import Method, Result, Start, marginal_error
from mfjax.methods.default import chain_test
from mfjax.methods.edge_deletion import EdgeDeletion
from mfjax.methods.exact.method import Exact
from mfjax.methods.gibbs.chains import systematic_choice
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.mixtures.base import MetaMethod, mixture
from mfjax.methods.mixtures.phases import Phases
from mfjax.models.base import Model, Outline
from mfjax.models.problem import Problem
from mfjax.solve.solvers import Implicit, Solver

GOOD, ACCEPTABLE = 0.02, 0.025  # errors: one that ends the search, and one that has converged
UNTESTED = 0.022  # the least error where there may be several phases, whose weights nothing tests
DOUBTFUL = 0.05  # the least error of an answer that fails in some other way


class Stage(MetaMethod):
    max_steps: int = Method.MAX_STEPS

    def tested(self, problem: Problem, init: Start | None, solver: Implicit) -> Result:
        """Solve, and set `error`."""
        raise NotImplementedError

    def limited(self, solver: Solver) -> Implicit:
        assert isinstance(solver, Implicit)
        return solver.replace(max_steps=min(solver.max_steps, self.max_steps))

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        """The error is NaN where no other method could do better."""
        result = self.tested(problem._replace(member=None), init, self.limited(solver))
        error = jnp.nan_to_num(lax.stop_gradient(result.error), nan=jnp.inf, posinf=jnp.inf)
        error = jnp.where(result.converged & result.in_range, error, jnp.hypot(error, DOUBTFUL))
        error = jnp.where(jnp.isfinite(result.log_z), error, jnp.inf)
        error = or_nan(problem.is_posed() & ~problem.has_nan() & ~result.contradiction, error)
        return result.replace(converged=error <= ACCEPTABLE, error=error)

    def runs(self, outline: Outline) -> int:
        return 1

    def __repr__(self) -> str:
        return repr(self.method)


class Single(Stage):
    """One solution is all there is, if chains from anywhere soon average to it."""

    SPACING: ClassVar[int] = 2

    cost: int = 0

    def work(self, model: Model) -> float:
        return self.cost

    def tested(self, problem: Problem, init: Start | None, solver: Implicit) -> Result:
        result = self.method.solve(problem, init, solver)
        system, marginals = lax.stop_gradient((problem.without_nan().system(), result.marginals))
        return result.replace(error=chain_test.from_anywhere(system, marginals, self.SPACING).error)

    def entries(self, outline: Outline) -> int:
        chains = Gibbs(0, chain_test.chain_count(outline.size)).entries(outline)
        return max(self.method.entries(outline), chains // 8)


class Mixed(Stage):
    """Phases are all there is, if random starts find no other, and chains keep to each."""

    SPACING: ClassVar[int] = 8

    method: Phases

    def tested(self, problem: Problem, init: Start | None, solver: Implicit) -> Result:
        results, counted = self.method.solutions(problem, init, solver)
        found, log_z, problem = lax.stop_gradient((results.marginals, results.log_z, problem))
        probs = jax.nn.softmax(jnp.where(counted, log_z, -jnp.inf))
        counts, system = problem.model.state_counts, problem.without_nan().system()
        ordered, random = jnp.split(found, [len(found) - self.method.count])
        strays = lax.map(lambda one: marginal_error(ordered, one, counts).min(), random)
        # One that weighs nothing still shows that there are more solutions than were tried.
        doubt = jnp.minimum(strays.max(), DOUBTFUL)
        doubt = jnp.maximum(doubt, inner(probs[len(ordered) :], strays))
        chains = 2 * chain_test.chain_count(len(counts))
        chosen = systematic_choice(jax.random.key(0), finite_part(probs), chains)
        shared, lasting = chain_test.from_within(system, found[chosen], self.SPACING)
        rivals = marginal_error(found, found[probs.argmax()], counts).max()
        if system.couplings.arity <= 2:  # chains from anywhere would never find a codeword
            anywhere = chain_test.from_anywhere(system, found[probs.argmax()], self.SPACING)
            rivals = jnp.maximum(rivals, anywhere.error)
        untested = jnp.minimum(rivals, UNTESTED)
        error = jnp.array([jnp.hypot(shared, doubt), lasting / 4, untested]).max()
        return mixture(results, counted, solver.tol).replace(error=error)


class Summed(Stage):
    """Exact, where the member's own evidence leaves at most `reach` to do."""

    method: Exact
    reach: int = 0

    def check(self, outline: Outline) -> None:
        if not self.method.fits(outline, self.reach):
            raise TooLargeError(f"{self} would pass its budget.")

    def hopeful(self, model: Model) -> "Summed | None":
        method = self.method.hopeful(model)
        return None if method is None else self.replace(method=method)

    def tested(self, problem: Problem, init: Start | None, solver: Implicit) -> Result:
        result = self.method.solve(problem, None, solver)
        return result.replace(error=result.residual)


class Regions(Stage):
    """Large regions are enough if far smaller ones agree, from the opposite start.

    The two share part of their error, so their distance counts twice.
    """

    method: EdgeDeletion

    @property
    def smaller(self) -> EdgeDeletion:
        return self.method.replace(step_work=self.method.step_work // 32)

    def check(self, outline: Outline) -> None:
        super().check(outline)
        if self.method.parts(outline)[1].shape == self.smaller.parts(outline)[1].shape != (0, 1):
            raise TooLargeError(f"{self} has nothing to be compared with.")

    def tested(self, problem: Problem, init: Start | None, solver: Implicit) -> Result:
        result = self.method.solve(problem, None, solver)
        problem, marginals = lax.stop_gradient((problem, result.marginals))
        other = self.smaller.solve(problem, Start(1 - marginals), solver).marginals
        return result.replace(
            error=2 * marginal_error(marginals, other, problem.model.state_counts)
        )


class Sampled(Stage):
    """Chains that have mixed, and have found as much of Z as the best answer so far proves."""

    method: Gibbs
    judges: bool = False  # if so, `init` is the answer to be judged

    def work(self, model: Model) -> float:
        return self.method.work(model)

    def tested(self, problem: Problem, init: Start | None, solver: Implicit) -> Result:
        result = self.method.solve(problem, init if self.judges else None, solver)
        if init is None or result.log_z_error is None:
            return result
        bound = _lower_bound(*lax.stop_gradient((problem.without_nan(), init.marginals)))
        missed = bound - result.log_z > 1 + 3 * result.log_z_error + 1e-5 * jnp.abs(bound)
        return result.replace(converged=result.converged & ~missed)


def _lower_bound(problem: Problem, marginals: Float[Array, "n k"]) -> Scalar:
    system = problem.system()
    mean = system.variables.mean_of(marginals)
    bound = system.variables.entropy_of_mean(mean) + system.energy(mean)
    return jnp.where(system.couplings.zeros_met(mean) < 1e-3, bound, -jnp.inf)
