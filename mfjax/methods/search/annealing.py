"""Simulated annealing of a population, on a schedule that it measures for itself.

A quick pilot cools over many orders of magnitude, and notes how the log-weight rises and how
much it fluctuates. The real run starts where most of the rise is done, and goes on in equal steps
of thermodynamic length, so that its sweeps fall where the fluctuations are, on any scale.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Key

from mfjax.arrays import Scalar, Vector, select, varying_alike
from mfjax.interactions.sweeps import Step
from mfjax.interactions.system import HARD_PENALTY, System
from mfjax.variables.base import States

STAGES, QUENCHES = 32, 2  # temperatures of a run, and how many of them are as good as 0
PILOT = np.geomspace(0.3, 1e5, STAGES - QUENCHES)  # β, in units of one variable's share
COLDEST, PILOT_SWEEPS, QUENCH_SWEEPS = 1e8, 2, 4
RISEN = 0.75  # the share of the pilot's rise from which the real run starts
PENALTY = 2.0  # for a zero, in the same units
CULLED = 3 / 16  # of the chains, at each stage of the real run


class Best(NamedTuple):
    state: Vector
    log_weight: Scalar


class _Population(NamedTuple):
    states: States
    scores: Float[Array, " chains"]  # log-weights, with a penalty for each zero
    best: Best


def annealed(
    system: System, key: Key[Array, ""], guesses: States, chains: int, sweeps: int
) -> Best:
    """Return the best state that is met. The `guesses` join for the last, greedy sweeps."""
    start_key, key = jax.random.split(key)
    start = system.replace(h=0 * system.h).independent(start_key, chains)
    deviation = system.scores(start)[0].std() / np.sqrt(system.variables.size).item()
    unit = jnp.where(deviation > 0, deviation, 1)
    pilot, quench = jnp.asarray(PILOT, unit.dtype), np.full(QUENCHES, COLDEST, unit.dtype)

    def run(carry: tuple[_Population, Array], phase: tuple) -> tuple[tuple, None]:
        (old, betas), (key, sweeps, culled) = carry, phase

        def stage(old: _Population, inputs: tuple) -> tuple[_Population, tuple]:
            number, beta = inputs
            order = jnp.argsort(old.scores)
            order = jnp.where(jnp.arange(chains) < culled, order[::-1], order)
            states = old.states[order]
            states = select(number == len(betas), states.at[: len(guesses)].set(guesses), states)
            count = jnp.where(number < len(betas), sweeps, QUENCH_SWEEPS)
            step = Step(
                jax.random.fold_in(key, number), beta / unit, PENALTY * beta, None, count, True
            )
            new = _swept(system, states, step, old.best, unit)
            # Each variable that moves adds about 1 to the heat capacity, unless it moves for free.
            change = jnp.median(jnp.abs(new.scores - old.scores[order]))
            change = jax.nn.relu(change - 4 * jnp.finfo(unit.dtype).eps * jnp.abs(new.scores[0]))
            moved = jnp.abs(new.states - states).sum() / (2 * chains)
            return new, (new.scores.mean(), jnp.minimum(step.beta * change, jnp.sqrt(moved)))

        stages = np.arange(STAGES), jnp.append(betas, quench)
        new, (means, sizes) = lax.scan(stage, old._replace(states=start), stages)
        return (new, _schedule(pilot, means[: len(pilot)], sizes[: len(pilot)])), None

    nothing = _Population(start, 0 * start[:, 0], Best(start[0], jnp.full_like(unit, -jnp.inf)))
    counts, culls = np.array([PILOT_SWEEPS, -(-sweeps // STAGES)]), np.array([0, chains * CULLED])
    phases = jax.random.split(key), counts, culls
    return lax.scan(run, varying_alike((nothing, pilot)), phases)[0][0].best


def quenched(system: System, guess: Vector) -> Best:
    """Change one variable at a time while that gains."""
    unit = 1 + jnp.abs(system.scores(guess[None])[0][0]) / system.variables.size
    step = Step(jax.random.key(0), COLDEST / unit, COLDEST * HARD_PENALTY, None, 4 * QUENCH_SWEEPS)
    return _swept(system, guess[None], step, Best(guess, jnp.full_like(unit, -jnp.inf)), unit).best


def _swept(system: System, states: States, step: Step, best: Best, unit: Scalar) -> _Population:
    penalty = step.penalty * jnp.where(step.beta * unit > PILOT[-1], HARD_PENALTY, 1)
    tempered = system.replace(h=step.beta * system.h)
    states = system.couplings.sweep(tempered, states, step._replace(penalty=penalty))
    energies, zeros = system.scores(states)
    log_weights = jnp.where(zeros == 0, energies, -jnp.inf)
    found = Best(states[log_weights.argmax()], log_weights.max())
    best = select(found.log_weight > best.log_weight, found, best)
    return _Population(states, energies - PENALTY * unit * zeros, best)


def _schedule(betas: Array, means: Array, fluctuations: Array) -> Float[Array, " stages"]:
    risen = (means - means[0]) >= RISEN * (means.max() - means[0])
    lengths = jnp.cumsum(jnp.where(jnp.cumsum(risen) > 0, fluctuations, 0))
    marks = lengths[-1] * jnp.linspace(0.001, 0.99, len(betas), dtype=betas.dtype)
    return jnp.exp(jnp.interp(marks, lengths, jnp.log(betas)))
