"""How likely data is under a model."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from mfjax.arrays import (
    first_true,
    is_traced,
    log_sum_exp,
    or_nan,
    select,
    standard_promotion,
)
from mfjax.dispatch import Query, Request, prepare, run, solve_member
from mfjax.escalation import escalated
from mfjax.failures import warn_of_failures
from mfjax.learning.sums import BLOCK_ROWS, Rows, map_rows
from mfjax.methods.base import Method, Result
from mfjax.methods.compatibility import check_types
from mfjax.methods.default.choice import exact_reach
from mfjax.methods.exact.method import Exact
from mfjax.methods.plefka.method import Naive
from mfjax.models.base import Model
from mfjax.models.problem import Problem, as_evidence
from mfjax.solve.batch import MAP_AXES, batch_count, map_in_pieces
from mfjax.solve.loop import anywhere
from mfjax.solve.memory import piece_bytes

MAX_COMPLETIONS = 256  # of a row, up to which its missing values are summed over one by one
LARGEST_ERROR = 1e-3  # of a sampler's ln Z for each variable, and at least 1
HEAVY_BYTES = 2**20  # of workspace, from which rows gain nothing by being solved together


def log_likelihood(
    model: Model, data: ArrayLike, method: Method | None = None, *, budget: float | None = None
) -> Float[Array, "*batch rows"]:
    """Return ln p of each row of data: its log-weight, less ln Z.

    Args:
        model: The distribution, or a batch of them.
        data: (..., rows, N) in the model's coding. NaN marks a missing value, which is summed over.
            So are hidden units, which the rows leave out.
        method: For ln Z and for those sums. By default, as for `infer`.
        budget: As for `infer`.

    Returns:
        (..., rows), with NaN where inference fails. No row's answer depends on the others.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.log_likelihood(model, [[1, 1]])[0]), 3)
        -0.826
    """
    check_types(model, method)
    rows = as_data(model, data)
    batch_count((model, rows), (model.ranks, 2))
    exact_sums = method in (None, Exact())
    # An error of ln Z counts in full, so the sum is exact wherever that can be afforded.
    is_exact = method is None and Exact().fits(model.outline, exact_reach(model.outline, budget))
    method, solver, request = prepare(
        model, Exact() if is_exact else method, budget=None if is_exact else budget
    )
    # ln Z is mapped over the model's batch axes alone, whatever those of the data.
    total = escalated(_LogZ(method, solver), request)
    query = _ClampedLogZ(method, solver, has_gaps(model, rows), exact_sums)
    values, converged = _normalised(
        run(query, request._replace(data=rows)), (total.log_z, total.converged)
    )
    warn_of_failures(converged, method)
    return values


def pseudo_log_likelihood(model: Model, data: ArrayLike) -> Float[Array, "*batch rows"]:
    """Return Σ_i ln p(x_i | the other variables) of each row of data, exactly.

    Args:
        model: The distribution, or a batch of them.
        data: Complete rows in the model's coding, (..., rows, N). For an `RBM`, the visible units.

    Returns:
        (..., rows).

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.pseudo_log_likelihood(model, [[1, 1]])[0]), 3)
        -0.534
    """
    if not isinstance(model, Model) or not _has_closed_form(model):
        raise ValueError(f"{model!r} has no pseudolikelihood. Use log_likelihood on a model.")
    if has_gaps(model, rows := as_data(model, data)):
        place = first_true(np.isnan(np.asarray(rows)))
        raise ValueError(
            f"data{list(place)} is missing, but the pseudolikelihood "
            "conditions on all the other variables. Use log_likelihood, or impute such rows."
        )
    method, solver, request = prepare(model, Naive())
    return run(_Conditionals(method, solver), request._replace(data=rows))


def as_data(model: Model, data: ArrayLike) -> Array:
    data = as_evidence(model, data, "data", model.visible_size)
    if data.ndim < 2:
        raise ValueError(f"data has shape {data.shape}, but must be (..., rows, N). Pass [row].")
    return data


def has_gaps(model: Model, data: Array) -> bool | None:
    """Say whether some row needs inference of its own; None if that is not known yet."""
    if not model.outline.couplings.HAS_MEAN_FIELD:
        return True
    return None if is_traced(data) else bool((data != data).any())


def _has_closed_form(model: Model) -> bool:
    """Whether a complete row's weight needs no inference."""
    return model.outline.couplings.HAS_MEAN_FIELD and not model.IS_DEEP


def clamped_log_z(
    method: Method, gaps: bool | None, problem: Problem, rows: Rows, exact_sums: bool = False
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Return ln of the weight of the states that agree with each row, and where that is sound.

    With `exact_sums`, a row with few missing values is summed over them without `method`.
    """
    model = problem.model
    allowed, missing = model.variables.admits(rows).all(axis=1), jnp.isnan(rows).sum(axis=1)
    clean, workspace = problem.without_nan().model, method.workspace(model)

    def inferred(row: Array) -> tuple[Array, Array]:
        result = solve_member(method, problem._replace(evidence=model.with_hidden(row)))
        return result.log_z, result.converged | result.contradiction

    if not _has_closed_form(model):
        values, sound = map_in_pieces(inferred, rows, workspace)
        return values, sound & allowed
    found = map_rows(clean.log_weights, jnp.where(jnp.isnan(rows), 1, rows)), allowed
    if gaps is False:
        return found
    states = max(2, int(model.state_counts.max()))
    few = min(rows.shape[1], int(math.log(MAX_COMPLETIONS + 1, states))) * exact_sums
    if few:
        listing = 8 * states**few * _row_entries(model)
        wanted = (missing > 0) & (missing <= few)
        found = _where_rows(wanted, partial(_listed, clean, few), rows, found, listing)
    if few < rows.shape[1]:
        found = _where_rows(missing > few, inferred, rows, found, workspace)
    return found[0], found[1] & allowed


def _where_rows(
    wanted: Bool[Array, " rows"], function: Callable, rows: Rows, others: tuple, workspace: int
) -> tuple:
    """Apply `function` to the wanted rows, at no cost for a piece of the rows that has none."""

    def one(job: tuple[Array, Array, tuple]) -> tuple:
        wanted, row, other = job
        return lax.cond(
            anywhere(wanted), lambda: select(wanted, function(row), other), lambda: other
        )

    return map_in_pieces(
        one, (wanted, rows, others), workspace, MAP_AXES * (workspace < HEAVY_BYTES)
    )


def _listed(model: Model, count: int, row: Array) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Sum over the states of the first `count` missing values."""
    places = jnp.argsort(~jnp.isnan(row))[:count]
    states = np.indices((int(model.state_counts.max()),) * count).reshape(count, -1).T
    radices = jnp.where(jnp.isnan(row[places]), jnp.asarray(model.state_counts)[places], 1)
    values = model.variables.coded(jnp.where(radices > 1, states, 0)).astype(row.dtype)
    filled = jax.vmap(jnp.zeros_like(row).at[places].set)(values)
    logs = model.log_weights(jnp.where(jnp.isnan(row), filled, row))
    return log_sum_exp(jnp.where((states < radices).all(axis=1), logs, -jnp.inf)), jnp.bool_(True)


def _row_entries(model: Model) -> int:
    return int(model.state_counts.sum()) + model.outline.couplings.series_entries(1)


def row_conditionals(model: Model, rows: Rows) -> Float[Array, " rows"]:
    workspace = 8 * (
        model.size + model.outline.couplings.message_count * (model.visible_size < model.size)
    )
    workspace += 4 * model.outline.couplings.series_entries(1)
    width = max(1, min(BLOCK_ROWS, piece_bytes() // workspace))
    values = map_rows(
        jax.checkpoint(lambda some: model.log_conditionals(some).sum(axis=1)), rows, width
    )
    return or_nan(model.variables.admits(rows).all(axis=1), values)


class _LogZ(Query):
    def work(self, model: Model) -> float:
        return self.method.work(model)

    def answer(self, request: Request) -> Result:
        result = solve_member(self.method, request.problem, request.init)
        if result.log_z_error is not None:
            is_vague = result.log_z_error > max(1, LARGEST_ERROR * request.problem.model.size)
            result = result.replace(converged=result.converged & ~is_vague)
        return result.replace(factor_marginals=None, messages=None)


class _OfRows(Query):
    def workspace(self, request: Request) -> int:
        return 8 * math.prod(request.data.shape[-2:]) * request.data.dtype.itemsize


class _ClampedLogZ(_OfRows):
    gaps: bool | None
    exact_sums: bool

    def answer(self, request: Request) -> tuple[Array, Array]:
        return clamped_log_z(self.method, self.gaps, request.problem, request.data, self.exact_sums)


class _Conditionals(_OfRows):
    def answer(self, request: Request) -> Array:
        return row_conditionals(request.problem.model, request.data)


@jax.jit
@standard_promotion()
def _normalised(clamped: tuple[Array, Array], total: tuple[Array, Array]) -> tuple[Array, Array]:
    sound = clamped[1] & total[1][..., None]
    return or_nan(sound, clamped[0] - total[0][..., None]), sound.all(axis=-1)
