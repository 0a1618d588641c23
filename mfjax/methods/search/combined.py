"""The whole search: a bound, the best state that a method leads to, and a way around the zeros."""

from contextlib import suppress

import jax.numpy as jnp
from jax import lax

from mfjax.arrays import Flag, Scalar, Vector, inner, or_nan, select
from mfjax.errors import UnsupportedError
from mfjax.interactions.system import System
from mfjax.methods.base import Method, as_key
from mfjax.methods.feasible import find_support
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.plefka.method import Naive
from mfjax.methods.search.annealing import Best, annealed, quenched
from mfjax.methods.search.dual import Dual, dual_entries, solve_dual
from mfjax.models.base import Outline
from mfjax.models.problem import Problem
from mfjax.solve.loop import anywhere
from mfjax.solve.solvers import Solver
from mfjax.variables.spins import Spins

CHAINS, SWEEPS, FEWEST_SWEEPS = 16, 800, 100
MIN_UPDATES, MAX_UPDATES = 10**7, 2**29  # messages × sweeps, that the default keeps between
MAX_DUAL_ENTRIES = 2**30  # past which there is no bound
TIGHT = 0.01  # gap of a relaxation that needs no annealing, as a share of that of a random state


def default_search(outline: Outline) -> Method:
    if not outline.couplings.is_listed:
        return Naive()
    # Dense couplings go through matrix products, which are far quicker than their count.
    messages = min(outline.couplings.message_count, 100 * outline.size) + outline.size
    if isinstance(outline.variables, Spins):
        sweeps = min(4 * SWEEPS, max(SWEEPS, MIN_UPDATES // messages), MAX_UPDATES // messages)
    else:  # tables are slower, and their constraints make a rougher landscape
        sweeps = min(4 * SWEEPS, MAX_UPDATES // (8 * messages))
    return Gibbs(0, CHAINS, max(FEWEST_SWEEPS, sweeps))


def search_entries(outline: Outline, method: Method, hopeful: bool) -> int:
    dual, states = dual_entries(outline.couplings), int(outline.variables.state_counts.sum())
    chain = 8 * states + outline.couplings.series_entries(1) // 8
    own = method.chains * chain if isinstance(method, Gibbs) else method.entries(outline)
    if outline.couplings.has_relaxation:
        return 16 * states + own * (not hopeful)
    return own + outline.couplings.lowered_entries + dual * (dual <= MAX_DUAL_ENTRIES)


def search(
    problem: Problem, method: Method, solver: Solver, hopeful: bool, is_default: bool
) -> tuple[Best, Scalar]:
    """Return the best state and the bound. If `hopeful`, what is seldom needed is left out."""
    system = problem.system()
    dual = _dual(system)
    guess = _likeliest(system, system.variables.state_of(dual.guess))

    def searched() -> Best:
        if isinstance(method, Gibbs):
            return annealed(system, as_key(method.seed), guess[None], method.chains, method.sweeps)
        return quenched(system, _likeliest(system, method.favoured(problem, solver)))

    if is_default and system.couplings.has_relaxation:
        best = Best(guess, system.log_weight(guess))
        random = system.energy(system.variables.mean(0 * system.h))
        is_loose = dual.bound - best.log_weight > TIGHT * (dual.bound - random)
        if hopeful:
            best = best._replace(state=or_nan(~is_loose, guess))
        else:
            best = select(is_loose, lax.cond(anywhere(is_loose), searched, lambda: best), best)
    else:
        best = searched()
    if system.couplings.may_forbid and not hopeful:
        best = _or_feasible(problem, best, (best.log_weight == -jnp.inf) & (dual.bound > -jnp.inf))
    log_weight = jnp.where(system.variables.is_contradictory(), -jnp.inf, best.log_weight)
    is_proven = (log_weight > -jnp.inf) & (log_weight >= dual.bound - 2 * dual.rounding)
    bound = jnp.where(is_proven, log_weight, dual.bound + dual.rounding)
    return Best(best.state, log_weight), bound


def _dual(system: System) -> Dual:
    if system.couplings.has_relaxation:
        guess, bound = system.couplings.relaxed(system)
        state = system.variables.state_of(guess)
        size = inner(abs(system.h), state) + abs(system.couplings.energy(state))
        return Dual(bound, 4 * jnp.finfo(bound.dtype).eps * size, guess)
    if system.couplings.is_listed and dual_entries(system.couplings) <= MAX_DUAL_ENTRIES:
        with suppress(UnsupportedError):  # an interaction with no tables has no messages
            return solve_dual(system)
    zero = jnp.zeros_like(system.h[0])
    return Dual(zero + jnp.inf, zero, system.variables.expectation(system.h))


def _likeliest(system: System, mean: Vector) -> Vector:
    """Give each variable its likeliest state among those that are allowed."""
    return system.variables.draw(0 * system.h[None], jnp.nan_to_num(mean)[None])[0]


def _or_feasible(problem: Problem, best: Best, is_lost: Flag) -> Best:
    """Where moves of one variable found no possible state, look by propagating the zeros."""
    system = problem.system()

    def look() -> Best:
        if (support := find_support(problem, None)) is None:
            return best
        box = support.box.astype(system.h.dtype)
        return select(is_lost, quenched(system, _likeliest(system, box)), best)

    return lax.cond(anywhere(is_lost), look, lambda: best)
