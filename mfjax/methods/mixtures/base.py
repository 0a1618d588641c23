"""What the methods around another share."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mfjax.arrays import log_sum_exp, safe_log
from mfjax.interactions.marginals import mixed
from mfjax.methods.base import Method, Result, Start
from mfjax.models.base import Outline
from mfjax.models.problem import Evidence, Problem
from mfjax.solve.batch import map_in_pieces
from mfjax.solve.solvers import Solver


class MetaMethod(Method):
    method: Method

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method):
            raise TypeError(f"Expected a method, not {self.method!r}. Pass one such as mf.TAP().")

    @property
    def core(self) -> Method:
        return self.method.core

    def runs(self, outline: Outline) -> int:
        raise NotImplementedError

    def specialised(self, outline: Outline, evidence: Evidence) -> Self:
        inner = self.method.specialised(outline, evidence)
        return self if inner is self.method else self.replace(method=inner)

    def check(self, outline: Outline) -> None:
        self.method.check(outline)

    def entries(self, outline: Outline) -> int:
        return min(self.runs(outline), 16) * self.method.entries(outline)


def solve_from_each(
    method: Method, problem: Problem, starts: Float[Array, "runs n k"], solver: Solver
) -> tuple[Result, Bool[Array, " runs"]]:
    """Return the results, and which are worth keeping. NaN marginals stand for the usual start."""

    def run(marginals: Array) -> tuple[Result, Array]:
        result = method.solve(problem, Start(marginals), solver)
        return result, method.core.series_ratio(*lax.stop_gradient((problem, result.marginals)))

    results, ratios = map_in_pieces(run, lax.stop_gradient(starts), method.workspace(problem.model))
    finite = jnp.isfinite(results.log_z)
    usable = jnp.where(results.converged.any(), results.converged, finite | ~finite.any())
    least = jnp.min(ratios, where=usable, initial=jnp.inf)
    return results, usable & ~(ratios > jnp.maximum(1, 1.01 * least))


def best(results: Result, kept: Bool[Array, " runs"]) -> Result:
    chosen = jnp.argmax(jnp.where(kept, results.log_z, -jnp.inf))
    return jax.tree.map(lambda leaf: leaf[chosen], results)


def mixture(results: Result, counted: Bool[Array, " runs"], tol: float) -> Result:
    """Mix answers by their Z's. One that is impossible, or too light to matter, may have failed."""
    logs = jnp.where(counted, results.log_z, -jnp.inf)
    log_z = log_sum_exp(logs)
    probs = jax.nn.softmax(jnp.where(jnp.isfinite(log_z), logs, 0))
    matters = counted & ~results.contradiction & ~(jnp.isfinite(logs) & (probs <= tol))

    def worst(reduce: Callable, values: Array, empty: int) -> Array:
        return reduce(jnp.where(matters, values, empty))

    return Result(
        mean=mixed(probs, results.mean),
        marginals=mixed(probs, results.marginals),
        log_z=log_z,
        converged=worst(jnp.all, results.converged, True) & jnp.isfinite(log_z),
        steps=worst(jnp.max, results.steps, 0),
        residual=worst(jnp.max, results.residual, 0),
        factor_marginals=mixed(probs, results.factor_marginals),
        entropy=mixed(probs, results.entropy - safe_log(probs)),
    )
