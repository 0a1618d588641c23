"""Draw states from a model."""

import numbers

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import Flag, is_traced, or_nan
from mfjax.dispatch import Query, Request, prepare, run
from mfjax.failures import known_failures, warn
from mfjax.methods.base import as_key
from mfjax.methods.compatibility import check_types
from mfjax.methods.default.choice import affordable_chains, exact_if_affordable
from mfjax.methods.exact.method import Exact
from mfjax.methods.gibbs.chains import COMPLETION_SWEEPS, Chains
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.gibbs.tempering import tempered
from mfjax.models.base import Model
from mfjax.models.checks import as_real
from mfjax.models.problem import Problem, as_evidence
from mfjax.solve.choice import Chooser
from mfjax.variables.base import States

LARGEST_ERROR = 0.05  # of the marginals that the chains may have, on average


def sample(
    key: Array,
    model: Model,
    count: int,
    evidence: ArrayLike | None = None,
    init: ArrayLike | None = None,
    sweeps: int = 500,
) -> Float[Array, "*batch count n"]:
    """Draw states: exactly where `Exact` is affordable, and else from chains as in `Gibbs`.

    Args:
        key: From `jax.random.key(seed)`.
        model: The distribution, or a batch of them.
        count: How many states to draw from each.
        evidence: As for `infer`.
        init: States (..., count, N) from which plain Gibbs chains start, on any model and with no
            test. Hidden units and NaN are first drawn given the rest of their row.
        sweeps: The length of the chains.

    Returns:
        States in the model's coding, (..., count, N). They are NaN for a member that is NaN, has no
        possible state, or whose chains do not mix.

    Examples:
        >>> import jax
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> mf.sample(jax.random.key(0), model, 100).shape
        (100, 2)
    """
    check_types(model, None)
    if not all(isinstance(number, numbers.Integral) and number > 0 for number in (count, sweeps)):
        raise ValueError(
            f"count and sweeps must be whole numbers from 1 up, not {count}, {sweeps}."
        )
    if not isinstance(key, jax.Array):
        raise TypeError(
            f"Expected a JAX key, not {key!r}. Call sample(jax.random.key(0), model, count)."
        )
    starts = None if init is None else _as_starts(model, init, count)
    gaps = starts is not None and (is_traced(starts) or bool((starts != starts).any()))
    evidence = as_evidence(model, evidence)
    exact = exact_if_affordable(Exact(), model.outline, evidence) if init is None else None
    method, solver, request = prepare(model, exact or Gibbs(), evidence)
    query = _Sampling(method, solver, key, int(count), int(sweeps), COMPLETION_SWEEPS * gaps)
    states, valid = run(query, request._replace(data=starts))
    if (failed := known_failures(valid)) is not None:
        warn(
            f"No samples were drawn from {failed.sum():,} of {failed.size:,} models. Check that "
            "the parameters are finite and the evidence is possible"
            + ("." if exact else ". If so, the chains did not mix: raise sweeps, or pass `init`.")
        )
    return states


def _as_starts(model: Model, init: ArrayLike, count: int) -> Float[Array, "*batch count n"]:
    is_data = as_real("init", init).shape[-1:] == (model.visible_size,)
    rows = as_evidence(model, init, "init", model.visible_size if is_data else None)
    if rows.shape[-2:-1] != (count,):
        raise ValueError(f"init has shape {rows.shape}. Give it a row for each of {count} samples.")
    return model.with_hidden(rows) if rows.shape[-1] < model.size else rows


class _Sampling(Query):
    key: Array
    count: int
    sweeps: int
    completing: int  # sweeps that draw what `init` leaves open

    @property
    def is_random(self) -> bool:
        return True

    def answer(self, request: Request) -> tuple[Float[Array, "count n"], Flag]:
        problem, _, init = jax.lax.stop_gradient(request)
        system, key = problem.without_nan().system(), problem.key(as_key(self.key))
        if isinstance(self.method, Exact):
            engine = self.method.engine(problem.model.outline)
            log_z, numbers = engine.choose(system, Chooser(key, self.count))
            rows, valid = system.variables.coded(numbers.astype(log_z.dtype)), jnp.isfinite(log_z)
        else:
            states, mixed = self._from_chains(key, problem, chains := Chains(system), init)
            rows, valid = system.rows_of(states), chains.possible(states).all() & mixed
        valid &= problem.is_posed() & ~problem.has_nan()
        return or_nan(valid, rows), valid

    def _from_chains(
        self, key: Array, problem: Problem, chains: Chains, init: Array | None
    ) -> tuple[States, Flag | bool]:
        if init is None:
            count, visible = self._chain_count(problem.model), problem.model.visible_size
            found = tempered(chains.system, key, count, self.sweeps, visible)
            return found.states[: self.count], found.has_mixed(
                problem.model.state_counts, LARGEST_ERROR
            )
        first, second = jax.random.split(key)
        return chains.run(second, chains.completed(first, init, self.completing), self.sweeps), True

    def _chain_count(self, model: Model) -> int:
        return max(self.count, affordable_chains(model.outline, self.sweeps))

    def workspace(self, request: Request) -> int:
        model = request.problem.model
        each = 32 * self.count * int(model.state_counts.sum())
        if isinstance(self.method, Exact):
            return each // 4 + super().workspace(request)
        return each + 32 * self.count * model.outline.couplings.series_entries(1)

    def answer_size(self, request: Request) -> int:
        return self.count * request.problem.model.size
