"""The Plefka expansion as a method."""

import numbers
from dataclasses import field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, Vector
from mfjax.errors import TooLargeError
from mfjax.interactions.system import System
from mfjax.methods.mean_field import Hint, MeanField
from mfjax.methods.plefka.equation import write_equation
from mfjax.methods.plefka.series import dense_cost, pair_terms
from mfjax.models.base import Outline
from mfjax.models.problem import Problem

MAX_ORDER = 9
MAX_OPERATIONS = 2e12  # in one step on the CPU, where they take about twenty seconds


class Plefka(MeanField):
    """The Gibbs free energy expanded in the couplings at fixed means (Plefka, 1982).

    -G(m) = entropy + h·m + T_1 + … + T_order. Only order 1 bounds ln Z. Past the radius of
    convergence a higher order is worse than a lower one: `plefka_terms` shows whether the terms are
    falling.

    Args:
        order (int): The last term, up to 9. Above 2 it needs pairwise couplings among spins.

    Examples:
        >>> import mfjax as mf
        >>> print(mf.Plefka(2).equation())
        atanh m_i = h_i
            + Σ_j w_ij m_j
            - m_i Σ_j w_ij^2 v_j
        where v = 1 - m^2
    """

    order: int

    def __post_init__(self) -> None:
        if not isinstance(self.order, numbers.Integral) or self.order < 0:
            raise ValueError(
                f"The order must be a whole number from 0 up, not {self.order!r}. "
                "Order 1 is naive mean field and order 2 is TAP."
            )
        vars(self)["order"] = int(self.order)

    def terms(self, system: System, mean: Vector) -> list[Scalar]:
        """Return T_1 to T_order."""
        couplings = system.couplings
        lowest = [couplings.energy, lambda mean: couplings.residual_variance(mean) / 2]
        higher = pair_terms(couplings.operator(), mean, self.order) if self.order > 2 else []
        return [term(mean) for term in lowest[: self.order]] + higher

    def interaction(self, system: System, mean: Vector) -> Scalar:
        return sum(self.terms(system, mean), jnp.zeros_like(system.h, shape=()))

    def entropy_change(self, problem: Problem, mean: Vector) -> Scalar:
        if not self._is_own:
            return super().entropy_change(problem, mean)
        return _entropy_change(self.terms(problem.system(), mean), mean)

    def hinted_interaction(
        self, system: System, mean: Vector, hint: Hint | None
    ) -> tuple[Scalar, Hint | None]:
        if hint is None:
            return self.interaction(system, mean), None
        terms = self.terms(system, mean)
        return sum(terms[1:], terms[0]), Hint(_entropy_change(terms, mean))

    def first_hint(self, mean: Vector) -> Hint | None:
        return Hint(jnp.zeros_like(mean, shape=())) if self._is_own and self.order > 1 else None

    @property
    def is_multilinear(self) -> bool:
        return self._is_own and self.order == 1

    def series_ratio(self, problem: Problem, marginals: Float[Array, "n k"]) -> Scalar:
        """The last term should be under half of the largest before it, the entropy included."""
        if self.order < 2:
            return super().series_ratio(problem, marginals)
        system = problem.system()
        mean = system.variables.mean(system.variables.field_of(marginals))
        sizes = jnp.abs(
            jnp.array([system.variables.entropy_of_mean(mean), *self.terms(system, mean)])
        )
        return 2 * sizes[-1] / sizes[:-1].max()

    def check(self, outline: Outline) -> None:
        super().check(outline)
        if self.order > 1:
            outline.couplings.require_listed()
        if self.order > 2:
            outline.couplings.require_pairs(", and on others it stops at order 2")
        _check_order(self.order)
        most = MAX_OPERATIONS * (1 if jax.default_backend() == "cpu" else 100)
        dense = self.order > outline.couplings.MAX_SPARSE_ORDER
        if dense and (operations := dense_cost(self.order, outline.size)[0]) > most:
            raise TooLargeError(
                f"One step of {self} on {outline.size:,} spins takes about {operations:.0e} "
                f"operations, and the limit is {most:.0e}. Use a lower order. Up to order 4, "
                "SparseIsing needs no dense matrix."
            )

    def entries(self, outline: Outline) -> int:
        if self.order > outline.couplings.MAX_SPARSE_ORDER:
            return super().entries(outline) + dense_cost(self.order, outline.size)[1]
        return super().entries(outline) + (self.order > 1) * outline.couplings.series_entries(
            self.order
        )

    def equation(self, latex: bool = False) -> str:
        """Write out the mean field equation of this order for pairwise spins, a diagram a line."""
        _check_order(self.order)
        return write_equation(self.order, latex)

    @property
    def name(self) -> str:
        if not self._is_own:
            return super().name
        return {1: "naive", 2: "tap"}.get(self.order, f"plefka{self.order}")

    def __repr__(self) -> str:
        if not self._is_own:
            return super().__repr__()
        return {1: "Naive()", 2: "TAP()"}.get(self.order, f"Plefka({self.order})")

    @property
    def _kind(self) -> type:
        return Plefka if self._is_own else type(self)

    @property
    def _is_own(self) -> bool:
        """Whether this is the expansion itself: a subclass may have changed any part of it."""
        return type(self) in (Plefka, Naive, TAP)


def _entropy_change(terms: list[Scalar], like: Vector) -> Scalar:
    """T_k grows as β^k, which saves a derivative."""
    return -sum((k * term for k, term in enumerate(terms) if k), jnp.zeros_like(like, shape=()))


def _check_order(order: int) -> None:
    if order > MAX_ORDER:
        raise TooLargeError(
            f"Order {order} has thousands of diagrams or more, too many to compile. "
            f"Use an order up to {MAX_ORDER}, or Exact() on a small model."
        )


class Naive(Plefka):
    """Naive, or variational, mean field: `Plefka(1)`. Its ln Z is a lower bound.

    On pairwise spins, m_i = tanh(h_i + Σ_j w_ij m_j).

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.Naive()).log_z), 3)
        1.413
    """

    order: int = field(default=1, init=False)


class TAP(Plefka):
    """The equations of Thouless, Anderson and Palmer (1977): `Plefka(2)`.

    On pairwise spins, m_i = tanh(h_i + Σ_j w_ij m_j - m_i Σ_j w_ij² (1 - m_j²)). The last sum is
    Onsager's reaction term.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.TAP()).log_z), 3)
        1.53
    """

    order: int = field(default=2, init=False)
