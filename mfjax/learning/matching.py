"""Move an Ising model until its own samples have the data's moments.

A model can predict each spin well from the others and still drift, left to itself, to states
unlike any in the data. Persistent chains find them, and the likelihood's gradient removes them.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import matmul
from mfjax.learning.coordinates import Frame, Moments, with_diagonal
from mfjax.methods.gibbs.chains import Chains, States
from mfjax.models.ising import Ising
from mfjax.models.problem import Problem

CHAINS = 1000
SETTLING_SWEEPS, MEASURED_SWEEPS, SPACING = 250, 250, 5


@partial(jax.jit, static_argnums=0)
def match(
    l1: bool,
    key: Array,
    model: Ising,
    states: States,
    data: Moments,
    penalty: Any,
    rate: Any,
    steps: Any,
) -> tuple[Ising, States]:
    """Follow the penalised likelihood's gradient, at a rate that falls to 0."""
    frame = Frame.of(data, 0 if l1 else penalty)
    # The curvature along a pair of axes is about the product of their strengths.
    strengths = jnp.maximum(frame.strengths, 1)
    free = with_diagonal((model.w != 0) if l1 else jnp.ones_like(model.w), 0)
    scales = jnp.outer(frame.scale, frame.scale)

    def step(index: Array, carry: tuple[Ising, States]) -> tuple[Ising, States]:
        model, states = carry
        states = Chains(Problem(model)).sweep(jax.random.fold_in(key, index), states)
        own = Moments.of(states - data.mean, _even(states))
        pull = penalty * (jnp.sign(model.w) if l1 else model.w)
        pairs = frame.to_axes(free * (data.covariance - own.products - pull) / scales)
        pairs = free * frame.from_axes(pairs / jnp.outer(strengths, strengths))
        fields = matmul(frame.axes, matmul(-own.mean / frame.scale, frame.axes) / strengths)
        length = (rate * (1 - index / steps)).astype(pairs.dtype)
        return frame.moved(model, (length * fields, length * pairs)), states

    return lax.fori_loop(0, steps, step, (model, states))


@jax.jit
def sampled_moments(key: Array, model: Ising, states: States) -> tuple[Moments, States]:
    """Let chains that start at the data go where they will, and measure them there."""
    chains, (settle_key, key) = Chains(Problem(model)), jax.random.split(key)
    count = MEASURED_SWEEPS // SPACING

    def measure(carry: tuple[Moments, States], key: Array) -> tuple[tuple[Moments, States], None]:
        states = chains.run(key, carry[1], SPACING)
        return (
            jax.tree.map(jnp.add, carry[0], Moments.of(states, _even(states) / count)),
            states,
        ), None

    start = (
        Moments(jnp.zeros_like(model.h), jnp.zeros_like(model.w)),
        chains.run(settle_key, states, SETTLING_SWEEPS),
    )
    return lax.scan(measure, start, jax.random.split(key, count))[0]


def _even(states: States) -> Float[Array, " chains"]:
    return jnp.full(len(states), 1 / len(states), states.dtype)
