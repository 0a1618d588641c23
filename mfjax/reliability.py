"""How far to trust an answer: its distance from a second opinion, which owes it nothing."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import finite_part, standard_promotion
from mfjax.dispatch import Query, Request, prepare, run
from mfjax.failures import STOPPING, warn_of_failures
from mfjax.inference import solve_batch
from mfjax.methods.base import Method, Result, Start, marginal_error
from mfjax.methods.bethe import Bethe
from mfjax.methods.default.choice import second_opinion
from mfjax.methods.default.method import Default
from mfjax.methods.exact.method import Exact
from mfjax.methods.mixtures.clamped import Clamped
from mfjax.models.base import Model
from mfjax.solve.batch import map_in_pieces

PROBES = 16


def estimate_error(
    model: Model,
    method: Method | None = None,
    evidence: ArrayLike | None = None,
    init: Result | ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    *,
    budget: float | None = None,
) -> Float[Array, " *batch"]:
    """Estimate the mean absolute error of the marginals that `infer` gives with these arguments.

    Where `Exact` fits the budget, this is the true error. Elsewhere it is the distance from
    independent Markov chains, or from `EdgeDeletion` where those do not mix.

    Args:
        model: The distribution, or a batch of them.
        method: The approximation to judge.
        evidence: As for `infer`.
        init: As for `infer`.
        tol: As for `infer`.
        max_steps: As for `infer`.
        budget: The CPU seconds that the reference, and the default, may spend on each member.

    Returns:
        The mean of |p - true p| over the variables and their states, (...). It has no derivative,
        and is NaN for members that fail.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.estimate_error(model, mf.Naive())), 3)
        0.025
    """
    own = budget if method is None else None
    method, solver, request = prepare(model, method, evidence, init, tol, max_steps, None, own)
    result = solve_batch(method, solver, request)
    warn_of_failures(result.converged, method, result, STOPPING)
    (error,) = errors_of([result], model, evidence, budget)
    return jnp.where(result.converged, error, jnp.nan)


def errors_of(
    results: list[Result], model: Model, evidence: ArrayLike | None, budget: float | None = None
) -> list[Array]:
    """Estimate the errors of results at hand, against one opinion that is fit for the last."""

    def is_exact(method: Method) -> bool:
        is_forest = method.core == Bethe() and model.outline.couplings.is_forest
        return is_forest or isinstance(method.core, Exact)

    if not model.outline.couplings.is_listed:
        raise ValueError(
            f"Only Naive() applies to so large a {model.outline.name}, so there is no second "
            "opinion. Estimate the error on a smaller one, such as a part of the image."
        )
    opinion = next((result for result in results if is_exact(result.method)), None)
    if opinion is None:
        method, solver, request = prepare(model, second_opinion(model.outline, budget), evidence)
        judged = Start(results[-1].marginals) if isinstance(method, Default) else None
        opinion = solve_batch(method, solver, lax.stop_gradient(request._replace(init=judged)))
        if not is_exact(method) and opinion.error is None:  # there are no chains to ask
            request = lax.stop_gradient(request._replace(init=Start(opinion.marginals)))
            opinion = opinion.replace(error=run(_ClampingChange(method, solver), request))
    opinion = opinion.replace(method=None)
    return [_distance(model.state_counts, result.marginals, opinion) for result in results]


@jax.jit
@standard_promotion()
def _distance(counts: np.ndarray, marginals: Array, opinion: Result) -> Array:
    distance = lax.stop_gradient(marginal_error(marginals, opinion.marginals, counts))
    if opinion.error is None:
        return distance
    # The noise of chains that have mixed is part of the distance. Any other doubt comes on top.
    is_noise = opinion.log_z_error is not None and opinion.converged & (opinion.log_z_error >= 0)
    cleared = jnp.sqrt(jnp.maximum(distance**2 - opinion.error**2, (opinion.error / 2) ** 2))
    return jnp.where(is_noise, cleared, jnp.hypot(distance, opinion.error))


class _ClampingChange(Query):
    """Clamping a variable cuts the loops through it, which cause most of its own error."""

    def answer(self, request: Request) -> Array:
        (problem, init, _), clamped = request, Clamped(self.method, 1)
        assert init is not None
        model = problem.model

        def change(variable: Array) -> Array:
            found = clamped.at(variable[None], problem, init, self.solver).marginals
            return jnp.abs(found - init.marginals)[variable].mean()

        probes = jnp.asarray(np.random.default_rng(0).permutation(model.size)[:PROBES])
        return finite_part(map_in_pieces(change, probes, clamped.workspace(model))).mean()

    def workspace(self, request: Request) -> int:
        return PROBES * Clamped(self.method, 1).workspace(request.problem.model)
