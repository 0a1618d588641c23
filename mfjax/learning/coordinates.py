"""Coordinates in which fitting a pairwise model to given data is well conditioned.

Statistics are centred and scaled, so that the fields do not move with the couplings, and couplings
are written in the eigenvectors of the data's correlations.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import einsum, matmul
from mfjax.learning.statistics import layout_of
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts

Pairwise = Ising | Potts
Pair = tuple[Float[Array, " n"], Float[Array, "n n"]]  # one part for the spins, one for the pairs


class Moments(NamedTuple):
    mean: Float[Array, " n"]
    products: Float[Array, "n n"]

    @classmethod
    def of(cls, rows: Float[Array, "rows n"], shares: Float[Array, " rows"]) -> "Moments":
        """`rows` hold the statistics."""
        return cls(matmul(shares, rows), einsum("ri,rj->ij", rows * shares[:, None], rows))

    @property
    def covariance(self) -> Float[Array, "n n"]:
        return self.products - jnp.outer(self.mean, self.mean)


class Frame(NamedTuple):
    mean: Float[Array, " n"]
    scale: Float[Array, " n"]
    strengths: Float[Array, " n"]  # the eigenvalues of the correlations
    axes: Float[Array, "n n"]  # and their eigenvectors

    @classmethod
    def of(cls, moments: Moments, penalty: Any) -> "Frame":
        # On a spin that seldom varies, the penalty is stiffer than the data.
        scale = jnp.sqrt(jnp.abs(jnp.diagonal(moments.covariance)) + jnp.sqrt(penalty) + 1e-4)
        correlation = moments.covariance / jnp.outer(scale, scale)
        return cls(moments.mean, scale, *jnp.linalg.eigh(with_diagonal(correlation, 1)))

    def to_axes(self, matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
        return einsum("ia,ij,jb->ab", self.axes, matrix, self.axes)

    def from_axes(self, matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
        return einsum("ia,ab,jb->ij", self.axes, matrix, self.axes)

    def moved(self, model: Pairwise, step: Pair) -> Any:
        """Change the fields and couplings of the centred and scaled statistics by `step`."""
        layout = layout_of(model)
        h, w = layout.flat(model)
        change = layout.between((step[1] + step[1].T) / 2 / jnp.outer(self.scale, self.scale))
        return layout.model(h + step[0] / self.scale - matmul(change, self.mean), w + change)


def with_diagonal(matrix: Float[Array, "n n"], value: float) -> Float[Array, "n n"]:
    return jnp.where(jnp.eye(len(matrix), dtype=bool), value, matrix)
