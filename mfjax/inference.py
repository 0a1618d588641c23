"""Inference: means, marginals, ln Z, and the free energy that they come from."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import Vector, or_nan
from mfjax.dispatch import Query, Request, as_mean, prepare, run
from mfjax.escalation import escalated
from mfjax.failures import STOPPING, known_failures, warn_of_failures
from mfjax.interactions.system import System
from mfjax.methods.base import Method, Result
from mfjax.methods.compatibility import check_compatible, check_types
from mfjax.methods.default.choice import default_method
from mfjax.methods.default.method import Default
from mfjax.methods.mean_field import MeanField
from mfjax.methods.mixtures.restarted import Restarted, with_restarts
from mfjax.methods.plefka.method import Plefka
from mfjax.models.base import Model
from mfjax.solve.solvers import Solver, Unrolled


def infer(
    model: Model,
    method: Method | None = None,
    evidence: ArrayLike | None = None,
    init: Result | ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    *,
    restarts: int = 0,
    anneal: bool = True,
    solver: Solver | None = None,
    budget: float | None = None,
) -> Result:
    """Estimate the means, the marginals and the log partition function of each model in a batch.

    Args:
        model: The distribution, or a batch of them.
        method: The approximation, such as `TAP()`. By default it is exact if that is cheap.
            Otherwise each member goes on to costlier methods until an answer passes a test.
        evidence: Observed values (..., N) in the model's coding, and NaN for the rest. Or states by
            name: a dictionary, or a data frame with a row for each member.
        init: Where to start: an earlier result, or means (..., N).
        tol: How closely the equation must hold: 1e-5 in float32 and 1e-10 in float64 by default.
        max_steps: When to give up: by default after 5,000 steps, or 10,000 of belief propagation.
        restarts: How many more starts to try, for a method with several optima. See `Restarted`.
        anneal: Whether half of the random restarts are first cooled from a high temperature.
        solver: `Unrolled(steps)`, to take that many plain steps and differentiate through them. The
            method is then `Naive()` by default. Or `OnChip()`, for small dense models on a GPU.
        budget: The most that the default may spend on a member, in CPU seconds by a fixed model of
            the costs: about 10 by default.

    Returns:
        A `Result`, which is differentiable in the model's parameters to any order. If some members
        fail, `converged` marks them, and a plain call warns.

    Raises:
        TooLargeError: If the job would not fit in memory or finish.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> result = mf.infer(model)
        >>> result.method, round(float(result.mean[1]), 3)
        (Exact(), 0.091)
    """
    method, chosen, request = prepare(model, method, evidence, init, tol, max_steps, solver, budget)
    if restarts != 0 and isinstance(method, Default):
        method = default_method(model.outline, budget, 1, Restarted(method, restarts).count)
    elif restarts != 0:
        method = with_restarts(method, model.outline, restarts, anneal)
    result = solve_batch(method, chosen, request)
    if not isinstance(solver, Unrolled):
        warn_of_failures(result.converged, method, result, STOPPING)
    return result.replace(naming=model.naming)


def solve_batch(method: Method, solver: Solver, request: Request) -> Result:
    return escalated(_Inference(method, solver), request)


class _Inference(Query):
    def work(self, model: Model) -> float:
        return self.method.work(model)

    def is_sound(self, answer: Result) -> bool:
        return known_failures(answer.converged) is None

    def answer(self, request: Request) -> Result:
        problem, init, _ = request
        result, constant = self.method.solve(problem, init, self.solver), problem.system().constant
        log_z = or_nan(problem.evidence_is_valid(), result.log_z + constant)
        mean = result.mean.reshape(problem.model.mean_shape)
        beliefs = {
            "mean": mean,
            "marginals": result.marginals,
            "factor_marginals": result.factor_marginals,
            "entropy": result.entropy,
        }
        return result.replace(
            **or_nan(jnp.isfinite(log_z), beliefs),
            log_z=log_z,
            converged=result.converged & jnp.isfinite(log_z),
            residual=jnp.where(constant == -jnp.inf, 0, result.residual),
        )

    def answer_size(self, request: Request) -> int:
        outline = request.problem.model.outline
        rows = (
            outline.size + outline.couplings.message_count * self.method.core.FINDS_FACTOR_MARGINALS
        )
        return outline.size + rows * int(outline.variables.state_counts.max())


def free_energy(model: Model, method: Method, mean: ArrayLike) -> Float[Array, " *batch"]:
    """Evaluate the Gibbs free energy G(m) = -(entropy + h·m + what the couplings add).

    Its minimum is the estimate of -ln Z, and its inverse Hessian there is the covariance.

    Args:
        model: The distribution, or a batch of them.
        method: A `MeanField`, such as `TAP()`.
        mean: (..., N) in the model's coding; past two states, marginals (..., N, K).

    Returns:
        G, (...).

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.free_energy(model, mf.TAP(), [0.0, 0.0])), 3)
        -1.511
    """
    return _at_mean(_free_energy, method, model, mean)


def fixed_point_map(
    model: Model, method: Method
) -> Callable[[ArrayLike], Float[Array, "*batch n"]]:
    """Return the mean field equation as a pure function: on spins, m ↦ tanh(h + ∂T/∂m).

    Args:
        model: The distribution, or a batch of them.
        method: A `MeanField`, whose `interaction` is T.

    Returns:
        A function from means (..., N), or marginals (..., N, K), to the next ones.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> step = mf.fixed_point_map(model, mf.Naive())
        >>> round(float(step([0.0, 0.0])[0]), 3)
        0.197
    """
    _require_free_energy(model, method)
    check_compatible(model.outline, method)
    return jax.tree_util.Partial(_apply_map, method, model)


def plefka_terms(model: Model, order: int, mean: ArrayLike) -> Float[Array, "*batch order"]:
    """Return the terms that the couplings add to ln Z at fixed means, order by order.

    On pairwise spins T_1 = Σ_{i<j} w_ij m_i m_j and T_2 = ½ Σ_{i<j} w_ij² v_i v_j, where v = 1 -
    m². An order can be trusted while the sizes of the terms fall.

    Args:
        model: The distribution, or a batch of them.
        order: The last term.
        mean: (..., N) in the model's coding; past two states, marginals (..., N, K).

    Returns:
        T_1 to T_order, (..., order).

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> [round(term, 3) for term in mf.plefka_terms(model, 3, [0.5, 0.5]).tolist()]
        [0.125, 0.07, 0.012]
    """
    return _at_mean(_terms, Plefka(order), model, mean)


def _apply_map(method: Method, model: Model, mean: ArrayLike) -> Float[Array, "*batch n"]:
    return _at_mean(_next_mean, method, model, mean)


def _free_energy(method: MeanField, system: System, mean: Vector) -> Array:
    return method.free_energy(system, mean) - system.constant


def _next_mean(method: MeanField, system: System, mean: Vector) -> Array:
    variables = system.variables
    return variables.to_user(variables.mean(system.h + method.effective_field(system, mean)))


def _terms(method: Plefka, system: System, mean: Vector) -> Array:
    return jnp.array(method.terms(system, mean), mean.dtype)


class _AtMean(Query):
    function: Callable[[Any, System, Vector], Array]

    def answer(self, request: Request) -> Array:
        system = request.problem.system()
        return self.function(self.method, system, system.variables.from_user(request.data))

    def data_ranks(self, request: Request) -> int:
        return len(request.problem.model.variables.statistic_shape)


def _at_mean(function: Callable, method: Method, model: Model, mean: ArrayLike) -> Array:
    _require_free_energy(model, method)
    method, solver, request = prepare(model, method)
    return run(_AtMean(method, solver, function), request._replace(data=as_mean(model, mean)))


def _require_free_energy(model: Model, method: Method) -> None:
    check_types(model, method, has_default=False)
    if not isinstance(method, MeanField):
        raise ValueError(
            f"{method} is not a function of the means alone. Use Naive(), TAP() or Plefka(order)."
        )
