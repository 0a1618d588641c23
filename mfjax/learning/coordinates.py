"""Coordinates in which fitting a pairwise model to given data is well conditioned.

Statistics are centred and scaled, so that the fields do not move with the couplings, and couplings
are written in the eigenvectors of the data's correlations.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import einsum, matmul
from mfjax.interactions.dense_tables import as_matrix
from mfjax.learning.frequencies import pair_frequencies
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.sums import Rows, Shares, sum_over_rows
from mfjax.tuning import LEADING_AXES, MAX_AXES

FLOOR = 1e-4  # of a variance

Pair = tuple[Float[Array, " n"], Float[Array, "n n"]]  # one part for the spins, one for the pairs


class Moments(NamedTuple):
    mean: Float[Array, " n"]
    covariance: Float[Array, "n n"]

    @classmethod
    def of(cls, like: Pairwise, rows: Rows, shares: Shares) -> "Moments":
        """Return those of the statistics of a model `like` this one."""

        def mean_of(rows: Rows, shares: Shares) -> Float[Array, " n"]:
            return matmul(shares, like.states_of(rows))

        rough = (
            jnp.zeros_like(like.h)
            if like.is_sparsely_coded
            else sum_over_rows(mean_of, rows, shares)
        )
        # About the mean, since a rare unit's variance is a small difference of large products.
        shift, products = sums_about(rough, like, rows, shares)
        return cls(rough + shift, products - jnp.outer(shift, shift))


def sums_about(centre: Float[Array, " n"], like: Pairwise, rows: Rows, shares: Shares) -> Pair:
    """Return the means of the statistics' deviations from `centre`, and of their products."""

    def of_block(rows: Rows, shares: Shares) -> Pair:
        deviations = like.states_of(rows) - centre
        return matmul(shares, deviations), einsum(
            "ri,rj->ij", deviations * shares[:, None], deviations
        )

    if not like.is_sparsely_coded:
        return sum_over_rows(of_block, rows, shares)
    products = as_matrix(pair_frequencies(rows, shares, len(centre) // like.size))
    mean = jnp.diagonal(products)
    return mean - centre, products - jnp.outer(mean, mean) + jnp.outer(mean - centre, mean - centre)


class Frame(NamedTuple):
    mean: Float[Array, " n"]
    scale: Float[Array, " n"]
    strengths: Float[
        Array, " k"
    ]  # the leading eigenvalues of the correlations; the rest count as 1
    axes: Float[Array, "n k"]  # and their eigenvectors

    @classmethod
    def of(cls, moments: Moments, penalty: float | Array, floor: float = FLOOR) -> "Frame":
        # On a spin that seldom varies, the penalty is stiffer than the data.
        scale = jnp.sqrt(jnp.abs(jnp.diagonal(moments.covariance)) + jnp.sqrt(penalty) + floor)
        correlation = moments.covariance / jnp.outer(scale, scale)
        return cls(moments.mean, scale, *_leading(with_diagonal(correlation, 1)))

    def filtered(self, matrix: Float[Array, "n n"], gain: Callable) -> Float[Array, "n n"]:
        """Multiply a symmetric matrix, along each pair of axes, by `gain` of their strengths."""
        axes, strengths = self.axes, self.strengths
        sides, rest = gain(strengths, 1), gain(1, 1)
        both = gain(strengths, strengths[:, None]) - sides - sides[:, None] + rest
        along = einsum("ij,ja->ia", matrix, axes)
        core = both * einsum("ia,ib->ab", axes, along)
        half = along * (sides - rest) + einsum("ia,ab->ib", axes, core) / 2
        return rest * matrix + einsum(
            "ia,ja->ij", jnp.hstack([half, axes]), jnp.hstack([axes, half])
        )

    def moved(self, model: Pairwise, step: Pair) -> Pairwise:
        """Change the fields and couplings of the centred and scaled statistics by `step`."""
        change = model.between((step[1] + step[1].T) / 2 / jnp.outer(self.scale, self.scale))
        h = model.h + step[0] / self.scale - matmul(change, self.mean)
        return model.with_parameters(h, model.w + change)


def _leading(matrix: Float[Array, "n n"]) -> tuple[Float[Array, " k"], Float[Array, "n k"]]:
    if len(matrix) <= MAX_AXES:
        return jnp.linalg.eigh(matrix)
    basis = jax.random.normal(jax.random.key(0), (len(matrix), LEADING_AXES), matrix.dtype)
    for _ in range(3):
        basis = jnp.linalg.qr(einsum("ij,ja->ia", matrix, basis)).Q
    strengths, turns = jnp.linalg.eigh(einsum("ia,ij,jb->ab", basis, matrix, basis))
    return strengths, einsum("ia,ab->ib", basis, turns)


def with_diagonal(matrix: Float[Array, "n n"], value: float) -> Float[Array, "n n"]:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), value, matrix)
