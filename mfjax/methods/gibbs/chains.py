"""Many Markov chains at once."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from mfjax.interactions.sweeps import Held, Step
from mfjax.interactions.system import HARD_PENALTY, System
from mfjax.variables.base import States

COMPLETION_SWEEPS = 10  # that draw a row's missing values

Rows = Float[Array, "chains n"]
Count = int | Int[Array, ""]


class Chains:
    def __init__(self, system: System) -> None:
        self.system = system

    def run(self, key: Key[Array, ""], states: States, sweeps: Count, held: Held = None) -> States:
        """Update every variable that is not `held`, `sweeps` times."""
        step = Step(key, 1, HARD_PENALTY, held, sweeps)
        return self.system.couplings.sweep(self.system, states, step)

    def completed(self, key: Key[Array, ""], rows: Rows, sweeps: int) -> States:
        """Return states that follow `rows`, with each NaN drawn given the rest of its row."""
        start_key, key = jax.random.split(key)
        states = self.system.completed(start_key, rows)
        return self.run(key, states, sweeps, ~jnp.isnan(rows)) if sweeps else states

    def sweep_rows(self, key: Key[Array, ""], rows: Rows) -> Rows:
        """Sweep once, on states in the model's coding."""
        return self.system.rows_of(self.run(key, self.system.states_of(rows), 1))

    def conditional_means(self, states: States) -> States:
        """Return each variable's mean given the others, which is less noisy than its state."""
        return jax.vmap(self.system.variables.mean)(self.system.fields(states))

    def log_weights(self, states: States) -> Float[Array, " chains"]:
        energies, zeros = self.system.scores(states)
        return jnp.where(zeros == 0, energies, -jnp.inf)

    def possible(self, states: States) -> Bool[Array, " chains"]:
        return jax.vmap(self.system.is_possible)(states)


def systematic_choice(key: Array, weights: Float[Array, " items"], count: int) -> Array:
    """Choose indices as evenly as the weights allow: with even ones, each item is kept once."""
    totals = jnp.cumsum(weights)
    ends = jnp.ceil(totals / totals[-1] * count - jax.random.uniform(key, dtype=totals.dtype))
    return jnp.cumsum(jnp.zeros(count, "int32").at[ends[:-1].astype("int32")].add(1, mode="drop"))
