"""What belief propagation asks of a group of factors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mfjax.arrays import Scalar, Vector, log_sum_exp, max_rows
from mfjax.errors import UnsupportedError
from mfjax.interactions.marginals import Joints
from mfjax.solve.fixed_point import distance
from mfjax.solve.propagation.network import Shortcut
from mfjax.variables.base import Marginals

if TYPE_CHECKING:
    from mfjax.interactions.base import Interaction


class Semiring(NamedTuple):
    """The sum over states: of two weights, and of log-weights along the first axis."""

    add: Callable[[Array, Array], Array]
    reduce: Callable[[Array], Array]


SUM_PRODUCT, MAX_PRODUCT = Semiring(jnp.add, log_sum_exp), Semiring(jnp.maximum, max_rows)


class MessageRule(ABC):
    """Messages from factors to variables, as logarithms in an array like `zero`.

    `field` is what the variables believe. An infinite message is a certainty, and final.
    """

    IS_CONVEX = False  # if so, there is one solution, and no start can choose another

    zero: Vector

    @abstractmethod
    def collect(self, messages: Vector) -> Vector:
        """Return what the factors add to the variables' fields."""

    @abstractmethod
    def send(self, messages: Vector, field: Vector, semiring: Semiring) -> Vector:
        """Return the next messages, taking the cavities from `field`."""

    def shortcut(self) -> Shortcut | None:
        """Return a quicker coding of the messages."""
        return None

    @abstractmethod
    def log_z(self, messages: Vector, field: Vector) -> Scalar:
        """Return Σ ln(Z_factor / Π Z_variable), each times the factor's edge probability."""

    def peaks(self, messages: Vector, field: Vector) -> Scalar:
        """Add up the largest entry of each factor's log-table plus its cavities."""
        raise UnsupportedError("the largest entry of each factor")

    def spread(self, values: Vector) -> Vector:
        """Give each message its variable's value: the transpose of `collect`."""
        return jax.vjp(self.collect, self.zero)[1](values)[0]

    @abstractmethod
    def joints(self, messages: Vector, field: Vector) -> Joints:
        """Return the marginals of each group of the interaction's scopes."""

    @abstractmethod
    def weighted_degree(self) -> Vector:
        """Return about how many neighbours each entry of the field answers to."""

    def factor_marginals(
        self, couplings: "Interaction", marginals: Marginals, messages: Vector, field: Vector
    ) -> PyTree[Array]:
        return couplings.arranged(marginals, self.joints(messages, field))

    def energy(self, marginals: Marginals, factor_marginals: PyTree[Array]) -> Scalar | None:
        """Return the mean log-weight, or None to have it taken from a derivative of ln Z."""
        return None

    def residual(self, field: Vector, old: Vector, new: Vector) -> Scalar:
        """Measure a change of the messages, which can cancel out in the field."""
        return distance(new - old, old)

    def relevance(self, of_field: Vector) -> Vector:
        """Weigh the messages by how much each matters, given that of the field's entries."""
        return jnp.ones_like(self.zero)
