"""Population annealing: cool chains from independent variables, and resample them by their weights.

Islands of chains never meet, so each is an estimate of its own, with an unbiased Z.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Key

from mfjax.arrays import Scalar, Vector, finite_part, matmul, take, varying_alike
from mfjax.interactions.sweeps import Step
from mfjax.interactions.system import System
from mfjax.methods.gibbs.chains import Count, systematic_choice
from mfjax.solve.loop import anywhere
from mfjax.variables.base import States

ISLANDS = 8
RUNGS = 64  # of a ladder, between which it is interpolated
STEP_SWEEPS = 2
FEWEST_EFFECTIVE = 0.7  # the share of an island under which it is resampled
PENALTY = 10.0  # for meeting a zero of a table, besides what the model's scale asks
EVENNESS = 0.2  # the share of a new ladder that is spaced like the old one

Ladder = Float[Array, " rungs+1"]  # inverse temperatures, from 0 to 1
Logs = Float[Array, "islands chains"]


class Path(NamedTuple):
    """At β, the log-weight is β times the system's and 1 - β times that of the fields `base`."""

    system: System
    base: Vector
    scale: Scalar  # the deviation of the log-weight among uniform states

    @classmethod
    def of(cls, system: System, key: Key[Array, ""]) -> Self:
        base = jnp.zeros_like(system.h)
        energies, _ = system.scores(system.replace(h=base).independent(key, 16))
        return cls(system, base, energies.std())

    @property
    def penalty(self) -> Scalar:
        return PENALTY + 4 * self.scale / self.system.variables.size**0.5

    def start(self, key: Key[Array, ""], count: int) -> States:
        return self.system.replace(h=self.base).independent(key, count)

    def sweep(self, key: Key[Array, ""], states: States, beta: Scalar, sweeps: Count) -> States:
        warm = self.system.replace(h=self.base + beta * (self.system.h - self.base))
        step = Step(key, beta, beta * self.penalty, None, sweeps)
        return warm.couplings.sweep(warm, states, step)

    def first_ladder(self) -> Ladder:
        """Step evenly while the chains are free, and by a constant factor once they are not."""
        scale = 1 + self.scale / self.system.variables.size**0.5
        marks = np.linspace(0, 1, RUNGS + 1, dtype=scale.dtype)
        return (jnp.sinh(marks * jnp.arcsinh(2 * scale)) / (2 * scale)).at[-1].set(1)


class Annealed(NamedTuple):
    states: States  # island by island
    log_z: Float[Array, " islands"]
    ladder: Ladder  # a better one, on which each step changes the weights about as much


class _Carry(NamedTuple):
    states: States
    logs: Logs
    aside: Scalar  # what all the logs share, which would round them
    lengths: Float[Array, " rungs"]


def annealed(
    path: Path, ladder: Ladder, key: Key[Array, ""], shape: tuple[int, int], sweeps: Count
) -> Annealed:
    """Anneal `shape` islands and chains. The last step, to the hard zeros, only resamples."""
    steps, (start_key, key) = jnp.maximum(sweeps // STEP_SWEEPS, 1), jax.random.split(key)
    marks, dtype = np.linspace(0, 1, RUNGS + 1, dtype=ladder.dtype), ladder.dtype

    def step(index: Array, old: _Carry) -> _Carry:
        sweep_key, choice_key = jax.random.split(jax.random.fold_in(key, index))
        before, beta = jnp.interp(((index + np.arange(2)) / steps).astype(dtype), marks, ladder)
        energies, zeros = path.system.scores(old.states)
        slopes = energies - matmul(old.states, path.base) - path.penalty * zeros
        gains, is_last = (beta - before) * slopes.reshape(shape), index == steps
        logs = old.logs + (gains - gains.mean())
        logs = jnp.where(is_last & (zeros + 0 * slopes > 0).reshape(shape), -jnp.inf, logs)
        states, logs = _resampled(choice_key, old.states, logs, is_last)
        overlaps = jnp.clip(ladder[1:], before, beta) - jnp.clip(ladder[:-1], before, beta)
        states = path.sweep(sweep_key, states, beta, jnp.where(is_last, 0, STEP_SWEEPS))
        return _Carry(states, logs, old.aside + gains.mean(), old.lengths + overlaps * slopes.std())

    start, aside = (
        path.start(start_key, shape[0] * shape[1]),
        path.system.variables.log_normaliser(path.base),
    )
    first = _Carry(start, jnp.zeros(shape, dtype), aside, jnp.zeros(RUNGS, dtype))
    states, logs, aside, lengths = lax.fori_loop(0 * steps, steps + 1, step, varying_alike(first))
    lengths = finite_part(lengths / lengths.sum()) + EVENNESS / RUNGS
    reached = jnp.append(0, jnp.cumsum(lengths / lengths.sum()))
    return Annealed(states, aside + logs[:, 0], jnp.interp(marks, reached, ladder).at[-1].set(1))


def _resampled(key: Array, states: States, logs: Logs, is_forced: Array) -> tuple[States, Logs]:
    islands, count = logs.shape
    totals = jax.nn.logsumexp(logs, axis=1, keepdims=True)
    weights = jnp.exp(logs - finite_part(totals))
    is_due = is_forced | (FEWEST_EFFECTIVE * count * jnp.sum(weights**2, 1, keepdims=True) > 1)

    def chosen() -> States:
        own = jax.vmap(systematic_choice, (0, 0, None))(
            jax.random.split(key, islands), weights, count
        )
        own = jnp.where(is_due, own, np.arange(count)) + count * np.arange(islands)[:, None]
        return take(states, own.ravel())

    states = lax.cond(anywhere(is_due.any()), chosen, lambda: states)
    return states, jnp.where(is_due, totals - np.log(count).item(), logs)


def mixed_draws(key: Array, states: States, log_z: Float[Array, " islands"]) -> States:
    """Draw as many chains again, from each island by its share of Z, and in no order."""
    weights = jnp.repeat(jax.nn.softmax(log_z), len(states) // len(log_z))
    return take(states, jax.random.permutation(key, systematic_choice(key, weights, len(states))))


def island_shape(count: int) -> tuple[int, int]:
    islands = min(ISLANDS, count)
    return islands, -(-count // islands)


def cooled_draws(system: System, key: Key[Array, ""], count: int, sweeps: int) -> States:
    """Turn the couplings on in one pass, with no test."""
    path, (first, second) = Path(system, system.h, 0 * system.h[0]), jax.random.split(key)
    states, log_z, _ = annealed(path, path.first_ladder(), first, island_shape(count), sweeps)
    return mixed_draws(second, states, log_z)[:count]
