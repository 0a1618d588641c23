"""Variables of K states on a list of edges, which share one table."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from mfjax.arrays import Scalar, transposed
from mfjax.interactions.system import System
from mfjax.interactions.weighted_table import WeightedTable
from mfjax.models.base import Model
from mfjax.models.checks import (
    as_graph,
    as_parameters,
    check_state_fields,
    check_table,
    derived,
)
from mfjax.structure.layout import column_layout
from mfjax.variables.categorical import Categorical


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class SparsePotts(Model):
    """A Markov random field whose edges share one table, as on an image or a sequence.

    States x_i from 0 to K - 1 have p(x) ∝ exp(Σ h_i(x_i) + Σ_e w_e C(x_i, x_j) + offset), for edges
    e = (i, j). Leading axes are batch axes, and broadcast.

    Args:
        h: The fields, (..., N, K). -inf forbids a state.
        edges: Each pair once, (E, 2), such as those of `grid_edges`. The batch shares them.
        w: The weight of each edge, (..., E).
        compatibility: C, (..., K, K), which need not be symmetric. By default the identity.
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> edges = mf.grid_edges(8, 8)
        >>> mf.SparsePotts(np.zeros((64, 3)), edges, np.full(len(edges), 0.5))
        SparsePotts(64 variables of 3 states, 112 edges, float32)
    """

    RANKS = {"h": 2, "w": 1, "compatibility": 2, "offset": 0}
    MAY_FORBID = ("h",)

    h: Float[Array, "*batch n k"]
    edges: Int[np.ndarray, "e 2"] = derived(lambda self: self.structure.edges)
    w: Float[Array, "*batch e"]
    compatibility: Float[Array, "*batch k k"]
    offset: Float[Array, " *batch"]

    def __init__(
        self,
        h: ArrayLike,
        edges: ArrayLike,
        w: ArrayLike,
        compatibility: ArrayLike | None = None,
        offset: ArrayLike = 0,
    ) -> None:
        given = {} if compatibility is None else {"compatibility": compatibility}
        h, w, *tables = as_parameters(h=h, w=w, **given)
        check_state_fields(h)
        table = tables[0] if tables else np.eye(h.shape[-1], dtype=h.dtype)
        check_table(table, h.shape[-1])
        self.store(offset, as_graph(h.shape[-2], edges, w), h=h, w=w, compatibility=table)

    @property
    def variables(self) -> Categorical:
        return Categorical(column_layout(*self.h.shape[-2:]))

    def plans(self) -> dict:
        return {}

    def lower(self) -> System:
        couplings = WeightedTable(self.variables, self.structure, self.w, self.compatibility)
        return System(self.variables, transposed(self.h).ravel(), couplings, self.offset)

    def tempered(self, beta: Scalar) -> Self:
        return super().tempered(beta).unchecked(compatibility=self.compatibility)

    def _describe(self) -> str:
        return "{:,} variables of {} states, {:,} edges".format(*self.h.shape[-2:], len(self.edges))
