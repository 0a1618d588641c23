"""How likely data is under a model."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mfjax.arrays import first_true, is_traced, or_nan
from mfjax.failures import warn_of_failures
from mfjax.jobs import batch_count, map_checked, solve_whole
from mfjax.methods.base import Method
from mfjax.methods.default import default_method
from mfjax.methods.support import require_fit, require_kinds
from mfjax.models.base import Model
from mfjax.models.matchings import Matchings
from mfjax.models.problem import Problem, as_evidence, is_allowed
from mfjax.solve.batch import map_in_pieces
from mfjax.solve.loop import anywhere

Rows = Float[Array, "rows n"]


def log_likelihood(
    model: Model, data: Any, method: Method | None = None
) -> Float[Array, "*batch rows"]:
    """Return ln p of each row of `data` (..., rows, N), with ln Z from `method`.

    NaN marks a value that is missing, or a hidden variable: it is summed over, by `method` too.
    Rows on which inference fails give NaN.
    """
    require_kinds(model, method)
    data = as_data(model, data)
    gaps = has_gaps(model, data)
    if method is None:
        solves = batch_count((model, data), (model.ranks, 2)) * data.shape[-2] if gaps else 0
        method = default_method(model, None, max(solves, math.prod(model.batch_shape)))
    require_fit(model, method)
    values, converged = _log_likelihood(method, gaps, model, data)
    warn_of_failures(converged, method)
    return values


def pseudo_log_likelihood(model: Model, data: Any) -> Float[Array, "*batch rows"]:
    """Return Σ_i ln p(x_i | the other variables) for each row of `data`, exactly."""
    if not isinstance(model, Model) or isinstance(model, Matchings):
        raise ValueError(f"{model!r} has no pseudolikelihood. Use log_likelihood on a model.")
    data = as_data(model, data)
    if has_gaps(model, data):
        raise ValueError(
            f"data{list(first_true(np.isnan(data)))} is missing, but the pseudolikelihood "
            "conditions on all the other variables. Use log_likelihood, or impute such rows."
        )
    return _pseudo_log_likelihood(model, data)


def as_data(model: Model, data: Any) -> Any:
    data = as_evidence(model, data, "data", model.visible_size)
    if data.ndim < 2:
        raise ValueError(f"data has shape {data.shape}, but must be (..., rows, N). Pass [row].")
    return data


def has_gaps(model: Model, data: Any) -> bool | None:
    """Say whether some row needs inference of its own; None if that is not known yet."""
    if isinstance(model, Matchings):
        return True
    return None if is_traced(data) else bool((data != data).any())


def clamped_log_z(
    method: Method, gaps: bool | None, model: Model, rows: Rows
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Return ln of the weight of the states that agree with each row, and where that is sound."""
    allowed, missing = is_allowed(model, rows).all(axis=1), jnp.isnan(rows).any(axis=1)

    def complete() -> tuple[Array, Array]:
        known = jnp.where(jnp.isnan(rows), 1, rows)
        return Problem(model).without_nan().model.log_weights(known), allowed

    def one(job: tuple[Model, Array]) -> tuple[Array, Array]:
        result = solve_whole(method, job[0], evidence=model.with_hidden(job[1]))
        return result.log_z, result.converged | result.contradiction

    def inferred() -> tuple[Array, Array]:
        values, sound = map_checked(
            one, (model, rows), (model.ranks, 1), method.workspace(model), 0
        )
        if isinstance(model, Matchings):
            return values, sound & allowed
        return jnp.where(missing, values, complete()[0]), (sound | ~missing) & allowed

    if gaps is None:
        return lax.cond(anywhere(missing.any()), inferred, complete)
    return inferred() if gaps else complete()


def row_conditionals(model: Model, rows: Rows) -> Float[Array, " rows"]:
    workspace = 8 * (model.size + model.message_count() * (model.visible_size < model.size))
    workspace += 4 * model.interaction_entries(1)
    values = map_in_pieces(lambda row: model.log_conditionals(row[None]).sum(), rows, workspace)
    return or_nan(is_allowed(model, rows).all(axis=1), values)


@partial(jax.jit, static_argnums=(0, 1))
def _log_likelihood(
    method: Method, gaps: bool | None, model: Model, data: Array
) -> tuple[Array, Array]:
    # ln Z is mapped over the model's batch axes alone, whatever those of the data.
    workspace = method.workspace(model)
    total = map_checked(partial(solve_whole, method), model, model.ranks, workspace, 0)
    values, sound = map_checked(
        lambda job: clamped_log_z(method, gaps, *job), (model, data), (model.ranks, 2), 0, 0
    )
    sound &= total.converged[..., None]
    return or_nan(sound, values - total.log_z[..., None]), sound.all(axis=-1)


@jax.jit
def _pseudo_log_likelihood(model: Model, data: Array) -> Array:
    workspace = 8 * data.shape[-2] * model.size * model.dtype.itemsize
    return map_checked(
        lambda job: row_conditionals(*job), (model, data), (model.ranks, 2), workspace, 0
    )
