"""The Ising model whose couplings are a sum over patterns."""

from dataclasses import dataclass
from typing import Self

from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import Scalar
from mfjax.interactions.low_rank import LowRank
from mfjax.interactions.system import System
from mfjax.models.checks import (
    as_parameters,
    check_fields,
)
from mfjax.models.spins import SpinModel


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class LowRankIsing(SpinModel):
    """The Ising model whose couplings are a sum over patterns, as in a Hopfield net.

    Spins s in {-1, +1} have p(s) ∝ exp(h·s + Σ_{i<j} Σ_p w_p ξ_pi ξ_pj s_i s_j + offset). Leading
    axes are batch axes, and broadcast.

    Args:
        h: The fields, (..., N).
        patterns: The ξ, (..., P, N).
        w: The weight of each pattern, (..., P). A Hopfield net at inverse temperature β has
            patterns of ±1 and w = β / N.
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import mfjax as mf
        >>> mf.LowRankIsing([0.0] * 4, [[1, 1, -1, -1], [1, -1, 1, -1]], [0.5, 0.5])
        LowRankIsing(4 spins, 2 patterns, float32)
    """

    RANKS = {"h": 1, "patterns": 2, "w": 1, "offset": 0}

    h: Float[Array, "*batch n"]
    patterns: Float[Array, "*batch p n"]
    w: Float[Array, "*batch p"]
    offset: Float[Array, " *batch"]

    def __init__(
        self, h: ArrayLike, patterns: ArrayLike, w: ArrayLike, offset: ArrayLike = 0
    ) -> None:
        h, patterns, w = as_parameters(h=h, patterns=patterns, w=w)
        check_fields(h)
        if patterns.ndim < 2 or patterns.shape[-1] != h.shape[-1] or not patterns.shape[-2]:
            raise ValueError(
                f"patterns has shape {patterns.shape}, but must end in (P, {h.shape[-1]}): a row "
                "for each of one pattern or more. If they are in columns, pass patterns.T."
            )
        if w.shape[-1:] != patterns.shape[-2:-1]:
            raise ValueError(
                f"w has shape {w.shape}, but there are {patterns.shape[-2]} patterns. "
                f"For the same weight on each, pass np.full({patterns.shape[-2]}, weight)."
            )
        self.store(offset, h=h, patterns=patterns, w=w)

    def lower(self) -> System:
        return System(self.variables, self.h, LowRank.of(self.patterns, self.w), self.offset)

    def tempered(self, beta: Scalar) -> Self:
        return super().tempered(beta).unchecked(patterns=self.patterns)

    def _describe(self) -> str:
        return f"{self.size:,} spins, {self.w.shape[-1]:,} patterns"
