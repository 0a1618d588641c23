"""What methods may ask of any variables."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from mfjax.arrays import Flag, Scalar, Vector
from mfjax.pytree import Module

Values = Float[Array, " n"]  # one for each variable, in the users' coding
Marginals = Float[Array, "n k"]
States = Float[Array, "chains state"]


class Variables(Module):
    """Some variables, with what is known of them.

    A factorised distribution is written as its `field`, the natural parameters, or as its `mean`.
    Both are flat vectors. A joint state is the mean of the distribution that is sure of it.
    """

    if TYPE_CHECKING:

        @property
        def size(self) -> int: ...

        @property
        def coding(self) -> tuple[int, int]:
            """What users call states 0 and 1."""

    @property
    @abstractmethod
    def state_counts(self) -> Int[np.ndarray, " n"]: ...

    @property
    @abstractmethod
    def owner(self) -> Int[np.ndarray, " state"]:
        """The variable of each entry of a field."""

    @property
    def statistic_shape(self) -> tuple[int, ...]:
        """The shape of the means that users see: marginals, past two states."""
        states = int(self.state_counts.max())
        return (self.size,) if states <= 2 else (self.size, states)

    def coded(self, numbers: Any) -> Any:
        low, high = self.coding
        return low + (high - low) * numbers

    def numbered(self, values: Array) -> Array:
        low, high = self.coding
        return (values - low) / (high - low)

    def admits(self, values: Array) -> Bool[Array, "... n"]:
        """Mark the values of the first variables that are states, or NaN."""
        low, high = self.coding
        if (counts := self.state_counts[: values.shape[-1]]).min() == counts.max() == 2:
            return (values != values) | (values == low) | (values == high)
        return (values != values) | (values == values.round()) & (values >= 0) & (values < counts)

    def expected_value(self, marginals: Marginals) -> Values:
        return (marginals * self.coded(np.arange(marginals.shape[1], dtype=marginals.dtype))).sum(1)

    def expectation(self, field: Vector) -> Values:
        return self.expected_value(self.marginals(field))

    def marginals(self, field: Vector) -> Marginals:
        return self.marginals_of(self.mean(field))

    def values_of(self, state: Vector) -> Values:
        return self.expected_value(self.marginals_of(state))

    def is_contradictory(self) -> Flag | bool:
        """Say whether the fields and the evidence alone leave some variable no state."""
        return False

    # Conditioning.

    @abstractmethod
    def given(self, h: Vector, evidence: Values | None) -> tuple[Self, Vector]:
        """Take in the evidence and the -inf of `h`, and return what is left of `h`."""

    @abstractmethod
    def tilt(self, statistics: Float[Array, "n ..."]) -> Vector:
        """Convert fields on the means that users see."""

    @abstractmethod
    def where_free(self, values: Vector) -> Vector:
        """Set to 0 the entries that cannot vary."""

    @abstractmethod
    def log_table(self, h: Vector) -> Float[Array, "n k"]:
        """Return the log-weight of each state under `h`: -inf if it is ruled out."""

    # From fields.

    @abstractmethod
    def normalised(self, field: Vector) -> Vector:
        """Return the one field that stands for all those of its distribution."""

    @abstractmethod
    def mean(self, field: Vector) -> Vector: ...

    @abstractmethod
    def entropy(self, field: Vector, mean: Vector) -> Scalar:
        """Take it from the field, which still has digits when the mean saturates."""

    def distribution(self, field: Vector) -> tuple[Vector, Vector, Scalar]:
        """Return the normalised field, the mean and the entropy, which share their work."""
        mean = self.mean(field := self.normalised(field))
        return field, mean, self.entropy(field, mean)

    @abstractmethod
    def log_normaliser(self, field: Vector) -> Scalar: ...

    @abstractmethod
    def log_probs(self, field: Vector, state: Vector) -> Values:
        """Return ln p of each variable's part in `state`."""

    @abstractmethod
    def variance_times(self, field: Vector, vector: Vector) -> Vector:
        """Multiply by V = d mean / d field."""

    @abstractmethod
    def deviation_times(self, field: Vector, vector: Vector) -> Vector:
        """Multiply by an S for which S Sᵀ = V."""

    @abstractmethod
    def mixed(self, old: Vector, new: Vector, log_shares: tuple[Scalar, Scalar]) -> Vector:
        """Return the field whose mean is an average of those of two others."""

    @abstractmethod
    def belief(self, total: Vector) -> Vector:
        """Turn a sum of messages into a field, with -inf for what is ruled out."""

    @abstractmethod
    def change(self, old: Vector, new: Vector) -> Vector:
        """Measure the change of each entry of a `belief`."""

    @abstractmethod
    def relevance(self, field: Vector) -> Vector:
        """Weigh each entry of a `belief` by how much it matters."""

    # From means.

    @abstractmethod
    def marginals_of(self, mean: Vector) -> Marginals: ...

    @abstractmethod
    def mean_of(self, marginals: Marginals) -> Vector: ...

    @abstractmethod
    def field_of(self, marginals: Marginals) -> Vector:
        """Invert `marginals`, for a start. Certainty becomes the strongest field it can hide."""

    @abstractmethod
    def entropy_of_mean(self, mean: Vector) -> Scalar: ...

    @abstractmethod
    def from_user(self, mean: Float[Array, "n ..."]) -> Vector:
        """Convert from the means that users see."""

    @abstractmethod
    def to_user(self, mean: Vector) -> Float[Array, "n ..."]: ...

    # States.

    @abstractmethod
    def state_of(self, values: Values) -> Vector: ...

    @abstractmethod
    def is_possible(self, state: Vector) -> Flag: ...

    @abstractmethod
    def noise(self, key: Key[Array, ""], chains: int, dtype: np.dtype) -> States: ...

    @abstractmethod
    def draw(self, noise: States, fields: States) -> States: ...
