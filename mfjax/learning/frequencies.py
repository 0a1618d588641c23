"""Frequencies of states and pairs of states in a table, and their inversion."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import DTypeLike

from mfjax.arrays import scatter_sum
from mfjax.learning.inversion import invert_member
from mfjax.learning.pairwise import Pairwise
from mfjax.methods.plefka.method import Naive
from mfjax.models.potts import Potts, own_pairs
from mfjax.solve.memory import require_memory

BLOCK_ROWS = 1024  # counted at once, in the cache


def require_room(
    columns: int, states: int, dtype: DTypeLike, matrices: int, can_be_plainer: bool = False
) -> None:
    """Refuse a job that holds more `matrices` of the size of `w` than fit in memory."""
    require_memory(
        matrices * (columns * states) ** 2 * np.dtype(dtype).itemsize,
        f"A Potts model of {columns:,} columns with {states} states",
        "Keep fewer columns, such as those of one domain"
        + (", or use the mean-field stage." if can_be_plainer else "."),
    )


def pair_frequencies(
    rows: Int[Array, "rows n"], shares: Float[Array, " rows"], states: int
) -> Float[Array, "n n q q"]:
    """Count each pair of columns once, with one addition a row where a product would take Q²."""
    n, padding = rows.shape[1], -len(rows) % BLOCK_ROWS
    blocks = jnp.pad(rows, ((0, padding), (0, 0))).reshape(-1, BLOCK_ROWS, n).mT
    # Whole numbers add up exactly. In float32 the pairs would disagree on the single columns, and
    # the inversion would magnify that.
    dtype, bits = shares.dtype, 8 * shares.dtype.itemsize
    shares = jnp.round(shares * 2.0 ** (bits - 2)).astype(f"int{bits}")
    shares = jnp.pad(shares, (0, padding)).reshape(-1, BLOCK_ROWS)

    def at_distance(distance: Array) -> Float[Array, "n qq"]:
        def add(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
            columns = block[0].astype(jnp.int32)
            cells = columns * states + columns[(jnp.arange(n) + distance) % n]
            return total + jax.vmap(lambda c: scatter_sum(block[1], c, states**2))(cells), None

        return lax.scan(add, jnp.zeros((n, states**2), shares.dtype), (blocks, shares))[0]

    counts = lax.map(at_distance, jnp.arange(n // 2 + 1)).reshape(-1, n, states, states)
    counts = counts.astype(dtype) / shares.sum().astype(dtype)
    i, j = jnp.indices((n, n))
    ahead = (j - i) % n <= n // 2
    tables = counts[jnp.where(ahead, j - i, i - j) % n, jnp.where(ahead, i, j)]
    return jnp.where(ahead[..., None, None], tables, tables.mT)


@jax.jit
def mean_field_potts(
    rows: Int[Array, "rows n"],
    shares: Float[Array, " rows"],
    even: Float[Array, "n q"],
    pseudocount: float,
) -> tuple[Pairwise, Float[Array, "n q"], Bool[Array, ""]]:
    """Invert the rows' frequencies, mixed with a share `pseudocount` of independent `even` ones.

    Return the model, the mixed frequencies of single states, and whether they were singular.
    """
    n, states = even.shape
    pairs = pair_frequencies(rows, shares, states)
    singles = jnp.diagonal(pairs[jnp.arange(n), jnp.arange(n)], axis1=1, axis2=2)
    singles = (1 - pseudocount) * singles + pseudocount * even
    pairs = (1 - pseudocount) * pairs + pseudocount * _products(even)
    own = singles[:, None, :, None] * jnp.eye(states, dtype=singles.dtype)
    covariance = jnp.where(own_pairs(n), own, pairs) - _products(singles)
    found, singular = invert_member(Naive(), False, Pairwise.of(Potts(singles, covariance)), 0)
    return found.model, singles, singular


def _products(singles: Float[Array, "n q"]) -> Float[Array, "n n q q"]:
    return singles[:, None, :, None] * singles[None, :, None, :]
