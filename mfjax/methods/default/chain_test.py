"""Test an approximation against a few short chains.

They are far too few to give the marginals. But the product of two independent estimates of a
variable's error has that error's square as its mean, and there are many variables to average over.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Scalar, varying_alike
from mfjax.interactions.system import System
from mfjax.methods.gibbs.annealing import Path
from mfjax.methods.gibbs.chains import Chains
from mfjax.methods.gibbs.tempering import COLD
from mfjax.variables.base import States

MEASUREMENTS, SETTLING, CHILLED_SWEEPS = 8, 4, 3  # the second in spaces between measurements


class Departure(NamedTuple):
    shared: Scalar  # the root mean square of the error that all the chains see
    lasting: Scalar  # the mean square of each chain's own that outlasts half of the measurements

    @property
    def error(self) -> Scalar:
        """Chains that stay apart may be in phases of any weight, so that counts in full."""
        return jnp.maximum(self.shared, 4 * self.lasting)


def chain_count(size: int) -> int:
    """The noise falls with the root of the variables."""
    return 2 ** int(np.clip(np.round(np.log2(200 / size**0.5)), 2 if size < 2**15 else 1, 6))


def from_anywhere(system: System, marginals: Float[Array, "n k"], spacing: int) -> Departure:
    """Chains start at random and are chilled, so that they fall into any order that there is."""
    path, key = _path(system), jax.random.key(0)
    states = path.start(key, chain_count(system.variables.size))
    return _departure(path, states, system.variables.mean_of(marginals), spacing, CHILLED_SWEEPS)


def from_within(system: System, marginals: Float[Array, "chains n k"], spacing: int) -> Departure:
    """Each chain starts from the marginals that it is compared with."""
    variables = system.variables
    noise = variables.noise(jax.random.key(0), len(marginals), marginals.dtype)
    states = variables.draw(noise, jax.vmap(variables.field_of)(marginals))
    return _departure(_path(system), states, jax.vmap(variables.mean_of)(marginals), spacing, 0)


def _path(system: System) -> Path:
    return Path(system, jnp.zeros_like(system.h), jnp.zeros_like(system.h[0]))


def _departure(path: Path, states: States, means: Array, spacing: int, chilled: int) -> Departure:
    variables, chains = path.system.variables, Chains(path.system)

    def step(carry: tuple[States, Array], inputs: tuple) -> tuple[tuple, None]:
        (states, halves), (key, beta, sweeps, half) = carry, inputs
        states = path.sweep(key, states, beta, sweeps)

        def measured() -> Array:
            return halves.at[half].add(chains.conditional_means(states))

        return (states, lax.cond(half >= 0, measured, lambda: halves)), None

    schedule = (
        jax.random.split(jax.random.key(1), 2 + MEASUREMENTS),
        np.array([COLD] + [1] * (1 + MEASUREMENTS), states.dtype),
        np.array([chilled, SETTLING * spacing] + [spacing] * MEASUREMENTS, np.int32),
        np.repeat(np.array([-1, 0, 1], np.int32), [2, MEASUREMENTS // 2, MEASUREMENTS // 2]),
    )
    first = varying_alike((states, jnp.zeros_like(states, shape=(2, *states.shape))))
    errors = lax.scan(step, first, schedule)[0][1] / (MEASUREMENTS // 2) - means
    # A spin's mean moves twice as far as its probabilities.
    shares = 1 / variables.state_counts[variables.owner] / variables.size
    shares = (shares / (2 if len(shares) == variables.size else 1)).astype(errors.dtype)
    own, count = errors.mean(axis=0), len(states)
    pairs = (own.sum(axis=0) ** 2 - jnp.sum(own**2, axis=0)) / (count * (count - 1))
    lasting = jnp.sum(errors[0] * errors[1] * shares) / count
    return Departure(jnp.sqrt(jnp.maximum(jnp.sum(pairs * shares), 0)), lasting)
