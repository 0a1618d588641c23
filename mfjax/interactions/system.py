"""What every model lowers to, and all that a method sees of it."""

from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from mfjax.arrays import Flag, Scalar, Vector, inner, matmul
from mfjax.interactions.base import Interaction, Scores
from mfjax.pytree import Module
from mfjax.variables.base import States, Values, Variables

HARD_PENALTY = 1e4  # for meeting a zero of a table, which is then never done


class System(Module):
    """One member of a batch, as methods see it: ln (Z p(x)) = h·x + couplings.energy(x) + constant.

    Args:
        variables (Variables): `Spins` or `Categorical`.
        h (Array): The fields: one for each spin, or for each state of each variable.
        couplings (Interaction): The terms that join variables.
        constant (Array): Methods leave it out, since it would round the rest away.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(model.lower().energy(np.ones(2))), 3)
        0.7
    """

    variables: Variables
    h: Vector
    couplings: Interaction
    constant: Scalar | int = 0

    def given(self, evidence: Values | None = None, tilt: Vector | None = None) -> Self:
        """Add `tilt` to the fields, and move the evidence and their -inf into the variables."""
        variables, h = self.variables.given(self.h if tilt is None else self.h + tilt, evidence)
        return self.replace(variables=variables, h=h)

    def tabulated(self) -> "System":
        """Return the same distribution, with categorical variables and a table for each factor."""
        tables = self.couplings.tabulated()
        h = tables.h + tables.variables.mean_of(self.variables.log_table(self.h))
        return tables.replace(h=h + tables.constant / self.variables.size, constant=0).given()

    def uncoupled_log_z(self, field: Vector, mean: Vector) -> Scalar:
        return self.variables.entropy(field, mean) + inner(self.h, mean)

    def is_possible(self, state: Vector) -> Flag:
        return self.variables.is_possible(state) & (self.couplings.zeros_met(state) == 0)

    def energy(self, mean: Vector) -> Scalar:
        return inner(self.h, mean) + self.couplings.energy(mean)

    def log_weight(self, state: Vector) -> Scalar:
        return jnp.where(self.is_possible(state), self.energy(state), -jnp.inf)

    def scores(self, states: States) -> Scores:
        energies, zeros = self.couplings.scores(states)
        return Scores(energies + matmul(states, self.h), zeros)

    def fields(
        self, states: States, beta: float | Scalar = 1, penalty: float | Scalar = HARD_PENALTY
    ) -> States:
        """Return the field on each variable given the others, with the couplings times `beta`."""
        return self.h + jax.vmap(jax.grad(partial(self.softened, beta, penalty)))(states)

    def softened(self, beta: float | Scalar, penalty: float | Scalar, state: Vector) -> Scalar:
        energy = beta * self.couplings.energy(state)
        return (
            energy - penalty * self.couplings.zeros_met(state)
            if self.couplings.may_forbid
            else energy
        )

    def independent(self, key: Key[Array, ""], count: int) -> States:
        """Draw from the model without its couplings."""
        return self.variables.draw(self.variables.noise(key, count, self.h.dtype), self.h)

    def completed(self, key: Key[Array, ""], rows: Float[Array, "chains n"]) -> States:
        """Return states that follow `rows` where that is allowed, and are drawn elsewhere."""
        certain = jnp.finfo(rows.dtype).max / 2 * jnp.nan_to_num(self.states_of(rows))
        return self.variables.draw(
            self.variables.noise(key, len(rows), rows.dtype), self.h + certain
        )

    def states_of(self, rows: Float[Array, "chains n"]) -> States:
        return jax.vmap(self.variables.state_of)(rows)

    def rows_of(self, states: States) -> Float[Array, "chains n"]:
        return jax.vmap(self.variables.values_of)(states)
