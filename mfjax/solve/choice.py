"""Choose states: at random by their weights, or the heaviest. An exact engine does both alike."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Key

from mfjax.arrays import Scalar, finite_part, log_sum_exp, max_rows


class Choice(NamedTuple):
    total: Scalar  # ln Z, or the largest log-weight
    states: Int[Array, "draws ..."]


class Chooser(NamedTuple):
    """With a key it makes `draws`. Without, it takes the best, with max in place of sum."""

    key: Key[Array, ""] | None = None
    draws: int = 1

    def total(self, logs: Float[Array, "options ..."]) -> Float[Array, "..."]:
        return max_rows(logs) if self.key is None else log_sum_exp(logs)

    def stream(self, number: int | Array) -> Self:
        if self.key is None:
            return self
        return self._replace(key=jax.random.fold_in(self.key, jnp.asarray(number).astype("uint32")))

    def pick(self, logs: Float[Array, "options ..."]) -> Int[Array, "..."]:
        """Choose once along the first axis, for each place on the others."""
        if self.key is not None:
            logs -= finite_part(max_rows(logs))
            logs += jax.random.gumbel(self.key, logs.shape, logs.dtype)
        return lax.argmax(logs, 0, "int32")

    def among(self, logs: Float[Array, " options"]) -> Choice:
        """Choose `draws` times among the same options."""
        peak = logs.max()
        if self.key is None:
            places = jnp.arange(len(logs), dtype="int32")  # far quicker than `argmax` on the CPU
            return Choice(peak, jnp.where(logs == peak, places, len(logs) - 1).min(keepdims=True))
        weights = jnp.exp(logs - finite_part(peak))
        # Rounding must not leave an option of weight 0 a step of its own.
        totals = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))
        marks = (1 - jax.random.uniform(self.key, (self.draws,), logs.dtype)) * totals[-1]
        return Choice(log_sum_exp(logs), jnp.searchsorted(totals, marks).astype("int32"))

    def either(self, old: Choice, new: Choice) -> Choice:
        """Merge the choices among two sets of states."""
        totals = jnp.stack([old.total, new.total])
        is_new = self.pick(jnp.tile(totals[:, None], self.draws))[:, None] == 1
        return Choice(self.total(totals), jnp.where(is_new, new.states, old.states))
