"""What the islands of several passes add up to, and how far they disagree."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfjax.arrays import Scalar, einsum, finite_part, inner
from mfjax.variables.base import Marginals

MEAN_DEVIATION = (2 / np.pi) ** 0.5  # of a normal variable, in standard deviations


class Islands(NamedTuple):
    log_z: Float[Array, " islands"]
    marginals: Float[Array, "islands n k"]
    energies: Float[Array, "islands 2"]  # the mean log-weight, and its variance


class Tally(NamedTuple):
    """Means that weigh each island by its Z, and spreads that do not."""

    islands: Int[Array, ""]
    total: Scalar  # ln Σ Z
    concentration: Scalar  # Σ share², the inverse of the islands that count
    weighted: Marginals
    energies: Float[Array, " 2"]
    centres: tuple[Scalar, Marginals]  # of ln Z and of the marginals
    squares: tuple[Scalar, Marginals]  # summed deviations from those

    @classmethod
    def of(cls, islands: Islands) -> Self:
        shares, both = jax.nn.softmax(islands.log_z), islands[:2]
        return cls(
            jnp.int32(len(shares)),
            jax.nn.logsumexp(islands.log_z),
            inner(shares, shares),
            einsum("g,gnk->nk", shares, islands.marginals),
            einsum("g,ge->e", shares, finite_part(islands.energies)),
            jax.tree.map(lambda values: values.mean(axis=0), both),
            jax.tree.map(lambda values: len(shares) * values.var(axis=0), both),
        )

    def merged(self, other: Self) -> "Tally":
        total, count = jnp.logaddexp(self.total, other.total), self.islands + other.islands
        share, part = jnp.exp(other.total - total), (other.islands / count).astype(total.dtype)
        gaps = jax.tree.map(jnp.subtract, other.centres, self.centres)
        return Tally(
            count,
            total,
            (1 - share) ** 2 * self.concentration + share**2 * other.concentration,
            self.weighted + share * (other.weighted - self.weighted),
            self.energies + share * (other.energies - self.energies),
            jax.tree.map(lambda old, gap: old + part * gap, self.centres, gaps),
            jax.tree.map(
                lambda a, b, gap: a + b + gap**2 * part * self.islands,
                self.squares,
                other.squares,
                gaps,
            ),
        )

    @property
    def log_z(self) -> Scalar:
        return self.total - jnp.log(self.islands.astype(self.total.dtype))

    @property
    def spread(self) -> Scalar:
        """The standard deviation of an island's ln Z; infinite if one found no possible state."""
        return jnp.nan_to_num(jnp.sqrt(self.squares[0] / (self.islands - 1)), nan=jnp.inf)

    @property
    def log_z_error(self) -> Scalar:
        return self.spread * jnp.sqrt(self.concentration)

    @property
    def marginals(self) -> Marginals:
        return self.centres[1] + self._trust * (self.weighted - self.centres[1])

    def error(self, counts: np.ndarray) -> Scalar:
        """Estimate the mean error of the marginals."""
        share = 1 / self.islands + self._trust * (self.concentration - 1 / self.islands)
        return expected_error(
            self.squares[1] / (self.islands - 1) * share.astype(self.total.dtype), counts
        )

    @property
    def _trust(self) -> Scalar:
        """In a large model the weights are mostly noise, so they count as far as they beat that."""
        noise = self.squares[1].sum() / (self.islands - 1) * (self.concentration - 1 / self.islands)
        effect = jnp.sum((self.weighted - self.centres[1]) ** 2)
        return jnp.clip(finite_part(1 - noise / effect), 0, 1).astype(effect.dtype)


def expected_error(variances: Marginals, counts: np.ndarray) -> Scalar:
    deviations = jnp.sqrt(jnp.maximum(variances, 0)).sum(axis=1)
    return MEAN_DEVIATION * jnp.mean(deviations / counts.astype(deviations.dtype))
