"""The Ising model on a list of edges."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from mfjax.interactions.sparse import Sparse
from mfjax.interactions.system import System
from mfjax.models.checks import (
    as_graph,
    as_parameters,
    check_fields,
    derived,
)
from mfjax.models.spins import SpinModel


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class SparseIsing(SpinModel):
    """The Ising model on a graph.

    Spins s in {-1, +1} have p(s) ∝ exp(h·s + Σ_e w_e s_i s_j + offset), for edges e = (i, j).
    Leading axes are batch axes, and broadcast.

    Args:
        h: The fields, (..., N).
        edges: Each pair once, (E, 2). The batch shares them.
        w: The coupling on each edge, (..., E).
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import mfjax as mf
        >>> mf.SparseIsing([0.2, 0.0, 0.0], [[0, 1], [1, 2]], [0.5, -0.3])
        SparseIsing(3 spins, 2 edges, float32)
    """

    RANKS = {"h": 1, "w": 1, "offset": 0}

    h: Float[Array, "*batch n"]
    edges: Int[np.ndarray, "e 2"] = derived(lambda self: self.structure.edges)
    w: Float[Array, "*batch e"]
    offset: Float[Array, " *batch"]

    def __init__(self, h: ArrayLike, edges: ArrayLike, w: ArrayLike, offset: ArrayLike = 0) -> None:
        h, w = as_parameters(h=h, w=w)
        check_fields(h)
        self.store(offset, as_graph(h.shape[-1], edges, w), h=h, w=w)

    def lower(self) -> System:
        return System(self.variables, self.h, Sparse.of(self.structure, self.w), self.offset)

    def _describe(self) -> str:
        return f"{self.size:,} spins, {len(self.edges):,} edges"
