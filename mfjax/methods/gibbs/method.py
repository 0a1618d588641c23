"""Gibbs sampling as a method."""

import dataclasses
import numbers
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mfjax.arrays import Flag, Scalar, Vector, matmul, or_nan
from mfjax.methods.base import (
    Method,
    Result,
    Seed,
    Start,
    as_key,
    as_seed,
    marginal_error,
    require_mean_field,
)
from mfjax.methods.gibbs.chains import Chains
from mfjax.methods.gibbs.tally import Tally
from mfjax.methods.gibbs.tempering import Tempered, stepped, tempered
from mfjax.models.base import Model, Outline
from mfjax.models.problem import Problem
from mfjax.solve.rules import custom_jvp
from mfjax.solve.solvers import Solver
from mfjax.variables.base import States

FEWEST_SWEEPS = 50
KEPT, KEPT_SWEEPS = 50, 4  # states of each chain that a derivative averages over, and their spacing


class Gibbs(Method):
    """Gibbs sampling, with population annealing for ln Z and cluster moves between modes.

    The result has converged if the chains have mixed, and its residual is its `error`. `tol` and
    `max_steps` play no part.

    Args:
        seed (int | Array): A whole number or a JAX key. Each member of a batch gets its own stream.
        chains (int): How many run side by side.
        sweeps (int): Each chain takes twice this many at most.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.Gibbs(seed=1)).log_z), 1)
        1.5
    """

    IS_RANDOM = True
    ITERATES = False
    REMEDY = "give Gibbs more sweeps"

    seed: Seed = 0
    chains: int = 512
    sweeps: int = 1000
    goal: float = dataclasses.field(default=0, init=False)  # the error at which it may stop

    def __post_init__(self) -> None:
        whole = all(isinstance(count, numbers.Integral) for count in (self.chains, self.sweeps))
        if not whole or self.chains < 2 or not FEWEST_SWEEPS <= self.sweeps < 2**28:
            raise ValueError(
                f"{self} needs whole numbers: 2 chains or more, and {FEWEST_SWEEPS} sweeps or more."
            )
        vars(self).update(seed=as_seed(self.seed), chains=int(self.chains), sweeps=int(self.sweeps))

    def check(self, outline: Outline) -> None:
        require_mean_field(outline)
        outline.couplings.require_listed()

    def work(self, model: Model) -> float:
        return 2 * self.sweeps * self.chains * model.outline.couplings.sweep_work

    def entries(self, outline: Outline) -> int:
        own = 4 * outline.couplings.series_entries(1)
        return self.chains * (KEPT // 8 * super().entries(outline) + own)

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        clean, (key, kept_key) = (
            problem.without_nan(),
            jax.random.split(problem.key(as_key(self.seed))),
        )
        system = lax.stop_gradient(clean).system()
        variables, counts = system.variables, system.variables.state_counts

        def is_enough(tally: Tally) -> Flag:
            """To judge the marginals of `init`, the error need only be well under theirs."""
            judged = 0 if init is None else marginal_error(tally.marginals, init.marginals, counts)
            return (self.goal > 0) & (
                tally.error(counts) <= jnp.maximum(self.goal, jnp.minimum(judged / 3, 0.01))
            )

        visible = problem.model.visible_size
        found = tempered(system, key, self.chains, 2 * self.sweeps, visible, is_enough)
        tally, (d_log_z, d_mean, d_energy) = found.tally, _changes(clean, found, kept_key)
        marginals = tally.marginals + jax.jvp(variables.marginals_of, (d_mean,), (d_mean,))[1]
        log_z = jnp.where(variables.is_contradictory(), -jnp.inf, tally.log_z)
        log_z = or_nan(~problem.has_nan(), log_z + d_log_z)
        error = jnp.where(jnp.isfinite(log_z), tally.error(counts), jnp.inf)
        return Result(
            variables.expected_value(marginals),
            marginals,
            log_z,
            found.has_mixed(counts) & jnp.isfinite(log_z),
            found.sweeps,
            jnp.where(variables.is_contradictory(), 0, error),
            entropy=jnp.maximum(tally.log_z - tally.energies[0], 0) + d_log_z - d_energy,
            error=error,
            log_z_error=tally.log_z_error,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.seed}, {self.chains}, {self.sweeps})"


@custom_jvp
def _changes(problem: Problem, found: Tempered, key: Array) -> tuple[Scalar, Vector, Scalar]:
    """Return zeros, with the derivatives of ln Z, of the means and of the mean log-weight."""
    zeros = jnp.zeros_like(problem.system().h)
    return zeros[0], zeros, zeros[0]


@_changes.defjvp
def _changes_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (problem, found, key), chains = primals, Chains(lax.stop_gradient(primals[0]).system())

    def keep(states: States, key: Array) -> tuple[States, States]:
        return (stepped(chains, found.domains, key, states, KEPT_SWEEPS),) * 2

    _, kept = lax.scan(keep, lax.stop_gradient(found.states), jax.random.split(key, KEPT))
    return _changes(*primals), jax.jvp(partial(_reweighted, kept), (problem,), tangents[:1])[1]


def _reweighted(kept: Array, problem: Problem) -> tuple[Scalar, Vector, Scalar]:
    """Average with weights that are 1 here, but whose derivatives are those of the distribution."""
    energies = lax.map(jax.checkpoint(jax.vmap(problem.system().energy)), kept).ravel()
    weights = jnp.exp(energies - lax.stop_gradient(energies))
    probs = weights / weights.sum()
    energies -= lax.stop_gradient(energies.mean())
    return (
        jnp.log(weights.mean()),
        matmul(probs, kept.reshape(len(probs), -1)),
        matmul(probs, energies),
    )
