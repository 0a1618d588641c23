"""Inverses of dense matrices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from mfjax.arrays import einsum

SMALL = 32  # rows, up to which a batch is eliminated side by side, without LAPACK
LARGE = 512  # rows, past which matrix products beat it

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
    if len(matrix) <= SMALL:
        return _by_elimination(matrix)
    if len(matrix) <= LARGE:
        return _through_lapack(_by_cholesky, matrix)
    return _by_halves(matrix)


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


def _by_halves(matrix: Matrix) -> tuple[Matrix, Float[Array, ""]]:
    half = len(matrix) // 32 * 16
    first, first_log_det = positive_inverse(matrix[:half, :half])
    reach = einsum("ij,jk->ik", first, matrix[:half, half:])
    schur = matrix[half:, half:] - einsum("ij,jk->ik", matrix[half:, :half], reach)
    last, last_log_det = positive_inverse(schur)
    cross = -einsum("ij,jk->ik", reach, last)
    first -= einsum("ij,kj->ik", cross, reach)
    return jnp.block([[first, cross], [cross.T, last]]), first_log_det + last_log_det
