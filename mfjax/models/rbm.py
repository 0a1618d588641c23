"""The restricted Boltzmann machine: two layers, coupled only to each other."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import Scalar, einsum, matmul, softplus, standard_promotion
from mfjax.interactions.bipartite import Bipartite
from mfjax.interactions.system import System
from mfjax.models.base import Model
from mfjax.models.checks import (
    as_parameters,
)
from mfjax.variables.spins import Spins


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class RBM(Model):
    """The restricted Boltzmann machine.

    Visible units v and hidden units u in {0, 1} have p(v, u) ∝ exp(a·v + b·u + vᵀwu + offset). The
    variables are the visible units and then the hidden ones; data holds only the visible. Leading
    axes are batch axes, and broadcast.

    Args:
        visible_bias: a, (..., V).
        hidden_bias: b, (..., H).
        w: The weights, (..., V, H).
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import mfjax as mf
        >>> mf.RBM.start([[0, 1, 1], [1, 0, 1]], hidden=2)
        RBM(3 visible and 2 hidden units, float32)
    """

    RANKS = {"visible_bias": 1, "hidden_bias": 1, "w": 2, "offset": 0}

    visible_bias: Float[Array, "*batch visible"]
    hidden_bias: Float[Array, "*batch hidden"]
    w: Float[Array, "*batch visible hidden"]
    offset: Float[Array, " *batch"]

    def __init__(
        self, visible_bias: ArrayLike, hidden_bias: ArrayLike, w: ArrayLike, offset: ArrayLike = 0
    ) -> None:
        a, b, w = as_parameters(visible_bias=visible_bias, hidden_bias=hidden_bias, w=w)
        if (
            min(a.ndim, b.ndim) == 0
            or w.shape[-2:] != (a.shape[-1], b.shape[-1])
            or not all(w.shape[-2:])
        ):
            raise ValueError(
                f"The biases have shapes {a.shape} and {b.shape}, and w has {w.shape}. Give them "
                "(..., visible), (..., hidden) and (..., visible, hidden), none of them empty."
            )
        self.store(offset, visible_bias=a, hidden_bias=b, w=w)

    @classmethod
    def start(
        cls, data: ArrayLike, hidden: int, seed: int = 0, weights: ArrayLike | None = None
    ) -> "RBM":
        """Return a machine to train: it has the data's means, and small random weights.

        Args:
            data: Rows of 0 and 1, (rows, V).
            hidden: The number of hidden units.
            seed: For the weights.
            weights: How often each row counts, (rows,).
        """
        odds = log_odds(data, weights)
        w = np.random.default_rng(seed).normal(0, 0.01, (len(odds), hidden))
        return cls(odds, np.zeros(hidden), w)

    @property
    def variables(self) -> Spins:
        return Spins(sum(self.w.shape[-2:]), (0, 1))

    @property
    def visible_size(self) -> int:
        return self.w.shape[-2]

    def lower(self) -> System:
        """Write the units as the spins 2x - 1."""
        h = jnp.append(self.visible_bias + self.w.sum(1) / 2, self.hidden_bias + self.w.sum(0) / 2)
        constant = self.offset + self._mean_energy()
        return System(self.variables, h / 2, Bipartite(self.w / 4), constant)

    def _mean_energy(self) -> Scalar:
        """What the energy of 0/1 units has over that of their spins."""
        biases = self.visible_bias.sum(-1) + self.hidden_bias.sum(-1)
        return biases / 2 + self.w.sum((-2, -1)) / 4

    @standard_promotion()
    def hidden_odds(self, visible: Float[Array, "rows visible"]) -> Float[Array, "rows hidden"]:
        return einsum("rv,vh->rh", visible, self.w) + self.hidden_bias

    def visible_odds(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows visible"]:
        return einsum("rh,vh->rv", hidden, self.w) + self.visible_bias

    def log_weights(self, data: Float[Array, "rows visible"]) -> Float[Array, " rows"]:
        return -self.free_energies(data) - self._mean_energy()

    def free_energies(self, data: Float[Array, "rows visible"]) -> Float[Array, " rows"]:
        return -matmul(data, self.visible_bias) - softplus(self.hidden_odds(data)).sum(axis=1)

    def log_conditionals(self, data: Float[Array, "rows visible"]) -> Float[Array, "rows visible"]:
        odds, flip = self.hidden_odds(data)[:, None], 1 - 2 * data
        hidden = softplus(odds + flip[..., None] * self.w) - softplus(odds)
        return -jax.nn.softplus(flip * self.visible_bias + hidden.sum(axis=2))

    def _describe(self) -> str:
        return "{:,} visible and {:,} hidden units".format(*self.w.shape[-2:])


def log_odds(data: ArrayLike, weights: ArrayLike | None) -> Float[np.ndarray, " visible"]:
    """Return those of each column of 0 and 1, with half a row more of each."""
    if (data := np.asarray(data)).ndim != 2:
        raise ValueError(f"data has shape {data.shape}, but must be (rows, visible units).")
    weights = np.ones(len(data)) if weights is None else np.asarray(weights, float)
    return np.log(np.divide(*(np.einsum("r,ri->i", weights, data == x) + 0.5 for x in (1, 0))))
