"""The message through a weighted table, by the quickest form that the table's values allow.

A cavity has the states on its first axis, and an edge's weight on each place of the others.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from mfjax.arrays import einsum, finite_part, fusion_barrier, max_rows, safe_log, sum_rows
from mfjax.interactions.messages import MAX_PRODUCT, Semiring
from mfjax.solve.loop import anywhere, most_in_batch

Table = Float[Array, "k k"]  # with a row for each state of the sender
Logs = Float[Array, "k ..."]
Send = Callable[[Table, Array, Logs], Logs]

RADII = (0, 3, 7, 15)  # of the bands that are compiled
WIDEST = 35.0  # range of a log-table, up to which what underflows in float32 cannot matter


def through_table(semiring: Semiring, table: Table, weights: Array, cavity: Logs) -> Logs:
    return semiring.reduce(cavity[:, None] + _spread(table, weights) * weights)


def through_band(
    radius: int, semiring: Semiring, table: Table, weights: Array, cavity: Logs
) -> Logs:
    """The table is constant along its diagonals, and least on all but those near the main one."""
    states, least, top = len(table), table.min(), fusion_barrier(max_rows(cavity))
    padding = [(radius, radius)] + [(0, 0)] * weights.ndim
    band = _spread(table[: 2 * radius + 1, radius], weights)
    if semiring is MAX_PRODUCT:
        logs = fusion_barrier(jnp.pad(cavity, padding, constant_values=-jnp.inf))
        terms = (logs[d : d + states] + entry * weights for d, entry in enumerate(band))
        return reduce(jnp.maximum, terms, top + least * weights)
    odds = fusion_barrier(jnp.pad(fusion_barrier(jnp.exp(cavity - finite_part(top))), padding))
    total, excesses = fusion_barrier((sum_rows(odds), jnp.exp((band - least) * weights) - 1))
    terms = (odds[d : d + states] * excess for d, excess in enumerate(excesses))
    return jnp.log(sum(terms, total)) + (finite_part(top) + least * weights)


def through_product(weight: Array, table: Table, weights: Array, cavity: Logs) -> Logs:
    """Every edge has the one `weight`, or none."""
    peak, top = fusion_barrier(finite_part(max_rows(cavity))), table.max()
    odds = jnp.exp(cavity - peak)
    sums = einsum("ab,a...->b...", jnp.exp(weight * (table - top)), odds)
    return safe_log(jnp.where(weights == 0, sum_rows(odds), sums)) + (peak + top * weights)


def common_weight(table: Table, weights: Array) -> tuple[Array, Array]:
    """Return the batch's largest weight, and whether `through_product` can do with it."""
    weight = most_in_batch(weights.max(initial=0))
    is_other = ((weights != 0) & (weights != weight)).any() | (weight * jnp.ptp(table) > WIDEST)
    return weight, ~anywhere(is_other)


def with_quickest(
    general: Send,
    semiring: Semiring,
    table: Table,
    weights: Array,
    function: Callable[[Send], PyTree],
) -> PyTree:
    """Call `function` with a form that suits the table and its transpose. It has no derivative."""
    radii = [radius for radius in RADII if 2 * radius + 1 < len(table)]
    distances = abs(np.subtract.outer(*[np.arange(len(table), dtype=np.int32)] * 2))
    reach = most_in_batch(jnp.where(table > table.min(), distances, 0).max())
    is_wild = (weights < 0).any() | (table[1:, 1:] != table[:-1, :-1]).any()
    forms: list[Send] = [partial(through_band, radius, semiring) for radius in radii]
    forms.append(general)
    if semiring is not MAX_PRODUCT:
        is_wild |= weights.max(initial=0) * jnp.ptp(table) > WIDEST
    choice = jnp.where(anywhere(is_wild), len(radii), jnp.sum(reach > np.array(radii)))
    if semiring is not MAX_PRODUCT:
        weight, is_common = common_weight(table, weights)
        forms.append(partial(through_product, weight))
        choice = jnp.where(is_common & (choice > 0), len(radii) + 1, choice)
    return lax.switch(choice, [partial(function, form) for form in forms])


def _spread(values: Array, weights: Array) -> Array:
    return values.reshape(values.shape + (1,) * weights.ndim)
