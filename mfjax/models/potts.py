"""The Potts model: variables with Q states, and a dense table for every pair."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from mfjax.arrays import is_sharded, is_traced
from mfjax.interactions.dense_tables import DenseTables, PairTables, as_matrix
from mfjax.interactions.system import System
from mfjax.models.base import Model
from mfjax.models.checks import (
    as_labels,
    as_names,
    as_parameters,
    asymmetry,
    check_state_fields,
    derived,
)
from mfjax.solve.memory import first_where
from mfjax.structure.layout import row_layout
from mfjax.variables.categorical import Categorical


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class Potts(Model):
    """The Potts model, with a table of couplings for every pair of variables.

    States x_i from 0 to Q - 1 have p(x) ∝ exp(Σ h_i(x_i) + Σ_{i<j} w_ij(x_i, x_j) + offset).
    Leading axes are batch axes, and broadcast.

    Args:
        h: The fields, (..., N, Q). -inf forbids a state.
        w: The couplings, (..., N, N, Q, Q). w_ij is the transpose of w_ji, and w_ii plays no part.
        offset: A constant that is added to ln Z, (...).
        names: One for each variable.
        labels: The names of the states, (N, Q).

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> mf.Potts(np.zeros((4, 3)), np.broadcast_to(0.5 * np.eye(3), (4, 4, 3, 3)))
        Potts(4 variables of 3 states, float32)
    """

    RANKS = {"h": 2, "w": 4, "offset": 0}
    MAY_FORBID = ("h",)

    h: Float[Array, "*batch n q"]
    w: Float[Array, "*batch n n q q"]
    offset: Float[Array, " *batch"]
    names: tuple[str, ...] | None = derived(lambda self: self.structure[0])
    labels: tuple[tuple[str, ...], ...] | None = derived(lambda self: self.structure[1])

    def __init__(
        self,
        h: ArrayLike,
        w: ArrayLike,
        offset: ArrayLike = 0,
        names: Iterable | None = None,
        labels: Iterable | None = None,
    ) -> None:
        given = w
        h, w = as_parameters(h=h, w=w)
        check_state_fields(h)
        n, q = h.shape[-2:]
        if w.shape[-4:] != (n, n, q, q):
            raise ValueError(
                f"w has shape {w.shape}, but h has {n} variables of {q} states, so w must end in "
                f"{(n, n, q, q)}. If it is laid out as (N, Q, N, Q), pass w.swapaxes(-3, -2)."
            )
        if not is_traced(given):
            _check_tables(w if is_sharded(w) else np.asarray(given if is_traced(w) else w))
        self.store(offset, _text(n, q, names, labels), h=h, w=w)

    def labelled(self, names: Iterable | None = None, labels: Iterable | None = None) -> Self:
        """Like `replace`, without checking the parameters again."""
        return self.unchecked(structure=_text(self.size, self.h.shape[-1], names, labels))

    @property
    def variables(self) -> Categorical:
        return Categorical(row_layout(*self.h.shape[-2:]))

    def lower(self) -> System:
        matrix = as_matrix(jnp.where(own_pairs(self.size), 0, _symmetrised(self.w)))
        couplings = DenseTables.of(matrix, self.h.shape[-1])
        return System(self.variables, self.h.ravel(), couplings, self.offset)

    def with_learned(self, proposal: Self) -> Self:
        w = jnp.where(own_pairs(self.size), self.w, _symmetrised(proposal.w))
        return super().with_learned(proposal).unchecked(w=w)

    def _describe(self) -> str:
        return "{:,} variables of {} states".format(*self.h.shape[-2:])


def own_pairs(size: int) -> Bool[Array, "n n 1 1"]:
    return jnp.eye(size, dtype=bool)[..., None, None]


def _text(n: int, q: int, names: Iterable | None, labels: Iterable | None) -> tuple:
    return as_names(names, n, "variables"), as_labels(labels, [q] * n)


def _symmetrised(w: PairTables) -> PairTables:
    return (w + w.swapaxes(-4, -3).mT) / 2


def _check_tables(w: Any) -> None:
    if place := first_where(lambda w: w == -np.inf, w, 4):
        raise ValueError(
            f"w{list(place)} is -inf, but a Potts model's couplings are finite. "
            "To forbid pairs of states, use a FactorGraph."
        )
    between = ~np.eye(w.shape[-3], dtype=bool)[..., None, None]
    if place := first_where(lambda w: asymmetry(as_matrix(w * between)), w, 4):
        (i, a), (j, b) = (divmod(index, w.shape[-1]) for index in place[-2:])
        here, there = (*place[:-2], i, j, a, b), (*place[:-2], j, i, b, a)
        raise ValueError(
            f"w is not symmetric: w{list(here)} is {w[here]:g} but w{list(there)} is {w[there]:g}. "
            "If it holds each table once, for i < j, pass w + w.transpose(1, 0, 3, 2)."
        )
