"""Operations on the tables of a group of factors.

A table has a row for each joint state, the last variable fastest, and a column for each factor. So
the work vectorises, and a wide factor has no more axes than a narrow one: see `solve.batch`.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mfjax.arrays import einsum, finite_part, take

Table = Float[Array, "joint f"]
Side = Float[Array, "k f"]  # a value for each state of one variable of each factor


def flattened(stack: Float[Array, "f ..."]) -> Table:
    """Convert from tables as users write them, with an axis for each variable."""
    return stack.reshape(len(stack), math.prod(stack.shape[1:])).T


def outer(combine: Callable[[Array, Array], Array], sides: Sequence[Side]) -> Table:
    """Combine one value from each side, for every joint state."""

    def joined(rest: Table, side: Side) -> Table:
        return combine(side[:, None], rest).reshape(-1, side.shape[1])

    return reduce(joined, reversed(sides))


def average(table: Table, sides: Sequence[Side]) -> Table:
    """Average over the first variables, which have the distributions `sides`."""
    for side in sides:
        table = jnp.sum(_by_first(table, side) * side[:, None], axis=0)
    return table


def left_variance(table: Table, sides: Sequence[Side]) -> Float[Array, " f"]:
    """Return the variance that each factor has left after its own best additive fit."""
    table -= average(table, sides)
    fits, rest = [], table
    for axis, side in enumerate(sides[:-1], 1):
        fits.append(jnp.sum(_by_first(rest, side) * outer(jnp.multiply, sides[axis:]), axis=1))
        rest = average(rest, [side])
    return average((table - outer(jnp.add, [*fits, rest])) ** 2, sides)[0]


def pair_variances(
    table: Float[Array, "k k"], marginals: Side, products: Callable[[Side, Side], Array]
) -> Array:
    """Like `left_variance` for one table on many pairs, whose ends `products` multiplies."""
    for axis in 0, 1:  # additive parts would cancel, and cost digits
        table -= table.mean(axis=axis, keepdims=True)
    first, second, squares = (einsum("ab,bn->an", t, marginals) for t in (table, table.T, table**2))
    singles = products(marginals, squares - first**2) - products(second**2, marginals)
    return singles + products(marginals, first) ** 2


def strength(table: Table, shape: Sequence[int]) -> Float[Array, " f"]:
    """Measure how tightly each factor ties its variables, from 0 to 1."""
    even = [jnp.full((states, table.shape[1]), 1 / states, table.dtype) for states in shape]
    deviation = jnp.sqrt(left_variance(finite_part(table), even))
    return jnp.where((table == -jnp.inf).any(axis=0), 1, jnp.tanh(deviation))


def centred(table: Table, sides: Sequence[Side]) -> Table:
    """Keep the part whose average over any one variable is 0."""
    for side in sides:  # each comes first in its turn
        blocks = _by_first(table, side) - average(table, [side])
        table = blocks.swapaxes(0, 1).reshape(table.shape)
    return table


def facing(table: Table, shape: Sequence[int], axis: int) -> Float[Array, "others k f"]:
    """Set one variable apart from the joint states of the others."""
    blocks = table.reshape(math.prod(shape[:axis]), shape[axis], -1, table.shape[1])
    return blocks.swapaxes(1, 2).reshape(-1, shape[axis], table.shape[1])


def permuted(table: Table, shape: Sequence[int], order: Sequence[int] | np.ndarray) -> Table:
    """Put the variables in another `order`."""
    if list(order) == sorted(order):
        return table
    return take(
        table, np.arange(len(table), dtype=np.int32).reshape(shape).transpose(order).ravel()
    )


def _by_first(table: Table, side: Side) -> Float[Array, "k rest f"]:
    return table.reshape(len(side), -1, table.shape[1])
