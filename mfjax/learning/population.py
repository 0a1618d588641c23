"""Persistent chains that give each mode its weight.

Gibbs sampling cannot cross between distant modes, so its chains do not see a mode's weight drift,
and the gradient drives that on for ever. Population Monte Carlo does see it. States drawn near the
chains and near the data come from a known mixture, and can be resampled by importance weights.
That is done for as long as the chains are stuck and the weights are usable.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mfjax.arrays import einsum, finite_part, log_sum_exp, matmul, select, softplus
from mfjax.interactions.system import System
from mfjax.learning.sums import Rows
from mfjax.methods.gibbs.chains import systematic_choice
from mfjax.models.rbm import RBM
from mfjax.solve.loop import anywhere

LONGEST_PAUSE = 50  # in steps
CENTRES = 64  # of the mixture, from the data and from the chains each
FEWEST_EFFECTIVE, EFFECTIVE_SHARE = 3, 0.05  # of the samples, that must carry the weights
UNEVEN = 2.0  # the mean square of a weight over its neighbours' that is too much
PROBES, MIXING_STEPS, UNMIXED = 8, 8, 0.25


class Backoff(NamedTuple):
    """The pause before the next try doubles with each one in a row that was of no use."""

    left: Int[Array, ""]
    pause: Int[Array, ""]


class Population(NamedTuple):
    rows: Rows
    backoff: Backoff

    @classmethod
    def of(cls, rows: Rows) -> "Population":
        return cls(rows, Backoff(jnp.int32(0), jnp.int32(0)))


def rebalanced(key: Array, system: System, old: Population, data: Rows) -> Population:
    """Move chains between the modes, which rows of `data` mark, if that is due and helps."""
    variables, (mark_key, draw_key, choice_key) = system.variables, jax.random.split(key, 3)

    def resampled() -> tuple[Rows, Array]:
        count = min(CENTRES, len(old.rows), len(data))
        marks = jax.random.uniform(mark_key, (count,))
        rows = [x[(marks * len(x)).astype(jnp.int32)] for x in (data, old.rows)]
        fields = system.fields(system.states_of(jnp.vstack(rows)))
        each = -(-len(old.rows) // len(fields))
        noise = variables.noise(draw_key, each * len(fields), fields.dtype)
        drawn = variables.draw(noise, jnp.tile(fields, (each, 1)))
        components = (
            einsum("ks,js->kj", fields, drawn) - jax.vmap(variables.log_normaliser)(fields)[:, None]
        )
        target = jax.vmap(system.log_weight)(drawn)
        chosen, helps = _importance_choice(choice_key, components, target, len(old.rows))
        return system.rows_of(drawn[chosen]), helps

    return Population(*_when_due(old.backoff, resampled, old.rows))


def advanced_by_layers(
    key: Array, model: RBM, old: Population, odds: Float[Array, "rows hidden"]
) -> Population:
    """Take one step, given the hidden `odds` of some rows of data and then of the chains."""
    count, (key, draw_key, choice_key) = len(old.rows), jax.random.split(key, 3)
    noise, odds = _uniform(key, (count, model.size), odds.dtype), odds[-2 * count :]
    own = _drawn(noise[:, model.visible_size :], odds[-count:])

    def resampled() -> tuple[Array, Array]:
        near_data = odds[:-count]
        drawn = jnp.vstack(
            [_drawn(_uniform(draw_key, near_data.shape, odds.dtype), near_data), own]
        )
        components = einsum("kh,jh->kj", odds, drawn) - softplus(odds).sum(axis=1, keepdims=True)
        target = matmul(drawn, model.hidden_bias) + softplus(model.visible_odds(drawn)).sum(axis=1)
        chosen, helps = _importance_choice(choice_key, components, target, count)
        return drawn[chosen], helps

    hidden, backoff = _when_due(old.backoff, resampled, own)
    return Population(_drawn(noise[:, : model.visible_size], model.visible_odds(hidden)), backoff)


def _when_due(
    old: Backoff, resampled: Callable[[], tuple[Array, Array]], own: Array
) -> tuple[Array, Backoff]:
    due, waited = old.left <= 0, (own, old._replace(left=old.left - 1))

    def tried() -> tuple[Array, Backoff]:
        states, helps = resampled()
        pause = jnp.minimum(2 * old.pause + 1, LONGEST_PAUSE) * ~helps
        return select(due, (select(helps, states, own), Backoff(old.pause * ~helps, pause)), waited)

    return lax.cond(anywhere(due), tried, lambda: waited)


def _importance_choice(
    key: Array,
    components: Float[Array, "centres drawn"],
    target: Float[Array, " drawn"],
    count: int,
) -> tuple[Int[Array, " count"], Bool[Array, ""]]:
    """Resample draws from a mixture, all given as log-densities; and say whether that helps."""
    mixture = log_sum_exp(components)
    weights = jax.nn.softmax(target - mixture)
    usable = 1 / jnp.sum(weights**2) > max(FEWEST_EFFECTIVE, EFFECTIVE_SHARE * len(target))
    # Uneven weights among neighbours mean that the mixture has missed some of their mode.
    responsibility = jnp.exp(components - mixture)
    local = matmul(matmul(responsibility, weights) / responsibility.sum(axis=1), responsibility)
    usable &= jnp.sum(finite_part(weights**2 / local)) < UNEVEN
    # A random walk from each centre through its draw leaves probes uneven only if it is stuck.
    centres = len(components)
    walk = responsibility[:, :centres]
    probes = np.random.default_rng(0).normal(size=(PROBES, centres)).astype(walk.dtype)
    left = lax.fori_loop(0, MIXING_STEPS, lambda _, x: einsum("pk,kj->pj", x, walk), probes)
    stuck = left.var(axis=1).mean() * centres > UNMIXED
    return systematic_choice(key, finite_part(weights), count), usable & stuck


def _drawn(noise: Array, odds: Array) -> Array:
    return (noise < jax.nn.sigmoid(odds)).astype(odds.dtype)


def _uniform(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    # Random bits cost as much as the products, and a noisy gradient needs only 16 a unit.
    bits = jax.random.bits(key, (shape[0], -(-shape[1] // 2)), jnp.uint32)
    halves = jnp.concatenate([bits >> 16, bits & 0xFFFF], axis=1)[:, : shape[1]]
    return (halves.astype(dtype) + 0.5) / 2**16
