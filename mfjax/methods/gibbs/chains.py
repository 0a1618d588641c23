"""Many Markov chains at once."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Key

from mfjax.arrays import Scalar
from mfjax.interactions.sweeps import Held, Step
from mfjax.interactions.system import HARD_PENALTY, System
from mfjax.variables.base import States

SOFT_PENALTY = 10.0  # for meeting a zero of a table, at the end of the annealing
COMPLETION_SWEEPS = 10  # that draw a row's missing values

Rows = Float[Array, "chains n"]


class Chains:
    def __init__(self, system: System) -> None:
        self.system = system

    def sweep(
        self,
        key: Key[Array, ""],
        states: States,
        beta: float | Scalar = 1,
        penalty: float | Scalar = HARD_PENALTY,
        held: Held = None,
    ) -> States:
        """Update every variable once that is not `held`, with the couplings scaled by `beta`."""
        return self.system.couplings.sweep(self.system, states, Step(key, beta, penalty, held))

    def run(self, key: Key[Array, ""], states: States, sweeps: int, held: Held = None) -> States:
        step = Step(key, 1, HARD_PENALTY, held, sweeps)
        return self.system.couplings.sweep(self.system, states, step)

    def completed(self, key: Key[Array, ""], rows: Rows, sweeps: int) -> States:
        """Return states that follow `rows`, with each NaN drawn given the rest of its row."""
        start_key, key = jax.random.split(key)
        states = self.system.completed(start_key, rows)
        return self.run(key, states, sweeps, ~jnp.isnan(rows)) if sweeps else states

    def sweep_rows(self, key: Key[Array, ""], rows: Rows) -> Rows:
        """Like `sweep`, on states in the model's coding."""
        return self.system.rows_of(self.sweep(key, self.system.states_of(rows)))

    def annealed(
        self, key: Key[Array, ""], count: int, steps: int
    ) -> tuple[States, Float[Array, " chains"]]:
        """Turn the couplings on slowly. The mean of exp of the second result estimates Z."""
        system, (start_key, key) = self.system, jax.random.split(key)
        slope = jax.vmap(partial(system.softened, 1, SOFT_PENALTY))

        def step(index: Array, carry: tuple[States, Array]) -> tuple[States, Array]:
            states, energies = carry
            beta = ((index + 1) / steps).astype(states.dtype)
            moved = self.sweep(jax.random.fold_in(key, index), states, beta, beta * SOFT_PENALTY)
            return moved, energies + slope(states)

        start = system.independent(start_key, count)
        states, energies = lax.fori_loop(0, steps, step, (start, jnp.zeros_like(start[:, 0])))
        uncoupled = system.variables.log_normaliser(system.h)
        return states, jnp.where(self.possible(states), uncoupled + energies / steps, -jnp.inf)

    def possible(self, states: States) -> Bool[Array, " chains"]:
        return jax.vmap(self.system.is_possible)(states)
