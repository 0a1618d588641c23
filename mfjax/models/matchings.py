"""Matchings of a bipartite graph."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from mfjax.arrays import Scalar, first_true, is_traced
from mfjax.interactions.matching import Matched, Matching
from mfjax.interactions.system import System
from mfjax.models.base import Model
from mfjax.models.checks import (
    as_parameters,
    derived,
)


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class Matchings(Model):
    """The matchings of a bipartite graph, each as likely as the product of its edges' weights.

    The variables are the edges, row by row, and are 1 where they are matched. Leading axes are
    batch axes, and broadcast.

    Args:
        weights: From 0 up, (..., rows, columns). A 0 leaves its edge out.
        perfect: Whether a matching must cover the smaller side. Z is then the permanent.
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> result = mf.infer(mf.Matchings([[1, 2], [3, 4]]))
        >>> round(float(np.exp(result.log_z)))
        10
    """

    RANKS = {"weights": 2, "offset": 0}

    weights: Float[Array, "*batch rows columns"]
    perfect: bool = derived(lambda self: self.structure)
    offset: Float[Array, " *batch"]

    def __init__(self, weights: ArrayLike, perfect: bool = True, offset: ArrayLike = 0) -> None:
        given = weights
        (weights,) = as_parameters(weights=weights)
        if weights.ndim < 2 or 0 in weights.shape[-2:]:
            raise ValueError(
                f"weights has shape {weights.shape}, but must end in (rows, columns). "
                "Give one weight for each pair, with 0 where there is no edge."
            )
        if not is_traced(given) and (negative := np.asarray(given) < 0).any():
            raise ValueError(
                f"weights{list(first_true(negative))} is negative. Weights are multiplied, so they "
                "must be 0 or more; for log-weights, pass np.exp(weights)."
            )
        self.store(offset, bool(perfect), weights=weights)

    @property
    def mean_shape(self) -> tuple[int, ...]:
        return self.weights.shape[-2:]

    @property
    def variables(self) -> Matched:
        return Matched(self.mean_shape[0] * self.mean_shape[1], (0, 1))

    def lower(self) -> System:
        edges = self.variables.weighted(self.weights.ravel())
        h = jnp.zeros_like(self.weights.ravel())
        return System(edges, h, Matching(self.weights, self.perfect), self.offset)

    def is_meaningful(self, name: str, values: Array) -> Bool[Array, "..."]:
        return (abs(values) < np.inf) & ((values >= 0) | (name == "offset"))

    def tempered(self, beta: Scalar) -> Self:
        return self.unchecked(weights=self.weights**beta, offset=beta * self.offset)

    def with_learned(self, proposal: Self) -> Self:
        """A missing edge stays missing, and a step takes no other's weight down by over half."""
        kept = jnp.where(self.weights == 0, 0, jnp.maximum(proposal.weights, self.weights / 2))
        return super().with_learned(proposal).unchecked(weights=kept)

    def _describe(self) -> str:
        return "{} × {}".format(*self.mean_shape) + (", perfect" if self.perfect else "")
