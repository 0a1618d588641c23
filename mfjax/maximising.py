"""The most probable state."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import Vector, or_nan, select
from mfjax.dispatch import Query, Request, prepare, run
from mfjax.failures import known_failures, warn
from mfjax.interactions.system import System
from mfjax.methods.base import Method, as_key, require_mean_field
from mfjax.methods.compatibility import check_types
from mfjax.methods.default import exact_if_affordable
from mfjax.methods.exact.method import Exact
from mfjax.methods.feasible import find_support
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.search.annealing import Best, annealed, quenched
from mfjax.methods.search.dual import Dual, solve_dual
from mfjax.models.base import Model, Outline
from mfjax.models.problem import Problem, as_evidence
from mfjax.solve.choice import Chooser
from mfjax.solve.loop import anywhere
from mfjax.variables.spins import Spins

CHAINS, SWEEPS = 16, 800
MAX_UPDATES = 2**29  # messages × sweeps, past which the default takes fewer
MAX_MESSAGES = 2**27  # past which there is no bound


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mode:
    """What `mode` found, for each member of the batch.

    Attributes:
        state: The best state, in the model's coding. NaN if no possible one was found.
        log_weight: ln (Z p) of that state, with the offset; -inf if there is none.
        bound: No state has a higher log-weight. It equals `log_weight` if the state is proven best.
    """

    state: Float[Array, "*batch n"]
    log_weight: Float[Array, " *batch"]
    bound: Float[Array, " *batch"]


def mode(model: Model, method: Method | None = None, evidence: ArrayLike | None = None) -> Mode:
    """Find the most probable state of each model in a batch.

    Args:
        model: The distribution, or a batch of them.
        method: By default `Exact()` where that is affordable, and else a search by annealing, which
            `Gibbs(seed, chains, sweeps)` can make longer. Any other method gives the state that it
            favours, improved one variable at a time. `Bethe()` is then max-product.
        evidence: Observed values (..., N) in the model's coding, and NaN for the rest.

    There is no derivative. If no possible state is found, a plain call warns.
    """
    check_types(model, method)
    outline, evidence = model.outline, as_evidence(model, evidence)
    exact = Exact().replace(maximise=True)
    if method is None:
        method = exact_if_affordable(exact, outline, evidence) or _default_search(outline, exact)
    method, solver, request = prepare(model, exact if method == Exact() else method, evidence)
    query = _Exactly(method, solver) if isinstance(method, Exact) else _Search(method, solver)
    best = run(query, request)
    if (failed := known_failures(best.log_weight > -jnp.inf)) is not None:
        proven = known_failures(best.bound != -jnp.inf)
        warn(
            f"No possible state was found in {failed.sum():,} of {failed.size:,} models. "
            + ("" if proven is None else f"In {proven.sum():,}, there is none: a contradiction. ")
            + "Check that the parameters are finite and the evidence is possible"
            + ("." if isinstance(method, Exact) else "; then pass Gibbs(sweeps=10_000).")
        )
    return best


def _default_search(outline: Outline, exact: Exact) -> Method:
    couplings = outline.couplings
    if not couplings.HAS_MEAN_FIELD:
        return exact
    messages = min(couplings.message_count, 100 * outline.size) + outline.size
    if isinstance(outline.variables, Spins):
        sweeps = min(SWEEPS, MAX_UPDATES // messages)
    else:  # constraints make a rougher landscape
        sweeps = min(4 * SWEEPS, MAX_UPDATES // (4 * messages))
    return Gibbs(0, CHAINS, max(100, sweeps))


class _Maximising(Query):
    def answer(self, request: Request) -> Mode:
        problem = lax.stop_gradient(request.problem)
        found, constant = self.find(problem.without_nan()), problem.system().constant
        log_weight, bound = found.log_weight + constant, found.bound + constant
        found = Mode(or_nan(log_weight > -jnp.inf, found.state), log_weight, bound)
        return or_nan(problem.evidence_is_valid() & ~problem.has_nan(), found)

    def find(self, problem: Problem) -> Mode:
        raise NotImplementedError

    def answer_size(self, request: Request) -> int:
        return request.problem.model.size


class _Exactly(_Maximising):
    method: Exact

    def find(self, problem: Problem) -> Mode:
        system = problem.system()
        total, (state,) = self.method.engine(problem.model.outline).choose(system, Chooser())
        return Mode(system.variables.coded(state.astype(total.dtype)), total, total)


class _Search(_Maximising):
    is_hopeful: bool = False  # that the zeros need no search of their own

    def hopeful(self, model: Model) -> Self | None:
        return self.replace(is_hopeful=True) if model.outline.couplings.may_forbid else None

    def find(self, problem: Problem) -> Mode:
        outline, system, method = problem.model.outline, problem.system(), self.method
        require_mean_field(outline)
        dual = Dual(jnp.inf + system.h[0], 0 * system.h[0], system.variables.expectation(system.h))
        if outline.couplings.message_count <= MAX_MESSAGES:
            dual = solve_dual(system)
        if isinstance(method, Gibbs):
            guess = _state_of(system, system.variables.state_of(dual.guess))
            best = annealed(system, as_key(method.seed), guess[None], method.chains, method.sweeps)
        else:
            best = quenched(system, _state_of(system, method.favoured(problem, self.solver)))
        if outline.couplings.may_forbid and not self.is_hopeful:
            best = _or_feasible(problem, best, dual)
        best = best._replace(
            log_weight=jnp.where(system.variables.is_contradictory(), -jnp.inf, best.log_weight)
        )
        is_proven = (best.log_weight >= dual.bound - 2 * dual.rounding) & (
            best.log_weight > -jnp.inf
        )
        bound = jnp.where(is_proven, best.log_weight, dual.bound + dual.rounding)
        return Mode(system.variables.values_of(best.state), best.log_weight, bound)

    def workspace(self, request: Request) -> int:
        model = request.problem.model
        couplings, states = model.outline.couplings, int(model.state_counts.sum())
        messages = couplings.message_count * (couplings.message_count <= MAX_MESSAGES)
        chains = getattr(self.method, "chains", 1) * (8 * states + couplings.series_entries(1) // 8)
        own = 0 if isinstance(self.method, Gibbs) else super().workspace(request)
        return own + (chains + 8 * messages + couplings.message_entries) * model.dtype.itemsize


def _state_of(system: System, mean: Vector) -> Vector:
    """Give each variable its likeliest state among those that are allowed."""
    return system.variables.draw(0 * system.h[None], jnp.nan_to_num(mean)[None])[0]


def _or_feasible(problem: Problem, best: Best, dual: Dual) -> Best:
    """Where moves of one variable found no possible state, look by propagating the zeros."""
    system, is_lost = problem.system(), (best.log_weight == -jnp.inf) & (dual.bound > -jnp.inf)

    def look() -> Best:
        if (support := find_support(problem, None)) is None:
            return best
        return select(is_lost, quenched(system, _state_of(system, 1.0 * support.box)), best)

    return lax.cond(anywhere(is_lost), look, lambda: best)
