"""A model together with its evidence: what a method is asked to solve."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mfjax.arrays import first_true, is_traced


class Problem(NamedTuple):
    model: Any
    evidence: Float[Array, "*batch n"] | None = None
    plan: Any = None  # see `Model.plan`
    canonical: Bool[Array, ""] | None = None  # see `Model.is_canonical`
    tilt: Float[Array, "n ..."] | None = None  # added to the fields, to differentiate in them
    support: Bool[Array, " states"] | None = None  # the states that a method has kept to

    @property
    def ranks(self) -> Any:
        ranks = jax.tree.map(jnp.ndim, self)
        return ranks._replace(
            model=self.model.ranks, evidence=jax.tree.map(lambda _: 1, self.evidence)
        )

    def system(self) -> Any:
        return self.model.system(self)

    def tilted(self, tilt: Float[Array, "n ..."]) -> Self:
        return self._replace(tilt=tilt if self.tilt is None else self.tilt + tilt)

    def without_nan(self) -> Self:
        return self._replace(model=jax.tree.map(self._harmless, self.model), canonical=None)

    def has_nan(self) -> Bool[Array, ""]:
        leaves = jax.tree.leaves(self.model)
        return jnp.stack([jnp.any(self._harmless(leaf) != leaf) for leaf in leaves]).any()

    def _harmless(self, leaf: Array) -> Array:
        return jnp.where(self.model.is_meaningful(leaf), leaf, 0)

    def evidence_is_valid(self) -> Bool[Array, ""]:
        if self.evidence is None:
            return jnp.bool_(True)
        return jnp.all(_allowed(self.model, self.evidence))


def as_evidence(model: Any, evidence: Any) -> Any:
    """Check observations in the model's coding. Traced values are left to `evidence_is_valid`."""
    if evidence is None:
        return None
    if is_traced(evidence):
        evidence = jax.lax.stop_gradient(jnp.asarray(evidence, model.dtype))
    else:
        try:
            evidence = np.asarray(evidence, model.dtype)
        except (TypeError, ValueError):
            raise ValueError(
                "evidence must be an array with one number for each variable, "
                "and NaN where it is not observed."
            ) from None
    if evidence.shape[-2:] == model.mean_shape != (model.size,):
        evidence = evidence.reshape(*evidence.shape[:-2], model.size)
    if evidence.shape[-1:] != (model.size,):
        raise ValueError(
            f"evidence has shape {evidence.shape}, but the model has {model.size} variables. "
            "Give one value for each, with NaN where it is not observed."
        )
    if not is_traced(evidence) and not (allowed := _allowed(model, evidence)).all():
        place = first_true(~allowed)
        states = "-1 or +1" if model.CODING else f"0 to {model.state_counts[place[-1]] - 1}"
        raise ValueError(
            f"evidence{list(place)} is {evidence[place]:g}, but that variable's states are "
            f"{states}. Use NaN where a variable is not observed"
            + ("; for 0/1 data, pass 2 * x - 1." if model.CODING else ".")
        )
    return evidence


def _allowed(model: Any, evidence: Any) -> Any:
    missing = evidence != evidence
    if model.CODING:
        return missing | (evidence == model.CODING[0]) | (evidence == model.CODING[1])
    whole = evidence == evidence.round()
    return missing | whole & (evidence >= 0) & (evidence < model.state_counts)
