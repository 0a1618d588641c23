"""An upper bound on the log-weight, from the dual of its linear relaxation.

Messages move weight between factors and variables, and whatever they are, the sum of everyone's own
maximum is a bound. The step is that of MPLP around each variable (Globerson and Jaakkola, 2007).
Taken everywhere at once and divided by the arity, it never raises the bound. For speed the divisor
stops at 4 and momentum is added, which is dropped whenever the bound rises.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mfjax.arrays import Scalar, Vector, finite_part, select, varying_alike
from mfjax.interactions.base import Interaction
from mfjax.interactions.messages import MAX_PRODUCT
from mfjax.interactions.system import System
from mfjax.methods.bethe import Network
from mfjax.variables.base import Values

MAX_STEPS, PATIENCE = 1000, 10
MAX_ENTRIES = 2**33  # that all the steps may pass over
PROGRESS = 1e-5  # of a step, as a share of all so far


class Dual(NamedTuple):
    bound: Scalar
    rounding: Scalar
    guess: Values


class _Descent(NamedTuple):
    messages: Vector
    before: Vector
    alive: Vector  # 0, or -inf for a state that is ruled out
    last: Scalar
    best: Dual
    first: Scalar
    streak: Int[Array, ""]
    stalls: Int[Array, ""]
    steps: Int[Array, ""]


def dual_entries(couplings: Interaction) -> int:
    return 8 * couplings.message_count + couplings.message_entries


def solve_dual(original: System) -> Dual:
    network = Network(original, semiring=MAX_PRODUCT)
    rule, variables, h = network.rule, network.variables, network.system.h
    couplings, dtype = original.couplings, h.dtype
    each = lax.optimization_barrier(rule.spread(jnp.ones_like(h)))
    share = 1 / (
        1 + rule.collect(each) - rule.collect(rule.zero)
    )  # of a variable, and of each factor
    most = min(MAX_STEPS, max(3 * PATIENCE, MAX_ENTRIES // (1 + dual_entries(couplings))))

    def step(old: _Descent) -> _Descent:
        momentum = (old.streak / (old.streak + 3)).astype(dtype)
        messages = old.messages + momentum * (old.messages - old.before)
        sent = network.send(messages, old.alive)
        field = network.field(sent)
        alive = jnp.where(field == -jnp.inf, field, old.alive)
        target = finite_part(sent) - rule.spread(variables.where_free(finite_part(field) * share))
        moved = messages + (target - messages) / max(2, min(4, couplings.arity))

        own = h + rule.collect(moved)
        own *= variables.draw(0 * h[None], (own + alive)[None])[0]
        peaks, guess = rule.peaks(moved, alive), variables.draw(0 * h[None], field[None])[0]
        rounding = 4 * jnp.finfo(dtype).eps * (jnp.abs(own).sum() + jnp.abs(finite_part(peaks)))
        found = Dual(own.sum() + peaks, rounding, variables.values_of(guess))
        first = jnp.where(old.steps == 0, found.bound, old.first)
        gained = old.best.bound - found.bound > rounding + PROGRESS * (first - found.bound)
        return _Descent(
            moved,
            old.messages,
            alive,
            found.bound,
            select(found.bound <= old.best.bound, found, old.best),
            first,
            (old.streak + 1) * (found.bound <= old.last),
            (old.stalls + 1) * ~gained,
            old.steps + 1,
        )

    zero, far = jnp.int32(0), jnp.array(jnp.inf, dtype)
    nothing = Dual(far, 0 * h[0], jnp.zeros(variables.size, dtype))
    alive = jnp.where(network.field(rule.zero) == -jnp.inf, -far, 0)
    start = varying_alike(
        _Descent(rule.zero, rule.zero, alive, far, nothing, far, zero, zero, zero)
    )
    best = lax.while_loop(lambda d: (d.steps < most) & (d.stalls < PATIENCE), step, start).best
    guess = original.variables.coded(variables.numbered(best.guess))
    return Dual(jnp.where(variables.is_contradictory(), -far, best.bound), best.rounding, guess)
