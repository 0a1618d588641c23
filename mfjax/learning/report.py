"""What `fit` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from mfjax.learning.network import Edges


class StandardErrors(NamedTuple):
    """The errors of a fit: 0 for what was not fitted, and inf for a constant column.

    Attributes:
        h: Shaped like the model's: (N,), or (N, Q) for categories.
        w: (N, N), or (N, N, Q, Q).

    Examples:
        >>> import mfjax as mf
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> round(float(mf.fit(data, penalty=0).standard_errors.w[0, 1]), 3)
        0.114
    """

    h: Float[np.ndarray, "n ..."]
    w: Float[np.ndarray, "n n ..."]


@dataclass(frozen=True)
class Fit:
    """What `fit` found, and how.

    Attributes:
        model: An `Ising`, in which 0 and False are -1, or a `Potts`. It carries the columns' names.
        stages: What ran, in order.
        penalty: As given, or as chosen on held-out rows. For "mean-field", the shrinkage.
        held_out_score: The mean (pseudo-)log-likelihood of the rows that chose the penalty.
        mean_error: The mean distance in total variation between a column's marginal and the data's.
        pair_error: The same for pairs; for spins, of P(s_i = s_j). Both are None after a stage
            that draws no samples.
        stranded: The share of the randomly started chains that never came near the data.
        converged: Whether the model's samples agree with the data, if they were compared.
        rows: How many rows were used.
        missing: How many of their values were missing.
        constant: The columns that never vary, by name or index. They have no couplings.

    Examples:
        >>> import mfjax as mf
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> found = mf.fit(data, penalty=0)
        >>> found.rows, found.converged, list(found.edges())
        (100, True, ['source', 'target', 'weight', 'error'])
    """

    model: Any
    stages: tuple[str, ...] = ()
    penalty: float = 0.0
    held_out_score: float | None = None
    mean_error: float | None = None
    pair_error: float | None = None
    stranded: float | None = None
    converged: bool = True
    rows: int = 0
    missing: int = 0
    constant: tuple[str | int, ...] = ()
    _errors: Callable[[], StandardErrors] = field(kw_only=True, repr=False, compare=False)

    @cached_property
    def standard_errors(self) -> StandardErrors:
        """Of `h` and `w`, from the curvature of the objective. They are computed on first use."""
        return self._errors()

    def edges(self, coding: str = "-1/1", errors: bool = True) -> Any:
        """Return the coupled pairs as a data frame of `source`, `target`, `weight` and `error`.

        Args:
            coding: "0/1" gives the weights of units in {0, 1}, which are four times those of spins.
            errors: Whether to compute the standard errors.
        """
        return self.edge_list(coding, errors).to_frame()

    def to_networkx(self, coding: str = "-1/1", errors: bool = True) -> Any:
        """Return `edges` as a graph, with a node for every column."""
        return self.edge_list(coding, errors).to_networkx()

    def edge_list(self, coding: str = "-1/1", errors: bool = True) -> Edges:
        """Return `edges` as arrays, which needs no other library."""
        return Edges.of(self.model, self.standard_errors.w if errors else None, coding)
