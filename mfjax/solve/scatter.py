"""Sums of rows by index, of the kind that a matrix of indicators would give."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mfjax.arrays import added, fusion_barrier, scatter_sum, take, transposed, varying_alike
from mfjax.tuning import FUSED_GATHERS, MAX_SPLATTED

Rows = Float[Array, "n k"]
Places = Int[Array, "n each"]


def gathered(table: Float[Array, "size k"], places: Places) -> Rows:
    """Add up, for each row, the rows of `table` at its places."""
    table, columns = fusion_barrier(table), transposed(places)

    def add(total: Rows, some: Array) -> tuple[Rows, None]:
        return added([total, *(take(table, column) for column in some)]), None

    rest = len(columns) % FUSED_GATHERS
    first = add(jnp.zeros_like(table, shape=(len(places), table.shape[1])), columns[:rest])[0]
    return lax.scan(add, first, columns[rest:].reshape(-1, FUSED_GATHERS, len(places)))[0]


def scattered(
    size: int, places: Places, shares: Array | None, rows: Rows
) -> Float[Array, "size k"]:
    """Add each row, times its `shares`, to each of its places."""
    ways = {"cpu": partial(_in_turn, size), "default": partial(_at_once, size)}
    return lax.platform_dependent(places, shares, rows, **ways)


def _at_once(size: int, places: Places, shares: Array | None, rows: Rows) -> Array:
    terms = jnp.broadcast_to(rows[:, None], (*places.shape, rows.shape[1]))
    return scatter_sum(terms if shares is None else shares[..., None] * terms, places, size)


def _in_turn(size: int, places: Places, shares: Array | None, rows: Rows) -> Array:
    """The CPU compiles a loop over short rows as one function, many times faster than a scatter."""
    if rows.shape[1] > MAX_SPLATTED:
        parts = jnp.split(rows, np.arange(MAX_SPLATTED, rows.shape[1], MAX_SPLATTED), axis=1)
        return jnp.hstack([_in_turn(size, places, shares, part) for part in parts])
    at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def add(number: Array, values: Array) -> Array:
        place, row = at(flat, number), at(rows, lax.div(number, places.shape[1]))
        row = at(values, place) + (row if weights is None else at(weights, number) * row)
        return lax.dynamic_update_index_in_dim(values, row, place, 0, allow_negative_indices=False)

    flat, weights = places.ravel(), None if shares is None else shares.ravel()
    values = varying_alike((jnp.zeros((size, rows.shape[1]), rows.dtype), rows, flat))[0]
    return lax.fori_loop(0, len(flat), add, values)
