"""The sampler: passes that anneal and then measure, and grow longer while that pays."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from mfjax.arrays import Flag, Vector, finite_part, select, varying_alike
from mfjax.interactions.system import System
from mfjax.methods.gibbs.annealing import Ladder, Path, annealed, island_shape, mixed_draws
from mfjax.methods.gibbs.chains import Chains, Count
from mfjax.methods.gibbs.domains import Domains
from mfjax.methods.gibbs.tally import Islands, Tally, expected_error
from mfjax.variables.base import States

ROUNDS = 8  # of measurement, before and after the domains are known
FIRST_SWEEPS = 64  # of annealing
SPREAD = 0.35  # of the islands' ln Z, past which a longer pass does more than another one
LARGEST_ERROR = 0.02
# Of ln Z. Past the first, a few islands hold the weight, and the next may outweigh them all.
LARGEST_LOG_Z_ERROR, LARGEST_FOR_EACH_VARIABLE = 0.5, 3e-3
SCOUTS, COLD, CHILLED_SWEEPS = 32, 4.0, 10
LEEWAY = 0.01  # the probability that the base rates leave to the other states


class Tempered(NamedTuple):
    tally: Tally
    states: States  # a draw from all the passes
    domains: Domains
    sweeps: Int[Array, ""]
    is_sound: Bool[Array, ""]  # in all but the error of the marginals

    def has_mixed(self, counts: np.ndarray, largest_error: float = LARGEST_ERROR) -> Flag:
        """Few chains may be further apart, by as much as four independent draws of each would."""
        probs, draws = self.tally.marginals, self.tally.islands * island_shape(len(self.states))[1]
        noise = expected_error(probs * (1 - probs) / (4 * draws), counts)
        return self.is_sound & (self.tally.error(counts) <= jnp.maximum(largest_error, noise))


class _Passes(NamedTuple):
    tally: Tally
    states: States
    domains: Domains
    ladder: Ladder
    base: Vector
    length: Int[Array, ""]  # of the next one, in sweeps of annealing
    is_fresh: Bool[Array, ""]  # if so, the next one replaces the tally
    spent: Int[Array, ""]
    drifts: Bool[Array, ""]  # the last one's chains went on to far more weight than annealing found


def tempered(
    system: System,
    key: Key[Array, ""],
    count: int,
    sweeps: int,
    visible: int,
    is_enough: Callable[[Tally], Flag | bool] = lambda _: False,
) -> Tempered:
    """Run about `count` chains for at most `sweeps`. Variables past `visible` are hidden."""
    variables, (path_key, scout_key, key) = system.variables, jax.random.split(key, 3)
    path, shape = Path.of(system, path_key), island_shape(count)

    def advance(old: _Passes) -> _Passes:
        anneal_key, stay_key, draw_key, mix_key = jax.random.split(
            jax.random.fold_in(key, old.spent), 4
        )
        states, log_z, ladder = annealed(
            path._replace(base=old.base), old.ladder, anneal_key, shape, old.length
        )
        before = Chains(system).log_weights(states)
        states, domains, means, energies = _measured(Chains(system), stay_key, states, old.length)
        drifts = energies[-1].mean() > _above(before.mean(), before.var(), 3)
        marginals = jax.vmap(variables.marginals_of)(means.reshape(*shape, -1).mean(axis=1))
        energies = energies.reshape(len(energies), *shape)
        moments = jnp.stack([energies.mean((0, 2)), energies.var((0, 2))], axis=1)
        own = Tally.of(Islands(log_z, marginals, moments))
        tally = select(old.is_fresh | ~jnp.isfinite(old.tally.total), own, old.tally.merged(own))
        is_new = jax.random.uniform(mix_key, (len(states), 1)) < jnp.exp(own.total - tally.total)
        states = jnp.where(is_new, mixed_draws(draw_key, states, log_z), old.states)

        spent, base = old.spent + _cost(old.length), old.base
        length = _next_length(old.length, tally, sweeps - spent, shape[0])
        if visible < variables.size:
            rates = (1 - LEEWAY) * tally.marginals + LEEWAY / marginals.shape[-1]
            base = jnp.where(variables.owner < visible, finite_part(variables.field_of(rates)), 0)
        is_fresh = length > old.length
        return _Passes(tally, states, domains, ladder, base, length, is_fresh, spent, drifts)

    def is_running(passes: _Passes) -> Flag:
        fits = passes.spent + _cost(passes.length) <= sweeps
        is_wanted = passes.is_fresh | jnp.logical_not(is_enough(passes.tally))
        return (passes.spent == 0) | fits & is_wanted

    last = lax.while_loop(is_running, advance, varying_alike(_no_passes(path, shape, sweeps)))
    largest = max(LARGEST_LOG_Z_ERROR, LARGEST_FOR_EACH_VARIABLE * variables.size)
    is_sound = (last.tally.log_z_error <= largest) & ~last.drifts
    is_sound &= _comes_back(path, scout_key, last.states[:SCOUTS], last.tally, last.length)
    return Tempered(last.tally, last.states, last.domains, last.spent, is_sound)


def _no_passes(path: Path, shape: tuple[int, int], sweeps: int) -> _Passes:
    variables, zeros = path.system.variables, jnp.zeros_like(path.base)
    nothing = Islands(zeros[:1], variables.marginals_of(zeros)[None], jnp.tile(zeros[0], (1, 2)))
    return _Passes(
        tally=Tally.of(nothing),
        states=jnp.tile(zeros, (shape[0] * shape[1], 1)),
        domains=Domains.none(variables.size, zeros.dtype),
        ladder=path.first_ladder(),
        base=path.base,
        length=jnp.int32(min(FIRST_SWEEPS, -(-sweeps // 6))),
        is_fresh=jnp.bool_(True),
        spent=jnp.int32(0),
        drifts=jnp.bool_(False),
    )


def _round_sweeps(length: Count) -> Array:
    return jnp.maximum(1, length // (4 * ROUNDS))


def _cost(length: Count) -> Array:
    return length + 2 * ROUNDS * _round_sweeps(length)


def _next_length(length: Array, tally: Tally, left: Array, islands: int) -> Array:
    """Lengthen the passes if the islands' Z's are far apart, and the sweeps that are left allow."""
    longest = left * 2 // 3
    wanted = length * jnp.clip(1.5 * (tally.spread / SPREAD) ** 2, 2, 1e3)
    wanted = jnp.where(
        wanted > longest / 2, longest, jnp.minimum(wanted, 8 * length).astype(length.dtype)
    )
    pays = (tally.spread > SPREAD) & (longest >= length * jnp.maximum(2, tally.islands // islands))
    return jnp.where(pays, wanted, length)


def _measured(
    chains: Chains, key: Array, states: States, length: Count
) -> tuple[States, Domains, States, Float[Array, "rounds chains"]]:
    """Return the last states, the domains, each chain's means, and log-weights along the way."""
    variables, sweeps = chains.system.variables, _round_sweeps(length)

    def half(carry: tuple[States, Domains], key: Array) -> tuple[tuple, tuple]:
        def measure(old: tuple[States, States], key: Array) -> tuple[tuple, Array]:
            states = stepped(chains, carry[1], key, old[0], sweeps)
            means = old[1] + chains.conditional_means(states) / ROUNDS
            return (states, means), chains.log_weights(states)

        (states, means), logs = lax.scan(
            measure, (carry[0], 0 * carry[0]), jax.random.split(key, ROUNDS)
        )
        found = lax.cond(
            carry[1].found > 0, lambda: carry[1], lambda: Domains.among(variables, means)
        )
        return (states, found), (means, logs)

    first = varying_alike((states, Domains.none(variables.size, states.dtype)))
    (states, domains), (means, logs) = lax.scan(half, first, jax.random.split(key))
    return states, domains, jnp.where(domains.found > 0, means[1], means.mean(axis=0)), logs[1]


def stepped(chains: Chains, domains: Domains, key: Array, states: States, sweeps: Count) -> States:
    move_key, key = jax.random.split(key)
    return chains.run(key, domains.moved(chains, move_key, states, 2 + 2 * sweeps), sweeps)


def _comes_back(path: Path, key: Array, states: States, tally: Tally, length: Count) -> Flag:
    """Annealing can pass a sudden transition unawares. Chilled chains then stay ordered."""

    def stage(states: States, inputs: tuple) -> tuple[States, None]:
        return path.sweep(inputs[0], states, *inputs[1:]), None

    betas = np.array([COLD, 1], states.dtype)
    sweeps = jnp.array([CHILLED_SWEEPS, 2 * CHILLED_SWEEPS + length // 2])
    states, _ = lax.scan(stage, states, (jax.random.split(key), betas, sweeps))
    logs = Chains(path.system).log_weights(states)
    # No distribution has over half its weight one deviation above its mean, or over a tenth three.
    above, far = (jnp.mean(logs > _above(tally.energies[0], tally.energies[1], k)) for k in (1, 3))
    return (above <= 3 / 4) & (far <= 1 / 4)


def _above(mean: Array, variance: Array, deviations: int) -> Array:
    rounding = 16 * jnp.finfo(mean.dtype).eps * jnp.abs(mean)
    return mean + deviations * jnp.sqrt(variance) + 1 + rounding
