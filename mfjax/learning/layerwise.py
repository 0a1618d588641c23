"""Objectives for machines of layers, whose means relax a layer at a time."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from mfjax.arrays import inner, matmul
from mfjax.interactions.layered import Layered, Layers
from mfjax.interactions.system import System
from mfjax.learning.likelihood import row_conditionals
from mfjax.learning.objectives import Estimate, Objective, PersistentChains
from mfjax.learning.population import Population, advanced_by_layers, rebalanced
from mfjax.learning.sums import Rows, map_rows
from mfjax.methods.gibbs.chains import Chains
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.mean_field import MeanField
from mfjax.methods.plefka.method import TAP, Naive
from mfjax.models.dbm import DBM
from mfjax.models.problem import Problem
from mfjax.models.rbm import RBM
from mfjax.solve.devices import shard_rows

SETTLING_STEPS = 5  # of a deep machine's hidden units
MOST_PASSES = 8  # of an RBM's relaxation


class Relaxation(Objective):
    """A trained RBM has many minima, so each row relaxes a few steps towards its own."""

    IS_NOISY = True

    def first_memory(self, key: Array, problem: Problem, rows: Rows) -> None:
        return None

    def log_z(self, problem: Problem, rows: Rows, weights: Array, memory: PyTree) -> Estimate:
        # TAP's minima describe a small machine poorly, so there a row should stay near the data.
        model: Any = lax.stop_gradient(problem.model)
        length = min(10, max(2, round(model.size**0.5 / 3))) / 2
        passes = min(MOST_PASSES, round(2 * length))
        system, live = model.lower(), problem.system()

        def log_z(rows: Rows) -> Float[Array, " rows"]:
            start = [2 * rows - 1, jnp.tanh(model.hidden_odds(rows) / 2)]
            means = _relaxed(
                self.method, system, start, (1, 0), passes, length / passes, passes // 2
            )
            return -jax.vmap(partial(self.method.free_energy, live))(jnp.hstack(means))

        values = map_rows(log_z, jnp.where(jnp.isnan(rows), 0.5, rows))
        return Estimate(inner(weights, values), jnp.bool_(True), None)

    def score(self, problem: Problem, rows: Rows) -> Float[Array, ""]:
        if self.gaps:
            return super().score(problem, rows)
        return -row_conditionals(problem.model, rows).mean()


class LayeredChains(PersistentChains):
    """An RBM's chains hold only the visible units, and cost as much as its rows."""

    def chain_count(self, rows: int) -> int:
        return _chain_count(self.method, rows)

    def advanced(
        self, key: Array, problem: Problem, both: Rows, memory: Population
    ) -> tuple[Float[Array, " rows"], Population]:
        assert isinstance(model := problem.model, RBM)
        frozen = lax.stop_gradient(model)
        # Of all the rows, so that this is the product that the gradient needs anyway.
        memory = advanced_by_layers(key, frozen, memory, frozen.hidden_odds(both))
        return -map_rows(model.free_energies, both), memory


class DeepChains(Objective):
    """Mean field for the hidden units given the data, and persistent chains for the model.

    The gradient is that of centred units (Montavon and Müller, 2012), which needs no pretraining.
    """

    IS_NOISY = True

    def first_memory(self, key: Array, problem: Problem, rows: Rows) -> Population:
        first, second = jax.random.split(key)
        count = _chain_count(self.method if isinstance(self.method, Gibbs) else Gibbs(), len(rows))
        means = self._posterior(problem.model, jax.random.choice(first, rows, (count,)))
        return Population.of(shard_rows(_drawn(second, means)))

    def estimate(
        self, key: Array, problem: Problem, rows: Rows, weights: Array, memory: PyTree
    ) -> Estimate:
        keys, frozen = jax.random.split(key, 3), lax.stop_gradient(problem)
        means, chains = self._posterior(frozen.model, rows), Chains(frozen.system())
        memory = rebalanced(keys[0], chains.system, memory, _drawn(keys[1], means))
        memory = memory._replace(rows=chains.sweep_rows(keys[2], memory.rows))
        live = _centred(problem.model, (1 + matmul(weights, means)) / 2).lower()
        own = map_rows(jax.vmap(live.energy), 2 * memory.rows - 1).mean()
        loss = own + inner(weights, self._free_energies(live, means))
        return Estimate(loss, ~problem.has_nan(), memory)

    def score(self, problem: Problem, rows: Rows) -> Float[Array, ""]:
        """Estimate the pseudolikelihood by turning over one unit of each row."""
        count, size = rows.shape
        turned = jnp.arange(size) == (jnp.arange(count) * max(1, size // count) % size)[:, None]
        seen, other = (
            self._free_energies(problem.system(), self._posterior(problem.model, some))
            for some in (rows, jnp.where(turned, 1 - rows, rows))
        )
        known = ~(turned & jnp.isnan(rows)).any(axis=1)
        return size * jnp.mean(jax.nn.softplus(seen - other), where=known)

    def workspace(self, model: Any) -> int:
        return 0

    @property
    def _mean_field(self) -> MeanField:
        return Naive() if isinstance(self.method, Gibbs) else self.method

    def _free_energies(self, system: System, means: Rows) -> Float[Array, " rows"]:
        return map_rows(jax.vmap(partial(self._mean_field.free_energy, system)), means)

    def _posterior(self, model: Any, rows: Rows) -> Float[Array, "rows n"]:
        """Return the spins' means. Hidden units start at rest, and so do missing ones."""
        system, depth = model.lower(), len(model.biases)
        start = [jnp.nan_to_num(2 * rows - 1)]
        start += [jnp.zeros_like(rows, shape=(len(rows), size)) for size in model.sizes[1:]]
        means = _relaxed(self._mean_field, system, start, (1,), 1)
        order = *range(2, depth), *[0] * self.gaps, 1
        gaps = jnp.isnan(rows)
        return jnp.hstack(
            _relaxed(self._mean_field, system, means, order, SETTLING_STEPS, movable=gaps)
        )


def _relaxed(
    method: MeanField,
    system: System,
    means: Layers,
    order: Sequence[int],
    passes: int,
    rate: float = 1,
    period: int = 1,
    movable: Array | bool = True,
) -> Layers:
    """Move each layer in `order` towards its goal; of the first, the units that are `movable`.

    TAP's reaction is a unit's own mean times a slow factor, which is kept for a `period`.
    """
    assert isinstance(couplings := system.couplings, Layered)
    own, by_layers = couplings.layers(system.h), method in (Naive(), TAP())
    join: Any = list if by_layers else jnp.concatenate
    factors: dict[int, Array] = {}

    def field(method: MeanField, means: Layers, k: int) -> Array:
        return jax.vmap(jax.grad(lambda x: method.interaction(system, join(x))))(means)[k]

    def exerted(done: int, means: Layers, k: int) -> Array:
        if method != TAP():
            return field(method, means, k)
        direct = field(Naive(), means, k)
        if done % period == 0:
            ones = [*means[:k], jnp.ones_like(means[k]), *means[k + 1 :]]
            factors[k] = field(method, ones, k) - direct
        return direct + factors[k] * means[k]

    def one_pass(done: int, old: Layers) -> Layers:
        means = list(old)
        for k in order:
            moved = means[k] + rate * (jnp.tanh(own[k] + exerted(done, means, k)) - means[k])
            means[k] = moved if k else jnp.where(movable, moved, means[k])
        return means

    if not by_layers:
        return lax.fori_loop(0, passes, one_pass, means)
    # Unrolled, so that XLA finds what the data exerts only once.
    for done in range(passes):
        means = one_pass(done, means)
    return means


def _chain_count(method: Gibbs, rows: int) -> int:
    return min(method.chains, max(rows, 10))


def _drawn(key: Array, means: Rows) -> Rows:
    return (jax.random.uniform(key, means.shape, means.dtype, -1) < means).astype(means.dtype)


@jax.custom_vjp
def _centred(model: Any, centres: Float[Array, " n"]) -> DBM:
    """Return `model`, with the step that its gradient would make if the units were centred."""
    return model


def _centred_step(centres: Float[Array, " n"], slopes: Any) -> tuple[DBM, None]:
    means = jnp.split(centres, list(accumulate(slopes.sizes[:-1])))
    plain, biases, matrices = slopes.biases, list(slopes.biases), []
    for k, w in enumerate(slopes.w):
        w -= jnp.outer(means[k], plain[k + 1]) + jnp.outer(plain[k], means[k + 1])
        biases[k] -= matmul(w, means[k + 1])
        biases[k + 1] -= matmul(means[k], w)
        matrices.append(w)
    return slopes.unchecked(biases=biases, w=matrices), None


_centred.defvjp(lambda model, centres: (model, centres), _centred_step)
