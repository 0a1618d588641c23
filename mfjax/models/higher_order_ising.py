"""Spins that interact in sets of any size."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from mfjax.interactions.products import Products, Terms
from mfjax.interactions.system import System
from mfjax.models.checks import (
    as_parameters,
    check_fields,
    derived,
)
from mfjax.models.spins import SpinModel
from mfjax.structure.base import as_indices


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class HigherOrderIsing(SpinModel):
    """Spins that interact in sets of any size, as in a p-spin model or a parity check code.

    Spins s in {-1, +1} have p(s) ∝ exp(h·s + Σ_C w_C Π_{i∈C} s_i + offset). Leading axes are batch
    axes, and broadcast.

    Args:
        h: The fields, (..., N).
        terms: A list of pairs: the indices of T sets of k spins, (T, k), and their weights, (...,
            T). A set may occur more than once.
        offset: A constant that is added to ln Z, (...).

    Examples:
        >>> import mfjax as mf
        >>> mf.HigherOrderIsing([0.2, 0.0, 0.0], [([[0, 1, 2]], [0.5]), ([[0, 1]], [-0.3])])
        HigherOrderIsing(3 spins, 2 terms, float32)
    """

    RANKS = {"h": 1, "_weights": 1, "offset": 0}

    h: Float[Array, "*batch n"]
    terms: list[tuple[Int[np.ndarray, "t k"], Float[Array, "*batch t"]]] = derived(
        lambda self: list(zip(self.structure.indices, self._weights))
    )
    offset: Float[Array, " *batch"]

    def __init__(self, h: ArrayLike, terms: Iterable, offset: ArrayLike = 0) -> None:
        terms = list(terms)
        if not all(isinstance(term, tuple | list) and len(term) == 2 for term in terms):
            raise ValueError(
                "terms must be a list of pairs (indices, weights), "
                "such as [([[0, 1, 2], [1, 2, 3]], [0.5, -0.2])]."
            )
        named = {f"The weights of terms[{place}]": term[1] for place, term in enumerate(terms)}
        h, *weights = as_parameters(h=h, **named)
        check_fields(h)
        sets = [as_indices(f"terms[{place}][0]", term[0]) for place, term in enumerate(terms)]
        for place, (indices, values) in enumerate(zip(sets, weights)):
            if indices.ndim != 2 or indices.shape[1] == 0 or values.shape[-1:] != indices.shape[:1]:
                raise ValueError(
                    f"terms[{place}] has indices of shape {indices.shape} and weights of shape "
                    f"{values.shape}. For T sets of k spins, give them (T, k) and (..., T)."
                )
        self.store(offset, Terms.of(h.shape[-1], *sets), h=h, _weights=weights)

    def lower(self) -> System:
        couplings = Products(self.structure, vars(self)["_weights"], self.h[:0])
        return System(self.variables, self.h, couplings, self.offset)

    def _describe(self) -> str:
        return f"{self.size:,} spins, {sum(len(sets) for sets, _ in self.terms):,} terms"
