"""Move a pairwise model until its own samples have the data's moments.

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
from mfjax.learning.coordinates import Frame, Moments, Pairwise
from mfjax.learning.likelihood import Rows
from mfjax.learning.statistics import layout_of
from mfjax.methods.gibbs.chains import Chains
from mfjax.models.problem import Problem

CHAINS = 1000
SETTLING_SWEEPS, MEASURED_SWEEPS, SPACING = 250, 250, 5


@partial(jax.jit, static_argnums=0)
def match(
    l1: bool, key: Array, model: Any, rows: Rows, data: Moments, penalty: Any, rate: Any, steps: Any
) -> Pairwise:
    """Follow the penalised likelihood's gradient, at a rate that falls to 0."""
    frame, layout = Frame.of(data, 0 if l1 else penalty), layout_of(model)
    # The curvature along a pair of axes is about the product of their strengths.
    strengths = jnp.maximum(frame.strengths, 1)
    free = ~layout.own & ((model.w != 0) if l1 else True)
    scales = jnp.outer(frame.scale, frame.scale)

    def step(index: Array, carry: tuple[Pairwise, Rows]) -> tuple[Pairwise, Rows]:
        model, rows = carry
        rows = Chains(Problem(model)).run_rows(jax.random.fold_in(key, index), rows, 1)
        own, w = Moments.of(layout.of_rows(rows) - data.mean, _even(rows)), layout.flat(model)[1]
        pull = penalty * (jnp.sign(w) if l1 else w)
        pairs = frame.to_axes(free * layout.between(data.covariance - own.products - pull) / scales)
        pairs = free * frame.from_axes(pairs / jnp.outer(strengths, strengths))
        fields = matmul(frame.axes, matmul(-own.mean / frame.scale, frame.axes) / strengths)
        length = (rate * (1 - index / steps)).astype(pairs.dtype)
        return frame.moved(model, (length * fields, length * pairs)), rows

    return lax.fori_loop(0, steps, step, (model, rows))[0]


@jax.jit
def sampled_moments(key: Array, model: Pairwise, rows: Rows) -> Moments:
    """Let chains that start at the data go where they will, and measure them there."""
    chains, layout = Chains(Problem(model)), layout_of(model)
    settling, count = SETTLING_SWEEPS // SPACING, MEASURED_SWEEPS // SPACING

    def measure(index: Array, carry: tuple[Moments, Rows]) -> tuple[Moments, Rows]:
        rows = chains.run_rows(jax.random.fold_in(key, index), carry[1], SPACING)
        shares = _even(rows) * (index >= settling) / count
        return jax.tree.map(jnp.add, carry[0], Moments.of(layout.of_rows(rows), shares)), rows

    nothing = Moments(*map(jnp.zeros_like, layout.flat(model)))
    return lax.fori_loop(0, settling + count, measure, (nothing, rows))[0]


def _even(rows: Rows) -> Float[Array, " chains"]:
    return jnp.full(len(rows), 1 / len(rows), rows.dtype)
