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
    result, root = _by_halves(matrix, SMALL if len(matrix) <= MEDIUM else LARGE)
    return result, -2 * jnp.log(jnp.diagonal(root)).sum()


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


def _by_halves(matrix: Matrix, most: int) -> tuple[Matrix, Matrix]:
    """Return the inverse, and its triangular root: going through that keeps Cholesky's accuracy."""
    if len(matrix) <= most:
        root = _through_lapack(_inverse_factor, matrix)
        return _times_transposed(root, root), root
    half = -(-len(matrix) // (2 * LANES)) * LANES
    first, first_root = _by_halves(matrix[:half, :half], most)
    below = einsum("ij,jk->ik", matrix[half:, :half], first_root)
    last, last_root = _by_halves(matrix[half:, half:] - _times_transposed(below, below), most)
    corner = -einsum("ij,jk->ik", _times_transposed(first_root, below), last_root)
    cross = _times_transposed(corner, last_root)
    return (
        jnp.block([[first + _times_transposed(corner, corner), cross], [cross.T, last]]),
        jnp.block([[first_root, corner], [jnp.zeros_like(below), last_root]]),
    )


def _times_transposed(left: Array, right: Array) -> Array:
    return einsum("ik,jk->ij", left, right)
