"""Inverses of dense matrices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from mfjax.arrays import LANES, einsum

# LAPACK takes small blocks of a matrix up to medium size, and large blocks of any other. Matrix
# products, which are faster, join them.
SMALL, MEDIUM, LARGE = 80, 320, 512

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
    return _by_halves(matrix, SMALL if len(matrix) <= MEDIUM else LARGE)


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


def _inverse_factor(matrix: Matrix) -> Matrix:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return solve_triangular(factor, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True).T


def _by_halves(matrix: Matrix, most: int) -> tuple[Matrix, Float[Array, ""]]:
    if len(matrix) <= most:
        root = _through_lapack(_inverse_factor, matrix)
        return einsum("ik,jk->ij", root, root), -2 * jnp.log(jnp.diagonal(root)).sum()
    half = -(-len(matrix) // (2 * LANES)) * LANES
    first, first_log_det = _by_halves(matrix[:half, :half], most)
    reach = einsum("ij,jk->ik", first, matrix[:half, half:])
    schur = matrix[half:, half:] - einsum("ij,jk->ik", matrix[half:, :half], reach)
    last, last_log_det = _by_halves(schur, most)
    cross = -einsum("ij,jk->ik", reach, last)
    first -= einsum("ij,kj->ik", cross, reach)
    return jnp.block([[first, cross], [cross.T, last]]), first_log_det + last_log_det
