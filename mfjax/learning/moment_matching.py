"""Move a pairwise model until its own samples have the data's moments.

A model can predict each spin well from the others and still drift, left to itself, to states
unlike any in the data. Persistent chains find them, and the likelihood's gradient removes them.
Scouts that do not find their way back to the data also push the model away from where they are.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mfjax.arrays import Vector, finite_part, inner, matmul
from mfjax.learning.agreement import Agreement, tolerance
from mfjax.learning.coordinates import Frame, Moments, sums_about
from mfjax.learning.pairwise import Pairwise
from mfjax.learning.population import Population, rebalanced
from mfjax.learning.scouts import Scouts, Territory
from mfjax.learning.sums import Rows
from mfjax.learning.weighted_rows import WeightedRows
from mfjax.methods.gibbs.annealing import cooled_draws
from mfjax.methods.gibbs.chains import Chains

GOAL = 0.25  # the share of the tolerated error at which matching ends
CHAINS, SCOUTS, CHECKING_SCOUTS = 1000, 64, 256
SETTLING_SWEEPS, MEASURED_SWEEPS, SPACING = 250, 100, 5
PATIENCE = 30  # sweeps after which a scout that is not home is stranded
PUSH = 20.0  # nats that a stranded scout's state loses in a step at rate 1


class Pace(NamedTuple):
    rounds: tuple[tuple[float, int], ...]  # the rate and the steps of each
    least_variance: float  # or a single chain in a rare pair of states would throw its coupling off
    stiffnesses: tuple[float, ...] = ()


USUAL = Pace(
    ((0.05, 1500), (0.02, 1500), (0.01, 3000)), 0.03, tuple(0.005 * 2.0**k for k in range(7))
)
# Among many rare pairs, each chain pushes the model away from itself, and so runs hotter than it.
WIDE = Pace(((0.2, 1500),), 0.15)


def matched(
    model: Pairwise, data: WeightedRows, penalty: float, l1: bool, sparse: bool
) -> tuple[Pairwise, Agreement]:
    """Match in rounds at ever lower rates, then narrow a model that still fails; keep the best."""
    moments, trials = jax.jit(Moments.of)(model, data.rows, data.shares), []
    pace = WIDE if model.has_many_states else USUAL
    frame = jax.jit(Frame.of)(moments, 0.0 if l1 else penalty, pace.least_variance)
    territory = Territory.of(model, frame, data.draw(CHAINS), data.rng)

    def is_good(model: Pairwise, rows: Rows) -> bool:
        samples, stranded = jax.device_get(_check(data.key(), model, rows, territory))
        found = Agreement.of(model, list(map(Moments, *samples)), moments, float(stranded))
        trials.append(_Trial(not found.converged, found.mean_error, model, found, samples.mean))
        return found.converged and found.mean_error <= GOAL * tolerance(model, moments)

    def best() -> _Trial:
        return min(trials, key=lambda trial: trial[:2])

    for rate, steps in pace.rounds:
        rows = data.draw(CHAINS)
        model = _match(
            l1, sparse, data.key(), model, rows, territory, moments, penalty, rate, steps
        )
        if is_good(model, rows):
            break
    if (start := best()).failed:
        for stiffness in pace.stiffnesses:
            if is_good(
                _narrowed(sparse, start.model, frame, start.means.mean(axis=0), stiffness), rows
            ):
                break
    return best().model, best().agreement


class _Trial(NamedTuple):
    failed: bool
    error: float
    model: Pairwise
    agreement: Agreement
    means: Float[Array, "sets s"]


@partial(jax.jit, static_argnums=0)
def _narrowed(
    sparse: bool, model: Pairwise, frame: Frame, mean: Vector, stiffness: float
) -> Pairwise:
    """Penalise the square of the direction in which the samples' `mean` is off, in its deviations.

    The data's rarest rows can hold up a distant mode, whose weight chains are too slow to judge.
    This costs that mode many nats, and the bulk of the data little.
    """
    strengths = jnp.maximum(frame.strengths, 1)
    along = matmul((mean - frame.mean) / frame.scale, frame.axes) / strengths
    direction = matmul(frame.axes, along) / jnp.sqrt(inner(strengths, along**2))
    pairs = -stiffness * jnp.outer(direction, direction) * (model.support if sparse else 1)
    return frame.moved(model, (0 * direction, finite_part(pairs)))


@partial(jax.jit, static_argnums=(0, 1))
def _match(
    l1: bool,
    sparse: bool,
    key: Array,
    model: Pairwise,
    rows: Rows,
    territory: Territory,
    data: Moments,
    penalty: float,
    rate: float,
    steps: int,
) -> Pairwise:
    """Follow the penalised likelihood's gradient, at a rate that falls to 0."""
    frame = territory.frame
    # The curvature along a pair of axes is about the product of their strengths.
    strengths = jnp.maximum(frame.strengths, 1)
    free = ~model.own & (model.support if sparse else True)
    scales = jnp.outer(frame.scale, frame.scale)

    def preconditioned(gradient: Float[Array, "s s"]) -> Float[Array, "s s"]:
        pairs = free * model.between(gradient) / scales
        return free * frame.filtered(pairs, lambda a, b: 1 / jnp.maximum(a, 1) / jnp.maximum(b, 1))

    def step(index: Array, carry: tuple[Pairwise, Population, Scouts]) -> tuple:
        (model, population, scouts), keys = carry, jax.random.split(jax.random.fold_in(key, index))
        own, backoff = rebalanced(keys[0], model.lower().given(), population, rows)
        own, scouts = _swept(keys[1], model, territory, own, scouts.restarted(territory, index))
        shift, products = sums_about(data.mean, model, own, _even(own))
        slope = penalty * (jnp.sign(model.w) if l1 else model.w)
        fields = -shift / frame.scale
        fields += matmul(frame.axes, matmul(fields, frame.axes) * (1 / strengths - 1))
        pairs = preconditioned(data.covariance - products - slope)
        stranded = (scouts.sweeps_away > PATIENCE).astype(model.dtype)

        def push() -> Float[Array, "s s"]:
            """It acts on the couplings alone, so that the means still come out right."""
            lost = sums_about(data.mean, model, scouts.rows, stranded / stranded.sum())
            away = preconditioned(lost[1])
            return PUSH * away / jnp.maximum(inner(away, lost[1] / scales) / 2, PUSH)

        pairs -= lax.cond(stranded.any(), push, lambda: jnp.zeros_like(pairs))
        length = (rate * (1 - index / steps)).astype(model.dtype)
        return (
            frame.moved(model, (length * fields, length * pairs)),
            Population(own, backoff),
            scouts,
        )

    return lax.fori_loop(
        0, steps, step, (model, Population.of(rows), Scouts.sent(territory, SCOUTS))
    )[0]


@jax.jit
def _check(key: Array, model: Pairwise, rows: Rows, territory: Territory) -> tuple[Moments, Array]:
    """Return the moments of two sets of chains, and the share of the scouts that never come home.

    One set starts from the data, and the other is annealed from the fields alone.
    """
    chains, (anneal_key, key) = Chains(model.lower().given()), jax.random.split(key)
    cooled = cooled_draws(chains.system, anneal_key, len(rows), SETTLING_SWEEPS)
    sweeps, centre = SETTLING_SWEEPS + MEASURED_SWEEPS, territory.frame.mean

    def step(index: Array, carry: tuple[Rows, Scouts, tuple]) -> tuple[Rows, Scouts, tuple]:
        both, scouts = _swept(jax.random.fold_in(key, index), model, territory, *carry[:2])

        def measured() -> tuple:
            each = [sums_about(centre, model, some, _even(rows)) for some in jnp.split(both, 2)]
            sums = jax.tree.map(lambda *x: jnp.stack(x) * SPACING / MEASURED_SWEEPS, *each)
            return jax.tree.map(jnp.add, carry[2], sums)

        due = (index >= SETTLING_SWEEPS) & (index % SPACING == 0)
        return both, scouts, lax.cond(due, measured, lambda: carry[2])

    nothing = tuple(jnp.zeros_like(part, shape=(2, *part.shape)) for part in (model.h, model.w))
    starts = jnp.vstack([rows, chains.system.rows_of(cooled)])
    first = starts, Scouts.sent(territory, CHECKING_SCOUTS), nothing
    _, scouts, (shift, products) = lax.fori_loop(0, sweeps, step, first)
    moments = Moments(centre + shift, products - shift[:, None] * shift[..., None])
    return moments, jnp.mean(scouts.sweeps_away == sweeps)


def _swept(
    key: Array, model: Pairwise, territory: Territory, rows: Rows, scouts: Scouts
) -> tuple[Rows, Scouts]:
    chains = Chains(model.lower().given())
    rows, others = jnp.split(chains.sweep_rows(key, jnp.vstack([rows, scouts.rows])), [len(rows)])
    return rows, scouts.moved(territory, model, others)


def _even(rows: Rows) -> Float[Array, " chains"]:
    return jnp.full(len(rows), 1 / len(rows), rows.dtype)
