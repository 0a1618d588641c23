"""Inverses of dense matrices."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from mfjax.arrays import LANES, einsum

SMALL = 32  # rows, up to which a matrix is eliminated a row at a time
MEDIUM = 256  # rows, up to which LAPACK's threads cost more than they gain on a busy machine
LARGE = 512  # rows, past which matrix products beat LAPACK

Matrix = Float[Array, "n n"]


@jax.custom_jvp
def inverse(matrix: Matrix) -> Matrix:
    return _through_lapack(jnp.linalg.inv, matrix)


@inverse.defjvp
def _inverse_jvp(primals: Any, tangents: Any) -> tuple[Matrix, Matrix]:
    result = inverse(*primals)
    return result, -einsum("ij,jk,kl->il", result, tangents[0], result)


@jax.custom_jvp
def positive_inverse(matrix: Matrix) -> tuple[Matrix, Float[Array, ""]]:
    """Return the inverse and ln det of a symmetric matrix; the latter NaN unless it is definite."""
    if len(matrix) <= MEDIUM:
        return _by_halves(matrix, SMALL, _by_elimination)
    return _by_halves(matrix, LARGE, partial(_through_lapack, _by_cholesky))


@positive_inverse.defjvp
def _positive_inverse_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (result, log_det), (change,) = positive_inverse(*primals), tangents
    return (result, log_det), (
        -einsum("ij,jk,kl->il", result, change, result),
        jnp.sum(result * change),
    )


def _through_lapack(function: Callable[[Matrix], Any], matrix: Matrix) -> Any:
    # One at a time on the CPU: two batched LAPACK calls at once can deadlock its thread pool.
    return lax.platform_dependent(matrix, cpu=sequential_vmap(function), default=function)


def _by_elimination(matrix: Matrix) -> tuple[Matrix, Float[Array, ""]]:
    def sweep(matrix: Matrix, index: Array) -> tuple[Matrix, Array]:
        here, row = jnp.arange(len(matrix)) == index, matrix[index]
        pivot, row = row[index], jnp.where(here, -1, row)
        return jnp.where(here | here[:, None], 0, matrix) - row[:, None] * (row / pivot), pivot

    swept, pivots = lax.scan(sweep, matrix, jnp.arange(len(matrix)))
    return -swept, jnp.log(pivots).sum()


def _by_cholesky(matrix: Matrix) -> tuple[Matrix, Float[Array, ""]]:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    half = solve_triangular(factor, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True)
    return einsum("ki,kj->ij", half, half), 2 * jnp.log(jnp.diagonal(factor)).sum()


def _by_halves(matrix: Matrix, most: int, directly: Callable) -> tuple[Matrix, Float[Array, ""]]:
    if len(matrix) <= most:
        return directly(matrix)
    half = -(-len(matrix) // (2 * LANES)) * LANES
    first, first_log_det = _by_halves(matrix[:half, :half], most, directly)
    reach = einsum("ij,jk->ik", first, matrix[:half, half:])
    schur = matrix[half:, half:] - einsum("ij,jk->ik", matrix[half:, :half], reach)
    last, last_log_det = _by_halves(schur, most, directly)
    cross = -einsum("ij,jk->ik", reach, last)
    first -= einsum("ij,kj->ik", cross, reach)
    return jnp.block([[first, cross], [cross.T, last]]), first_log_det + last_log_det
