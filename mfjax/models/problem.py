"""A model together with its evidence: what a method is asked to solve."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mfjax.arrays import Flag, Scalar, Vector, finite_part, first_true, is_sharded, is_traced
from mfjax.interactions.system import System
from mfjax.models.base import Model
from mfjax.naming import is_by_name
from mfjax.structure.base import WithArguments

Evidence = Float[Array, "*batch n"] | np.ndarray | None


class Problem(NamedTuple):
    model: Model
    evidence: Float[Array, "*batch n"] | None = None
    plans: dict[str, PyTree[Array]] | None = None  # the model's
    member: Int[Array, " *batch"] | None = None  # its place in the batch, for a random stream
    tilt: Vector | None = None  # added to the fields: to differentiate in them, or to forbid

    @property
    def ranks(self) -> "Problem":
        evidence, member = (
            None if leaf is None else rank for leaf, rank in [(self.evidence, 1), (self.member, 0)]
        )
        plans, tilt = (
            self.plans and self.model.plan_ranks(self.plans),
            jax.tree.map(jnp.ndim, self.tilt),
        )
        return Problem(self.model.ranks, evidence, plans, member, tilt)  # type: ignore[arg-type]

    def system(self) -> System:
        model = self.model
        if self.plans:
            model = model.unchecked(structure=WithArguments(model.structure, self.plans))
        return model.lower().given(self.evidence, self.tilt)

    def tilted(self, tilt: Vector) -> Self:
        return self._replace(tilt=tilt if self.tilt is None else self.tilt + tilt)

    def in_beta(self, function: Callable[["Problem"], Scalar]) -> tuple[Scalar, Scalar]:
        """Return a function of the problem, and its derivative in the inverse temperature."""
        one = jnp.ones((), self.model.dtype)
        change = jax.tree.map(finite_part, jax.jvp(self.model.tempered, (one,), (one,))[1])
        return jax.jvp(lambda model: function(self._replace(model=model)), (self.model,), (change,))

    def key(self, key: Array) -> Array:
        """Return this member's own stream of random numbers."""
        return jax.random.fold_in(key, 0 if self.member is None else self.member)

    def without_nan(self) -> Self:
        marks = self.model.meaningful()
        return self._replace(model=jax.tree.map(lambda m, x: jnp.where(m, x, 0), marks, self.model))

    def has_nan(self) -> Flag:
        marks = jax.tree.leaves(self.model.meaningful())
        # A reduction is slow to compile, so the many stacks of a factor graph share one.
        return ~jax.lax.optimization_barrier(
            jnp.hstack(list(map(jnp.ravel if len(marks) > 8 else jnp.all, marks)))
        ).all()

    def is_posed(self) -> Flag:
        """Check what methods do not see: that the evidence is valid, and the constant finite."""
        return self.evidence_is_valid() & jnp.isfinite(self.system().constant)

    def evidence_is_valid(self) -> Flag:
        return jnp.all(self.evidence is None or self.model.variables.admits(self.evidence))


def as_evidence(model: Model, values: Any, name: str = "evidence", size: int | None = None) -> Any:
    """Check states of the first `size` variables. Traced ones are left to `admits`."""
    if values is None:
        return None
    size = model.size if size is None else size
    if not isinstance(values, np.ndarray | jax.Array) and is_by_name(values, model.naming, size):
        values = model.naming.evidence(values, model.state_counts)[..., :size]
    if is_traced(values) or is_sharded(values):
        values = jax.lax.stop_gradient(jnp.asarray(values, model.dtype))
    else:
        try:
            values = np.asarray(values, model.dtype)
        except TypeError, ValueError:
            raise ValueError(
                f"{name} must be an array with one number for each variable, "
                "and NaN where it is not observed."
            ) from None
    if values.shape[-2:] == model.mean_shape != (model.size,):
        values = values.reshape(*values.shape[:-2], size)
    if values.shape[-1:] != (size,):
        raise ValueError(
            f"{name} has shape {values.shape}, but must cover {size} variables. "
            "Give one value for each, with NaN where it is not observed."
        )
    if not is_traced(values) and not (allowed := model.variables.admits(values)).all():
        place, spins = first_true(~np.asarray(allowed)), model.variables.coding == (-1, 1)
        states = "-1 or +1" if spins else f"0 to {model.state_counts[place[-1]] - 1}"
        raise ValueError(
            f"{name}{list(place)} is {np.asarray(values)[place]:g}, but that variable's states "
            f"are {states}. Use NaN where a variable is not observed"
            + ("; for 0/1 data, pass 2 * x - 1." if spins else ".")
        )
    return values
