"""The most probable state."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import or_nan
from mfjax.dispatch import Query, Request, prepare, run
from mfjax.failures import known_failures, warn
from mfjax.methods.base import Method
from mfjax.methods.compatibility import check_types
from mfjax.methods.default.choice import exact_if_affordable
from mfjax.methods.exact.method import Exact
from mfjax.methods.search.combined import default_search, search, search_entries
from mfjax.models.base import Model
from mfjax.models.problem import Problem, as_evidence
from mfjax.naming import Naming
from mfjax.solve.choice import Chooser


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Mode:
    """What `mode` found, for each member of the batch.

    Attributes:
        state: The best state, in the model's coding, (..., N). NaN if no possible one was found.
        log_weight: ln (Z p) of that state, with the offset, (...); -inf if there is none.
        bound: No state has a higher log-weight, (...). It equals `log_weight` if the state is
            proven best.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> best = mf.mode(model)
        >>> round(float(best.log_weight), 3), bool(best.bound == best.log_weight)
        (0.7, True)
    """

    state: Float[Array, "*batch n"]
    log_weight: Float[Array, " *batch"]
    bound: Float[Array, " *batch"]
    naming: Naming = dataclasses.field(default=None, repr=False, metadata={"static": True})  # type: ignore[assignment]

    __iter__ = None

    def __getitem__(self, name: str | int) -> Any:
        """Return a variable's state, by their names."""
        return self.naming.state(self.state, self.naming.place(name))

    def to_frame(self) -> Any:
        """Return the states in pandas, with a row for each member."""
        return self.naming.state_frame(self.state)


def mode(model: Model, method: Method | None = None, evidence: ArrayLike | None = None) -> Mode:
    """Find the most probable state: the MAP assignment, or ground state.

    Args:
        model: The distribution, or a batch of them.
        method: By default `Exact()` where that is affordable, and else a search by annealing, which
            `Gibbs(seed, chains, sweeps)` can make longer. Any other method gives the state that it
            favours, improved one variable at a time. `Bethe()` is then max-product.
        evidence: As for `infer`.

    Returns:
        A `Mode`, which has no derivative. If no possible state is found, a plain call warns.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> mf.mode(model).state.tolist()
        [1.0, 1.0]
    """
    check_types(model, method)
    outline, evidence = model.outline, as_evidence(model, evidence)
    exact = Exact().replace(maximise=True)
    is_default, has_moves = method is None, outline.couplings.HAS_MEAN_FIELD
    if method == Exact() or method is None and not has_moves:
        method = exact
    elif method is None:
        method = exact_if_affordable(exact, outline, evidence) or default_search(outline)
    elif not has_moves:
        raise ValueError(f"{method} finds no mode of {outline.name}. Name no method: it is exact.")
    method, solver, request = prepare(model, method, evidence)
    query = (
        _Exactly(method, solver)
        if isinstance(method, Exact)
        else _Search(method, solver, is_default)
    )
    best = run(query, request)
    if (failed := known_failures(best.log_weight > -jnp.inf)) is not None:
        proven = known_failures(best.bound != -jnp.inf)
        warn(
            f"No possible state was found in {failed.sum():,} of {failed.size:,} models. "
            + ("" if proven is None else f"In {proven.sum():,}, there is none: a contradiction. ")
            + "Check that the parameters are finite and the evidence is possible"
            + ("." if isinstance(method, Exact) else "; then pass Gibbs(sweeps=10_000).")
        )
    return dataclasses.replace(best, naming=model.naming)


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
    is_default: bool
    is_hopeful: bool = (
        False  # that zeros need no search of their own, and a relaxation no annealing
    )

    def hopeful(self, model: Model) -> Self | None:
        couplings = model.outline.couplings
        may_hope = couplings.may_forbid or self.is_default and couplings.has_relaxation
        return self.replace(is_hopeful=True) if may_hope else None

    def find(self, problem: Problem) -> Mode:
        best, bound = search(problem, self.method, self.solver, self.is_hopeful, self.is_default)
        return Mode(problem.model.variables.values_of(best.state), best.log_weight, bound)

    def workspace(self, request: Request) -> int:
        model = request.problem.model
        return (
            search_entries(model.outline, self.method, self.is_hopeful) * model.dtype.itemsize
            + 2 * model.member_bytes
        )
