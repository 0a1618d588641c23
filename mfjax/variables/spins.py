"""Variables of two states, as spins in {-1, +1}: one field and one mean for each."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int, Key

from mfjax.arrays import Flag, Scalar, Vector, log_2cosh
from mfjax.solve.noise import uniform
from mfjax.variables.base import Marginals, States, Values, Variables


class Spins(Variables):
    """Variables of two states. Inside a `System` they are ±1, with one mean each.

    Args:
        size (int): How many there are.
        coding (tuple[int, int]): What users call the two states.
        evidence (Array | None): What is observed, (N,). `infer` sets it.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> mf.Spins(1).marginals_of(np.array([0.5])).tolist()
        [[0.25, 0.75]]
    """

    size: int
    coding: tuple[int, int] = (-1, 1)
    evidence: Vector | None = None

    @property
    def state_counts(self) -> Int[np.ndarray, " n"]:
        return np.broadcast_to(2, self.size)

    @property
    def owner(self) -> Int[np.ndarray, " n"]:
        return np.arange(self.size, dtype=np.int32)

    @property
    def statistic_shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def free(self) -> Bool[Array, " n"] | bool:
        return True if self.evidence is None else jnp.abs(self.evidence) != 1

    def given(self, h: Vector, evidence: Values | None) -> tuple[Self, Vector]:
        return self if evidence is None else self.replace(evidence=self.from_user(evidence)), h

    def tilt(self, statistics: Values) -> Vector:
        return (self.coding[1] - self.coding[0]) / 2 * statistics

    def where_free(self, values: Vector) -> Vector:
        return values if self.evidence is None else jnp.where(self.free, values, 0)

    def where_observed(self, scale: Vector | float, others: Vector) -> Vector:
        """Put `scale` times the value of each observed spin in its place."""
        if self.evidence is None:
            return others
        return jnp.where(self.free, others, jnp.where(self.evidence > 0, scale, -scale))

    def log_table(self, h: Vector) -> Float[Array, "n 2"]:
        signs = np.array([-1, 1], h.dtype)
        ruled_out = self.where_observed(1, jnp.zeros_like(h))[:, None] == -signs
        return jnp.where(ruled_out, -jnp.inf, h[:, None] * signs)

    def normalised(self, field: Vector) -> Vector:
        return self.where_free(field)

    def mean(self, field: Vector) -> Vector:
        return self.where_observed(1, jnp.tanh(field))

    def expectation(self, field: Vector) -> Values:
        return self.mean(field) if self.coding == (-1, 1) else self.marginals(field)[:, 1]

    def marginals(self, field: Vector) -> Marginals:
        odds = 2 * self.where_observed(jnp.inf, field)
        return jax.nn.sigmoid(odds[:, None] * np.array([-1, 1], field.dtype))

    def entropy(self, field: Vector, mean: Vector) -> Scalar:
        size = jnp.abs(mean)
        entropies = jnp.abs(field) * (1 - size) + np.log(2).item() - jnp.log(1 + size)
        return jnp.sum(self.where_free(entropies))

    def log_normaliser(self, field: Vector) -> Scalar:
        return jnp.sum(self.where_observed(field, log_2cosh(field)))

    def log_probs(self, field: Vector, state: Vector) -> Values:
        return jax.nn.log_sigmoid(2 * state * field)

    def variance_times(self, field: Vector, vector: Vector) -> Vector:
        # 1 - mean² would round to 0 for a saturated spin.
        return self.where_free(4 * jax.nn.sigmoid(2 * field) * jax.nn.sigmoid(-2 * field)) * vector

    def deviation_times(self, field: Vector, vector: Vector) -> Vector:
        return self.where_free(2 * jnp.exp(-jnp.logaddexp(field, -field))) * vector

    def mixed(self, old: Vector, new: Vector, log_shares: tuple[Scalar, Scalar]) -> Vector:
        first, second = (share - log_2cosh(f) for share, f in zip(log_shares, (old, new)))
        up, down = (jnp.logaddexp(first + s * old, second + s * new) for s in (1, -1))
        return (up - down) / 2

    def belief(self, total: Vector) -> Vector:
        return total

    def change(self, old: Vector, new: Vector) -> Vector:
        return self.where_free((new - old) / jnp.maximum(1, jnp.abs(old)))

    def relevance(self, field: Vector) -> Vector:
        return jnp.ones_like(field)

    def marginals_of(self, mean: Vector) -> Marginals:
        return jnp.stack([1 - mean, 1 + mean], axis=1) / 2

    def mean_of(self, marginals: Marginals) -> Vector:
        return marginals[:, 1] - marginals[:, 0]

    def field_of(self, marginals: Marginals) -> Vector:
        logs = jnp.log(jnp.maximum(marginals, jnp.finfo(marginals.dtype).tiny))
        return (logs[:, 1] - logs[:, 0]) / 2

    def entropy_of_mean(self, mean: Vector) -> Scalar:
        return jnp.sum(entr((1 + mean) / 2) + entr((1 - mean) / 2))

    def from_user(self, mean: Values) -> Vector:
        return mean if self.coding == (-1, 1) else 2 * self.numbered(mean) - 1

    def to_user(self, mean: Vector) -> Values:
        return mean if self.coding == (-1, 1) else self.coded((1 + mean) / 2)

    def state_of(self, values: Values) -> Vector:
        return self.from_user(values)

    def values_of(self, state: Vector) -> Values:
        return self.to_user(state)

    def is_possible(self, state: Vector) -> Flag:
        return jnp.bool_(self.evidence is None or jnp.all(self.where_observed(1, state) == state))

    def noise(self, key: Key[Array, ""], chains: int, dtype: np.dtype) -> States:
        return 2 * uniform(key, (chains, self.size), dtype) - 1

    def draw(self, noise: States, fields: States) -> States:
        return self.where_observed(1, 2 * (noise < jnp.tanh(fields)).astype(fields.dtype) - 1)
