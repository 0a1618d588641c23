"""The Ising model with a dense matrix of couplings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import is_traced
from mfjax.interactions.dense import Dense
from mfjax.interactions.system import System
from mfjax.models.checks import (
    as_names,
    as_parameters,
    asymmetry,
    check_fields,
    derived,
)
from mfjax.models.spins import SpinModel
from mfjax.solve.memory import first_where


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class Ising(SpinModel):
    """The Ising model, or fully visible Boltzmann machine, with a dense matrix of couplings.

    Spins s in {-1, +1} have p(s) ∝ exp(h·s + ½ sᵀws + offset). Leading axes are batch axes, and
    broadcast.

    Args:
        h: The fields, (..., N).
        w: The symmetric couplings, (..., N, N). The diagonal only shifts ln Z.
        offset: A constant that is added to ln Z, (...).
        names: One for each spin.

    Examples:
        >>> import mfjax as mf
        >>> mf.Ising([[0.2, 0.0], [0.0, -0.1]], [[0, 0.5], [0.5, 0]])
        Ising(2 spins, batch (2,), float32)
    """

    RANKS = {"h": 1, "w": 2, "offset": 0}

    h: Float[Array, "*batch n"]
    w: Float[Array, "*batch n n"]
    offset: Float[Array, " *batch"]
    names: tuple[str, ...] | None = derived(lambda self: self.structure)

    def __init__(
        self, h: ArrayLike, w: ArrayLike, offset: ArrayLike = 0, names: Iterable | None = None
    ) -> None:
        given = w
        h, w = as_parameters(h=h, w=w)
        check_fields(h)
        n = h.shape[-1]
        if w.shape[-2:] != (n, n):
            raise ValueError(
                f"w has shape {w.shape}, but h has {n} spins, so w must end in ({n}, {n}). "
                "For a list of edges, use SparseIsing(h, edges, w)."
            )
        if not is_traced(given):
            _check_symmetric(np.asarray(given, w.dtype) if is_traced(w) else w)
        self.store(offset, as_names(names, n, "spins"), h=h, w=w)

    def lower(self) -> System:
        return System(
            self.variables, self.h, Dense.of(self.w), self.offset + jnp.diagonal(self.w).sum() / 2
        )

    def with_learned(self, proposal: Self) -> Self:
        own, w = jnp.eye(self.size, dtype=bool), (proposal.w + proposal.w.mT) / 2
        return super().with_learned(proposal).unchecked(w=jnp.where(own, self.w, w))


def _check_symmetric(w: Array | np.ndarray) -> None:
    if place := first_where(asymmetry, w, 2):
        w, (*member, i, j) = np.asarray(w), place
        here, there = (*member, i, j), (*member, j, i)
        raise ValueError(
            f"w is not symmetric: w{list(here)} is {w[here]:g} but w{list(there)} is {w[there]:g}. "
            "If it holds each coupling once, in one triangle, pass w + w.T; "
            "otherwise pass its symmetric part, (w + w.T) / 2."
        )
