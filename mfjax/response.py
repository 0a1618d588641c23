"""Correlations by linear response: derivatives of the means in the fields."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from mfjax.arrays import or_nan
from mfjax.dispatch import Query, Request, prepare
from mfjax.errors import TooLargeError
from mfjax.escalation import run_as_chosen
from mfjax.failures import STOPPING, warn_of_failures
from mfjax.inference import solve_batch
from mfjax.methods.base import Method, Result, no_tilt, tilted
from mfjax.methods.compatibility import check_types
from mfjax.models.base import Model
from mfjax.solve.batch import DIRECTION_AXES, jacobian, map_in_pieces
from mfjax.structure.base import as_indices

MAX_CUMULANT = 6  # each order doubles the program
DIRECTIONS_A_SOLVE = 16  # as the default method counts them: correlations may take longer

Answer = tuple[Float[Array, "..."], Bool[Array, "..."]]  # with `converged`


def covariance(
    model: Model,
    method: Method | None = None,
    evidence: ArrayLike | None = None,
    init: Result | ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    *,
    indices: ArrayLike | None = None,
    budget: float | None = None,
) -> Float[Array, "*batch n n"]:
    """Return the covariance, or susceptibility, by linear response: C = ∂m/∂h = (∂²G/∂m²)⁻¹.

    Args:
        model: The distribution, or a batch of them.
        method: As for `infer`.
        evidence: As for `infer`.
        init: As for `infer`.
        tol: As for `infer`.
        max_steps: As for `infer`.
        indices: Pairs of variables, (M, 2). Only their entries are computed.
        budget: As for `infer`.

    Returns:
        (..., N, N), or (..., M) with `indices`. Past two states it is that of their indicators,
        with two more axes (K, K). Members that fail are NaN.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.covariance(model, mf.TAP())[0, 1]), 3)
        0.377
    """
    return _correlations(model, method, 2, indices, evidence, init, tol, max_steps, None, budget)


def cumulant(
    model: Model,
    method: Method | None,
    order: int,
    evidence: ArrayLike | None = None,
    init: Result | ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    *,
    indices: ArrayLike | None = None,
    budget: float | None = None,
) -> Float[Array, "..."]:
    """Return connected correlations: the derivatives ∂ᵏ ln Z / ∂h_i ⋯ ∂h_j.

    Args:
        model: The distribution, or a batch of them.
        method: As for `infer`.
        order: k, up to 6. Order 1 is the mean, and order 2 the covariance.
        evidence: As for `infer`.
        init: As for `infer`.
        tol: As for `infer`.
        max_steps: As for `infer`.
        indices: Rows of k variables, (M, k). Only their entries are computed.
        budget: As for `infer`.

    Returns:
        (..., N, ..., N) with k axes of N, or (..., M) with `indices`. Past two states, k axes of K
        follow. Members that fail are NaN.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.cumulant(model, mf.Exact(), 3)[0, 0, 1]), 3)
        -0.175
    """
    if not isinstance(order, numbers.Integral) or order < 1:
        raise ValueError(f"order must be a whole number from 1 up, such as 3, not {order!r}.")
    if order > MAX_CUMULANT:
        raise TooLargeError(
            f"A cumulant of order {order} takes {2 ** (order - 1) - 1} nested solves, too many to "
            f"compile. Use an order up to {MAX_CUMULANT}."
        )
    return _correlations(
        model, method, order, indices, evidence, init, tol, max_steps, None, budget
    )


def _correlations(
    model: Model, method: Method | None, order: int, indices: ArrayLike | None, *arguments: Any
) -> Array:
    check_types(model, method)
    picks = _plan_picks(model, indices, order)
    solves = max(1, _directions(model, order, picks) / DIRECTIONS_A_SOLVE)
    method, solver, request = prepare(model, method, *arguments, solves=solves)  # type: ignore[misc]
    query = _Cumulant(method, solver, int(order), picks)
    values, converged = run_as_chosen(query, request, partial(solve_batch, method, solver, request))
    warn_of_failures(converged, method, remedies=STOPPING)
    return values


class _Picks(NamedTuple):
    """Entries that differ only in their last index come from one derivative of all the means."""

    directions: Int[np.ndarray, "groups order-1"]
    last: Int[np.ndarray, "groups most"]
    position: Int[np.ndarray, "..."]  # of each wanted entry, in `last` flattened


def _directions(model: Model, order: int, picks: _Picks | None) -> int:
    size = math.prod(model.variables.statistic_shape)
    return size ** (order - 1) if picks is None else len(picks.directions)


class _Cumulant(Query):
    order: int
    picks: _Picks | None

    def answer(self, request: Request) -> Answer:
        values, converged = (
            self._picked(request, self.picks) if self.picks else self._whole(request)
        )
        converged &= request.problem.is_posed() & jnp.isfinite(values).all()
        return or_nan(converged, values), converged

    def workspace(self, request: Request) -> int:
        model = request.problem.model
        solves = 2**self.order * min(_directions(model, self.order, self.picks), 4)
        return (
            solves * super().workspace(request)
            + 4 * self.answer_size(request) * model.dtype.itemsize
        )

    def answer_size(self, request: Request) -> int:
        size = math.prod(request.problem.model.variables.statistic_shape)
        return self.picks.last.size if self.picks else size**self.order

    def _whole(self, request: Request) -> Answer:
        (problem, init, _), method = request, self.method
        shape = problem.model.variables.statistic_shape

        def tensor(order: int, tilt: Array) -> Answer:
            if order == 1:
                return method.statistics(problem, init, self.solver, tilt)
            if order == 2:
                matrix, converged = method.covariance(tilted(problem, tilt), init, self.solver)
                return (matrix + matrix.T) / 2, converged
            workspace = len(tilt) ** (order - 2) * method.workspace(problem.model)
            return jacobian(partial(tensor, order - 1), tilt, workspace)

        values, converged = tensor(self.order, no_tilt(problem.model))
        variables_first = np.arange(self.order * len(shape)).reshape(self.order, -1).T.ravel()
        return values.reshape(shape * self.order).transpose(variables_first), converged

    def _picked(self, request: Request, picks: _Picks) -> Answer:
        (problem, init, _), zero = request, no_tilt(request.problem.model)

        def along(function: Callable[[Array], Answer], index: Array, tilt: Array) -> Answer:
            unit = jax.nn.one_hot(index, len(zero), dtype=zero.dtype)
            return jax.jvp(function, (tilt,), (unit,), has_aux=True)[1:]

        def group(indices: tuple[Array, Array]) -> Answer:
            function = partial(self.method.statistics, problem, init, self.solver)
            for index in indices[0]:
                function = partial(along, function, index)
            values, converged = function(zero)
            return values[indices[1]], converged

        workspace = 2 ** (self.order - 1) * self.method.workspace(problem.model)
        values, converged = map_in_pieces(group, picks[:2], workspace, DIRECTION_AXES)
        return values.ravel()[picks.position], converged.all()


def _plan_picks(model: Model, indices: ArrayLike | None, order: int) -> _Picks | None:
    if indices is None:
        return None
    indices = as_indices("indices", indices)
    if indices.shape[-1:] != (order,):
        raise ValueError(
            f"indices has shape {indices.shape}, but must be (M, {order}): "
            f"one row of {order} variables for each entry."
        )
    if ((indices < 0) | (indices >= model.size)).any():
        raise ValueError(
            f"indices runs from {indices.min()} to {indices.max()}, which is out of range. "
            f"Number the variables from 0 to {model.size - 1}."
        )
    if len(model.variables.statistic_shape) == 2:
        states = model.variables.statistic_shape[1]
        every_state = np.moveaxis(np.indices((states,) * order), 0, -1)
        indices = indices.reshape(*indices.shape[:-1], *[1] * order, order) * states + every_state

    rows = indices.reshape(-1, order)
    directions, group, counts = np.unique(
        rows[:, :-1], axis=0, return_inverse=True, return_counts=True
    )
    group = group.ravel()
    rank = np.argsort(np.argsort(group, kind="stable")) - (np.cumsum(counts) - counts)[group]
    last = np.zeros((len(directions), counts.max(initial=0)), np.int32)
    last[group, rank] = rows[:, -1]
    return _Picks(directions, last, (group * last.shape[1] + rank).reshape(indices.shape[:-1]))
