"""Variables with any number of states: one log-probability and one probability for each state."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int, Key
from numpy.typing import ArrayLike

from mfjax.arrays import (
    Flag,
    Scalar,
    Vector,
    finite_part,
    inner,
    log_sum_exp,
    max_rows,
    sum_rows,
    take,
)
from mfjax.structure.base import as_indices
from mfjax.structure.layout import Layout
from mfjax.variables.base import Marginals, States, Values, Variables


class Categorical(Variables):
    """Variables whose states are numbered from 0. A mean has a probability for each state, flat.

    Args:
        layout (Layout): Where each state lies in a mean. `Categorical.of` works it out.
        allowed (Array | bool): The states that evidence leaves. `infer` sets it.

    Examples:
        >>> import mfjax as mf
        >>> mf.Categorical.of([2, 3]).state_counts.tolist()
        [2, 3]
    """

    layout: Layout
    allowed: Bool[Array, " states"] | bool = True

    @classmethod
    def of(cls, cardinalities: ArrayLike) -> Self:
        """Return variables with these numbers of states, (N,)."""
        counts = as_indices("cardinalities", cardinalities)
        return cls(Layout.of(len(counts), counts))

    @property
    def coding(self) -> tuple[int, int]:
        return 0, 1

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def state_counts(self) -> Int[np.ndarray, " n"]:
        return self.layout.cardinalities

    @property
    def owner(self) -> Int[np.ndarray, " states"]:
        return self.layout.owner

    def is_alive(self, states: Bool[Array, " states"]) -> Flag:
        """Say whether every variable has one of `states`."""
        return self.layout.per_variable(max_rows, states).all()

    def is_contradictory(self) -> Flag:
        return ~self.is_alive(jnp.broadcast_to(self.allowed, self.owner.shape))

    def given(self, h: Vector, evidence: Values | None) -> tuple[Self, Vector]:
        allowed = h != -jnp.inf
        if evidence is not None:
            seen = take(evidence, self.owner)
            allowed &= jnp.isnan(seen) | (seen == self.layout.value)
        return self.replace(allowed=allowed), jnp.where(allowed, h, 0)

    def tilt(self, statistics: Float[Array, "n ..."]) -> Vector:
        if statistics.ndim == 2:
            return self.layout.flat(statistics)
        return take(statistics, self.owner) * self.layout.value.astype(statistics.dtype)

    def where_free(self, values: Vector) -> Vector:
        return jnp.where(self.allowed, values, 0)

    def where_allowed(self, logs: Vector) -> Vector:
        return jnp.where(self.allowed, logs, -jnp.inf)

    def log_table(self, h: Vector) -> Float[Array, "n k"]:
        return self.layout.padded(self.where_allowed(h))

    def log_marginals(self, field: Vector) -> Vector:
        return self.layout.softmax(self.where_allowed(field))[0]

    def normalised(self, field: Vector) -> Vector:
        return self.where_free(self.log_marginals(field))

    def mean(self, field: Vector) -> Vector:
        return self.layout.softmax(self.where_allowed(field))[1]

    def distribution(self, field: Vector) -> tuple[Vector, Vector, Scalar]:
        logs, mean = self.layout.softmax(self.where_allowed(field))
        return (logs := self.where_free(logs)), mean, -inner(mean, logs)

    def entropy(self, field: Vector, mean: Vector) -> Scalar:
        return -inner(mean, self.normalised(field))

    def log_normaliser(self, field: Vector) -> Scalar:
        blocks = self.layout.by_block(self.where_allowed(field))
        return jnp.stack([log_sum_exp(block).sum() for block in blocks]).sum()

    def log_probs(self, field: Vector, state: Vector) -> Values:
        return self.layout.padded(jnp.where(state == 1, self.log_marginals(field), 0)).sum(axis=1)

    def variance_times(self, field: Vector, vector: Vector) -> Vector:
        mean = self.mean(field)
        return mean * (vector - self.layout.per_variable(sum_rows, mean * vector))

    def deviation_times(self, field: Vector, vector: Vector) -> Vector:
        vector *= jnp.exp(self.log_marginals(field) / 2)
        return vector - self.mean(field) * self.layout.per_variable(sum_rows, vector)

    def mixed(self, old: Vector, new: Vector, log_shares: tuple[Scalar, Scalar]) -> Vector:
        return jnp.logaddexp(*(s + self.normalised(f) for s, f in zip(log_shares, (old, new))))

    def belief(self, total: Vector) -> Vector:
        total = self.where_allowed(total)
        return total - finite_part(self.layout.per_variable(max_rows, total))

    def change(self, old: Vector, new: Vector) -> Vector:
        return visible_change(old, new - old)

    def relevance(self, field: Vector) -> Vector:
        return jnp.sqrt(self.mean(field))

    def marginals_of(self, mean: Vector) -> Marginals:
        """Lay a mean out as (N, K), with zeros past a variable's last state."""
        return self.layout.padded(mean)

    def mean_of(self, marginals: Marginals) -> Vector:
        """Flatten marginals (N, K), or fields of that shape."""
        return self.layout.flat(marginals)

    def field_of(self, marginals: Marginals) -> Vector:
        return jnp.log(jnp.maximum(self.layout.flat(marginals), jnp.finfo(marginals.dtype).tiny))

    def entropy_of_mean(self, mean: Vector) -> Scalar:
        return jnp.sum(entr(mean))

    def from_user(self, mean: Float[Array, "n ..."]) -> Vector:
        return self.layout.flat(jnp.stack([1 - mean, mean], axis=1) if mean.ndim == 1 else mean)

    def to_user(self, mean: Vector) -> Float[Array, "n ..."]:
        marginals = self.marginals_of(mean)
        return marginals if marginals.shape[1] > 2 else marginals[:, 1:].sum(axis=1)

    def state_of(self, values: Values) -> Vector:
        if len(self.layout.blocks) > 1:
            return (take(values, self.owner) == self.layout.value).astype(values.dtype)
        states = np.arange(self.layout.blocks[0].states, dtype=values.dtype)
        return self.layout.joined([values == states[:, None]]).astype(values.dtype)

    def is_possible(self, state: Vector) -> Flag:
        return jnp.all(self.allowed | (state == 0))

    def noise(self, key: Key[Array, ""], chains: int, dtype: np.dtype) -> States:
        return jax.random.gumbel(key, (chains, len(self.owner)), dtype)

    def draw(self, noise: States, fields: States) -> States:
        def highest(scores: Vector) -> Vector:
            blocks = self.layout.by_block(self.where_allowed(scores))
            ones = [jax.nn.one_hot(b.argmax(0), len(b), axis=0, dtype=b.dtype) for b in blocks]
            return self.layout.joined(ones)

        return jax.vmap(highest)(fields + noise)


def visible_change(belief: Vector, change: Vector) -> Vector:
    """Measure a change of log-probabilities.

    A solution may lie at probability 0, where the logs never settle. So an unlikely state counts
    by its probability, unless its log is rising fast and may yet tip a neighbour.
    """
    size = jnp.clip(change, -1, 1)
    size *= jnp.where(
        change == -jnp.inf, 1, jnp.maximum(jnp.exp(belief), jnp.maximum(size, 0) ** 2)
    )
    vanished = belief + jnp.maximum(change, 0) < np.log(jnp.finfo(belief.dtype).tiny).item()
    return jnp.where((belief == -jnp.inf) | vanished & (change > -jnp.inf), 0, size)
