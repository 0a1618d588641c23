"""What `train` descends: the data's weight against the model's, which each class estimates."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from mfjax.arrays import finite_part, inner
from mfjax.dispatch import solve_member
from mfjax.learning.likelihood import clamped_log_z, row_conditionals
from mfjax.learning.population import Population, rebalanced
from mfjax.learning.sums import Rows, map_rows
from mfjax.methods.base import Start
from mfjax.methods.exact.method import Exact
from mfjax.methods.gibbs.chains import COMPLETION_SWEEPS, Chains
from mfjax.methods.solving import usual_solver
from mfjax.models.base import Model
from mfjax.models.problem import Problem
from mfjax.pytree import Module
from mfjax.solve.devices import shard_rows


class Estimate(NamedTuple):
    loss: Float[Array, ""]  # whose gradient is the direction to learn in
    sound: Bool[Array, ""]
    memory: PyTree  # what the next step starts from


class Objective(Module):
    """The loss of one member of a batch: minus the likelihood, with ln Z from `method`."""

    method: Any
    gaps: bool  # whether any value is missing

    IS_NOISY: ClassVar[bool] = False  # if so, little is lost by minibatches

    def first_memory(self, key: Array, problem: Problem, rows: Rows) -> PyTree:
        if isinstance(self.method, Exact):
            return None
        cold = jax.eval_shape(partial(solve_member, self.method), problem)
        messages = None if cold.messages is None else jnp.zeros_like(cold.messages)
        return Start(jnp.full_like(cold.marginals, jnp.nan), messages)

    def estimate(
        self, key: Array, problem: Problem, rows: Rows, weights: Array, memory: PyTree
    ) -> Estimate:
        """`weights` add up to 1."""
        clamped, sound = clamped_log_z(self.method, self.gaps, problem, rows)
        sound = jnp.all(sound & jnp.isfinite(clamped) | (weights == 0))
        log_z, converged, memory = self.log_z(problem, rows, weights, memory)
        return Estimate(log_z - inner(weights, finite_part(clamped)), sound & converged, memory)

    def log_z(self, problem: Problem, rows: Rows, weights: Array, memory: PyTree) -> Estimate:
        result = solve_member(self.method, problem, memory)
        memory = memory and Start(result.marginals, result.messages)
        return Estimate(result.log_z, result.converged, memory)

    def score(self, problem: Problem, rows: Rows) -> Float[Array, ""]:
        """Return the loss on held-out rows."""
        clamped, sound = clamped_log_z(self.method, None, problem, rows)
        result = solve_member(self.method, problem)
        return jnp.where(sound.all() & result.converged, result.log_z - clamped.mean(), jnp.nan)

    def workspace(self, model: Model) -> int:
        return self.method.workspace(model)


class LinearResponse(Objective):
    """The gradient of ln Z is replaced by the moments that linear response gives."""

    def log_z(self, problem: Problem, rows: Rows, weights: Array, memory: PyTree) -> Estimate:
        solver = usual_solver(problem.model, self.method)
        root, covariance, frozen = self.method.response(lax.stop_gradient(problem), memory, solver)
        variables, system = frozen.system().variables, problem.without_nan().system()
        mean, slope = finite_part(variables.mean(root.state)), jax.grad(system.couplings.energy)
        # A quadratic's mean is its value at the means, plus half its Hessian on the covariance.
        curvature = jax.vmap(lambda row: jax.jvp(slope, (mean,), (row,))[1])
        energy = system.energy(mean) + jnp.trace(curvature(finite_part(covariance))) / 2
        log_z = root.log_z + energy - lax.stop_gradient(energy)
        return Estimate(log_z, root.converged, Start(variables.marginals(root.state)))

    def score(self, problem: Problem, rows: Rows) -> Float[Array, ""]:
        return -row_conditionals(problem.model, rows).mean()


class PersistentChains(Objective):
    """The model's moments come from chains that take one sweep a step."""

    IS_NOISY = True

    def first_memory(self, key: Array, problem: Problem, rows: Rows) -> PyTree:
        model, count = problem.model, self.chain_count(len(rows))
        starts, system = jax.random.choice(key, rows, (count,)), problem.system()
        states = system.completed(key, model.with_hidden(starts))
        visible = shard_rows(system.rows_of(states)[:, : model.visible_size])
        return Population.of(visible)

    def estimate(
        self, key: Array, problem: Problem, rows: Rows, weights: Array, memory: PyTree
    ) -> Estimate:
        data_key, key = jax.random.split(key)
        rows = _completed(data_key, problem, rows) if self.gaps else rows
        chains = memory.rows
        shares = jnp.append(-weights, jnp.full(len(chains), 1 / len(chains), weights.dtype))
        logs, memory = self.advanced(key, problem, jnp.concatenate([rows, chains]), memory)
        return Estimate(inner(shares, finite_part(logs)), ~problem.has_nan(), memory)

    def chain_count(self, rows: int) -> int:
        return self.method.chains

    def advanced(
        self, key: Array, problem: Problem, both: Rows, memory: Population
    ) -> tuple[Float[Array, " rows"], Population]:
        """Return the log-weights of the data and then the chains; and the chains a sweep later."""
        sampler, (first, second) = (
            Chains(lax.stop_gradient(problem).system()),
            jax.random.split(key),
        )
        memory = rebalanced(first, sampler.system, memory, both[: -len(memory.rows)])
        memory = memory._replace(rows=sampler.sweep_rows(second, memory.rows))
        return map_rows(problem.model.log_weights, both), memory

    def score(self, problem: Problem, rows: Rows) -> Float[Array, ""]:
        rows = _completed(jax.random.key(0), problem, rows) if self.gaps else rows
        return -row_conditionals(problem.model, rows).mean()

    def workspace(self, model: Model) -> int:
        return 0


def _completed(key: Array, problem: Problem, rows: Rows) -> Rows:
    model, chains = problem.model, Chains(lax.stop_gradient(problem).system())
    states = chains.completed(key, model.with_hidden(rows), COMPLETION_SWEEPS)
    drawn = chains.system.rows_of(states)[:, : model.visible_size]
    return jnp.where(jnp.isnan(rows), drawn, rows)
