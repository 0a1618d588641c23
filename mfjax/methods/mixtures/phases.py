"""An ordered model has one solution for each of its phases, and the truth is their mixture."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mfjax.methods.base import Result, Start
from mfjax.methods.mixtures.base import Around, mixture, solve_from_each
from mfjax.methods.mixtures.hubs import hubs
from mfjax.models.base import Model
from mfjax.models.problem import Problem
from mfjax.solve.implicit import Stopping

MOST_PHASES = 32
FURTHEST_GROWTH = 128  # edges from the seed
COLD = 100.0  # the inverse temperature at which order grows
DOUBT = 0.1  # the probability that a start leaves to the other states
DISTINCT = 0.02  # the change of some probability that tells two solutions apart


@dataclass(frozen=True, repr=False, eq=False)
class Phases(Around):
    """Run `method` from its usual start and from each ordered state, and mix distinct solutions.

    On a ferromagnet with a weak field, this gives both directions their share.
    """

    @property
    def name(self) -> str:
        return f"{self.method.name}+phases"

    def runs(self, model: Model) -> int:
        return 1 + phase_count(model)

    def solve(self, problem: Problem, init: Start | None, stopping: Stopping) -> Result:
        starts = ordered_starts(problem, init)
        results, kept = solve_from_each(self.method, problem, starts, stopping)
        found = lax.stop_gradient(results.marginals)
        apart = max(DISTINCT, 10 * stopping.tol)
        same = jax.vmap(lambda one: ~(jnp.abs(found - one) > apart).any(axis=(1, 2)))(found)
        repeated = jnp.tril(same & kept, -1).any(axis=1)
        return mixture(results, kept & ~repeated, self, stopping.tol)


def phase_count(model: Model) -> int:
    return min(int(model.state_counts.max()), MOST_PHASES)


def ordered_starts(problem: Problem, init: Start | None) -> Float[Array, "runs n k"]:
    """Return the given start, and the order that grows from each state of a central variable."""
    problem = lax.stop_gradient(problem).without_nan()
    model, system, (seed,) = problem.model, problem.system(), hubs(problem, 1, steps=1)
    force, nothing = jax.grad(system.couplings.energy), jnp.zeros_like(system.h)
    background, even = force(system.mean(nothing)), system.marginals(nothing)
    steps = min(FURTHEST_GROWTH, model.size, 8 * model.size**2 // max(1, model.message_count()))

    def grown(state: Array) -> Float[Array, "n k"]:
        def grow(_: Array, field: Array) -> Array:
            return field + COLD * (force(system.mean(field)) - background)

        sure = jax.nn.one_hot(state, even.shape[1], dtype=model.dtype)
        field = system.field_of(even.at[seed].set(sure)) - system.field_of(even)
        found = system.marginals(lax.fori_loop(0, steps, grow, field))
        # What the order has not reached is taken to be ferromagnetic.
        reached = (jnp.abs(found - even) > DOUBT).any(axis=1, keepdims=True)
        return (1 - DOUBT) * jnp.where(reached, found, sure) + DOUBT * even

    usual = jnp.full_like(even, jnp.nan) if init is None else init.marginals
    return jnp.concatenate([usual[None], jax.vmap(grown)(jnp.arange(phase_count(model)))])
