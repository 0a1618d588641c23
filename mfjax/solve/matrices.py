"""Inverses of dense matrices.

On the CPU a definite one goes without LAPACK, in blocks that XLA's own products join. BLAS starts
threads that spin while they wait, and take many times as long whenever other work wants the cores.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree

from mfjax.arrays import einsum, fusion_barrier
from mfjax.solve.loop import runs_on_cpu
from mfjax.solve.rules import custom_jvp
from mfjax.tuning import LANES, PANEL, PANELLED_SIZES, SMALL_MATRIX

Matrix = Float[Array, "n n"]


@custom_jvp
def inverse(matrix: Matrix) -> Matrix:
    return _through_lapack(jnp.linalg.inv, matrix)


@inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Matrix, Matrix]:
    result = inverse(*primals)
    return result, -einsum("ij,jk,kl->il", result, tangents[0], result)


@custom_jvp
def positive_inverse(matrix: Matrix) -> tuple[Matrix, Float[Array, ""]]:
    """Return the inverse and ln det of a symmetric matrix; the latter NaN unless it is definite."""
    result, root = _inverse_and_root(matrix)
    return result, -2 * jnp.log(jnp.diagonal(root)).sum()


@positive_inverse.defjvp
def _positive_inverse_jvp(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    (result, log_det), (change,) = positive_inverse(*primals), tangents
    return (result, log_det), (
        -einsum("ij,jk,kl->il", result, change, result),
        jnp.sum(result * change),
    )


def _through_lapack(function: Callable[[Matrix], PyTree], matrix: Matrix) -> PyTree:
    # One at a time on the CPU: two batched LAPACK calls at once can deadlock its thread pool.
    return lax.platform_dependent(matrix, cpu=sequential_vmap(function), default=function)


def _inverse_factor(matrix: Matrix) -> Matrix:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return solve_triangular(factor, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True).T


def _inverse_and_root(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """Return the inverse, and its triangular root: going through that keeps Cholesky's accuracy."""
    if not runs_on_cpu():
        root = _through_lapack(_inverse_factor, matrix)
    elif len(matrix) <= SMALL_MATRIX:
        root = _root_by_rows(matrix)
    elif len(matrix) in PANELLED_SIZES:
        root = _root_by_panels(matrix)
    else:
        return _by_halves(matrix)
    return _times_transposed(root, root), root


def _by_halves(matrix: Matrix) -> tuple[Matrix, Matrix]:
    half = -(-len(matrix) // (2 * LANES)) * LANES
    first, first_root = _inverse_and_root(matrix[:half, :half])
    below = einsum("ij,jk->ik", matrix[half:, :half], first_root)
    last, last_root = _inverse_and_root(matrix[half:, half:] - _times_transposed(below, below))
    corner = -einsum("ij,jk->ik", _times_transposed(first_root, below), last_root)
    cross = _times_transposed(corner, last_root)
    return (
        jnp.block([[first + _times_transposed(corner, corner), cross], [cross.T, last]]),
        jnp.block([[first_root, corner], [jnp.zeros_like(below), last_root]]),
    )


def _root_by_rows(matrix: Matrix) -> Matrix:
    """As by panels, one row wide. A call to LAPACK for each member would cost far more."""
    index = jnp.arange(len(matrix))

    def eliminate(number: Array, work: Matrix) -> Matrix:
        row, is_own, later = work[number], index == number, index > number
        row = fusion_barrier(jnp.where(is_own, 1, row) / jnp.sqrt(row[number]))
        rest = jnp.where(is_own, 0, work) - jnp.where(later, row, 0)[:, None] * row
        return jnp.where(is_own[:, None], jnp.where(later, 0, row), rest)

    return lax.fori_loop(0, len(matrix), eliminate, matrix).T


def _root_by_panels(matrix: Matrix) -> Matrix:
    """Eliminate in place: the columns that are done hold the root, and the others what is left."""
    size, padding = len(matrix), -len(matrix) % PANEL
    index, unit = jnp.arange(size + padding), jnp.eye(PANEL, dtype=matrix.dtype)

    def eliminate(panel: Array, work: Matrix) -> Matrix:
        start = panel * PANEL
        rows, later = lax.dynamic_slice_in_dim(work, start, PANEL), index >= start + PANEL
        _, root = _inverse_and_root(lax.dynamic_slice_in_dim(rows, start, PANEL, 1))
        rows = einsum("ji,jk->ik", root, lax.dynamic_update_slice_in_dim(rows, unit, start, 1))
        work = jnp.where((index >= start) & ~later, 0, work)
        work -= einsum("ki,kj->ij", jnp.where(later, rows, 0), rows)
        return lax.dynamic_update_slice_in_dim(work, jnp.where(later, 0, rows), start, 0)

    padded = jnp.pad(matrix, (0, padding)) + jnp.diag(index >= size)
    return lax.fori_loop(0, len(index) // PANEL, eliminate, padded)[:size, :size].T


def _times_transposed(left: Array, right: Array) -> Array:
    return einsum("ik,jk->ij", left, right)
