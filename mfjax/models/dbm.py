"""The deep Boltzmann machine: layers of units, each coupled to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import added
from mfjax.interactions.layered import Deep
from mfjax.interactions.system import System
from mfjax.models.base import Model
from mfjax.models.checks import as_real
from mfjax.models.rbm import log_odds
from mfjax.variables.spins import Spins


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class DBM(Model):
    """The deep Boltzmann machine.

    Layers x_k of units in {0, 1} have p(x) ∝ exp(Σ_k b_k·x_k + Σ_k x_kᵀ w_k x_{k+1} + offset). The
    variables are the layers in order; data holds only the first. Leading axes are batch axes, and
    broadcast.

    Args:
        biases: A list of the b_k, each (..., units).
        w: A list of the w_k between each two layers, each (..., lower, upper).
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import mfjax as mf
        >>> mf.DBM.start([[0, 1, 1], [1, 0, 1]], hidden=(4, 2))
        DBM(layers of 3 and 4 and 2 units, float32)
    """

    RANKS = {"biases": 1, "w": 2, "offset": 0}
    IS_DEEP = True

    biases: list[Float[Array, "*batch units"]]
    w: list[Float[Array, "*batch lower upper"]]
    offset: Float[Array, " *batch"]

    def __init__(
        self, biases: Sequence[ArrayLike], w: Sequence[ArrayLike], offset: ArrayLike = 0
    ) -> None:
        if not isinstance(biases, list | tuple) or not isinstance(w, list | tuple):
            raise ValueError("Give biases and w as lists, with an array for each layer and link.")
        vectors, matrices = [as_real("biases", b) for b in biases], [as_real("w", m) for m in w]
        sizes = [b.shape[-1] if b.ndim else 0 for b in vectors]
        if not w or not all(sizes) or [m.shape[-2:] for m in matrices] != list(pairwise(sizes)):
            raise ValueError(
                f"The biases have shapes {[b.shape for b in vectors]}, and w has "
                f"{[m.shape for m in matrices]}. Give (..., units) for each of two layers or more, "
                "none of them empty, and (..., lower, upper) between each two."
            )
        self.store(offset, biases=vectors, w=matrices)

    @classmethod
    def start(
        cls,
        data: ArrayLike,
        hidden: Sequence[int] = (500, 1000),
        seed: int = 0,
        weights: ArrayLike | None = None,
    ) -> "DBM":
        """Return a machine to train: it has the data's means, and random weights about them.

        Args:
            data: Rows of 0 and 1, (rows, V).
            hidden: The number of units in each hidden layer.
            seed: For the weights.
            weights: How often each row counts, (rows,).
        """
        if np.ndim(hidden) != 1 or not all(
            isinstance(n, int | np.integer) and n > 0 for n in hidden
        ):
            raise ValueError(f"hidden is {hidden}. Give each layer's units, such as (500, 1000).")
        rng, biases = np.random.default_rng(seed), [log_odds(data, weights), *map(np.zeros, hidden)]
        means, w = [1 / (1 + np.exp(-b)) for b in biases], []
        for k, shape in enumerate(pairwise(map(len, means))):
            w.append(rng.normal(0, sum(shape) ** -0.5, shape))
            biases[k] -= w[k] @ means[k + 1]
            biases[k + 1] -= means[k] @ w[k]
        return cls(biases, w)

    @property
    def sizes(self) -> list[int]:
        """The number of units in each layer."""
        return [bias.shape[-1] for bias in self.biases]

    @property
    def variables(self) -> Spins:
        return Spins(sum(self.sizes), (0, 1))

    @property
    def visible_size(self) -> int:
        return self.sizes[0]

    def lower(self) -> System:
        """Write the units as the spins 2x - 1."""
        h = [bias / 2 for bias in self.biases]
        constant = self.offset + added(field.sum() for field in h)
        for k, w in enumerate(matrices := [w / 4 for w in self.w]):
            h[k], h[k + 1], constant = h[k] + w.sum(1), h[k + 1] + w.sum(0), constant + w.sum()
        return System(self.variables, jnp.concatenate(h), Deep(matrices), constant)

    def _describe(self) -> str:
        return f"layers of {' and '.join(f'{size:,}' for size in self.sizes)} units"
