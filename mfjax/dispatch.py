"""The one way down that every public call takes: check, plan, and map over the batch."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree
from numpy.typing import ArrayLike

from mfjax.arrays import Flag, first_true, in_current_precision, is_traced, standard_promotion
from mfjax.errors import UnsupportedError
from mfjax.methods.base import Method, Result, Start
from mfjax.methods.bethe import Bethe
from mfjax.methods.compatibility import check_compatible, check_types, is_compatible, refusal
from mfjax.methods.default.choice import default_method
from mfjax.methods.plefka.method import Naive
from mfjax.methods.solving import chosen_solver, usual_solver
from mfjax.models.base import Model
from mfjax.models.problem import Problem, as_evidence
from mfjax.pytree import Module
from mfjax.solve.batch import batch_count, batch_shape, map_members
from mfjax.solve.devices import on_each_device
from mfjax.solve.memory import require_memory
from mfjax.solve.solvers import Implicit, OnChip, Solver
from mfjax.solve.streaming import PATIENCE, run_batch
from mfjax.tuning import WORK_A_SECOND


class Request(NamedTuple):
    """The arrays of a call that may have batch axes."""

    problem: Problem
    init: Start | None = None
    data: PyTree[Array] = None


class Query(Module):
    """What a call asks of each member, with all that the members share."""

    method: Method
    solver: Solver

    @abstractmethod
    def answer(self, request: Request) -> PyTree[Array]: ...

    @property
    def is_random(self) -> bool:
        return self.method.core.IS_RANDOM

    def hopeful(self, model: Model) -> Self | None:
        """Return a query that a plain call tries first: see `Method.hopeful`."""
        method = self.method.hopeful(model) if isinstance(self.solver, Implicit) else None
        return None if method is None else self.replace(method=method)

    def is_sound(self, answer: PyTree[Array]) -> bool:
        return bool(_has_no_failure(answer))

    def work(self, model: Model) -> float:
        """Estimate one member's time: see `Method.work`."""
        return 0

    def workspace(self, request: Request) -> int:
        """Estimate the bytes that one member takes."""
        return self.method.workspace(request.problem.model)

    def answer_size(self, request: Request) -> int:
        """Count the numbers in one member's answer."""
        return 0

    def data_ranks(self, request: Request) -> PyTree[int]:
        return jax.tree.map(lambda _: 2, request.data)

    def ranks(self, request: Request) -> Request:
        problem, init, _ = request
        return Request(problem.ranks, init and init.ranks, self.data_ranks(request))


def prepare(
    model: Model,
    method: Method | None,
    evidence: ArrayLike | None = None,
    init: Result | ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    solver: Solver | None = None,
    budget: float | None = None,
    solves: float = 1,
) -> tuple[Method, Solver, Request]:
    """Check the arguments, and choose a method that can afford `solves` of each member."""
    check_types(model, method)
    evidence = as_evidence(model, evidence)
    if budget is not None and (method is not None or solver is not None):
        raise ValueError("budget is for the default method. Leave it out, or name no method.")
    if method is None and isinstance(solver, OnChip):
        raise ValueError(f"{solver} cannot run the default's tests. Name a method, such as TAP().")
    if method is None and solver is not None:
        method = Naive() if is_compatible(model.outline, Naive()) else Bethe()
    elif method is None:
        method = default_method(model.outline, budget, solves)
    problem = Problem(model, evidence, model.plans())
    request = Request(problem, _as_start(model, method, init))
    return method, chosen_solver(model, method, tol, max_steps, solver), request


def run(query: Query, request: Request) -> PyTree:
    """Answer for each member, by a method that is planned for this call."""
    model, evidence = request.problem[:2]
    if evidence is not None:
        query = query.replace(method=query.method.specialised(model.outline, evidence))
    kind = hash((type(query), type(query.method), model.outline))
    if (
        (hopeful := query.hopeful(model))
        and kind not in _DISAPPOINTED
        and not is_traced((query, request))
    ):
        answer = _launch(hopeful, request)
        if not is_traced(answer):
            if query.is_sound(answer):
                return answer
            _DISAPPOINTED.add(kind)
    return _launch(query, request)


_DISAPPOINTED: set[int] = set()  # their full programs are compiled, so hope would save nothing


@jax.jit
def _has_no_failure(answer: PyTree[Array]) -> Flag:
    """Every query marks a failure, by a NaN or by a flag that is false."""
    marks = (leaf if leaf.dtype == bool else leaf == leaf for leaf in jax.tree.leaves(answer))
    return jnp.array([mark.all() for mark in marks]).all()


def _launch(query: Query, request: Request) -> PyTree:
    """The batch is compiled whole, or for threads, or to be streamed."""
    model, evidence = request.problem[:2]
    alone = model.offset.size == 1 and (evidence is None or evidence.size == model.size)
    seconds = query.work(model) / WORK_A_SECOND
    if alone and request.init is None and request.data is None and seconds < PATIENCE:
        return _compiled(query, request)
    request = numbered(query, request) if query.is_random else request
    check_compatible(model.outline, query.method)
    sizes = query.workspace(request), query.answer_size(request) * model.dtype.itemsize
    return run_batch(
        lambda part: _compiled(query, part), request, query.ranks(request), *sizes, seconds
    )


def numbered(query: Query, request: Request) -> Request:
    """Give each member its place in the whole batch, which outlasts any split of it."""
    batch_count(request, ranks := query.ranks(request))
    shape = batch_shape(request, ranks)
    member: Any = np.arange(math.prod(shape), dtype=np.uint32).reshape(shape)
    return request._replace(problem=request.problem._replace(member=member))


@jax.jit
def _compiled(query: Query, request: Request) -> PyTree[Array]:
    model = request.problem.model
    check_compatible(model.outline, query.method)
    try:
        sizes = query.workspace(request), query.answer_size(request) * model.dtype.itemsize
        return map_batch(query.answer, request, query.ranks(request), *sizes)
    except UnsupportedError as lack:
        remedy = "Naive() or Gibbs(), which need only the energy"
        raise refusal(model.outline, query.method, lack, remedy) from None


@standard_promotion()
def map_batch(
    function: Callable[[PyTree], PyTree],
    tree: PyTree[Array],
    ranks: PyTree[int],
    workspace: int,
    answer_bytes: int = 0,
) -> PyTree:
    """Map over the members, on each device."""
    tree, count = in_current_precision(tree), batch_count(tree, ranks)
    require_memory(
        2 * count * answer_bytes + workspace,
        f"This job, on a batch of {count:,},",
        "Use a smaller batch or a cheaper method; for correlations, pick entries with `indices=`.",
    )
    return on_each_device(lambda part: map_members(function, part, ranks, workspace), tree, ranks)


def solve_member(method: Method, problem: Problem, init: Start | None = None) -> Result:
    """Solve by the usual solver, for a ln Z without the model's constant."""
    result = method.solve(problem, init, usual_solver(problem.model, method))
    return result.replace(converged=result.converged & problem.is_posed())


def as_mean(model: Model, mean: Any, name: str = "mean") -> Float[Array, "*batch n"]:
    """Check means in the model's coding, or marginals if it has more than two states."""
    traced = is_traced(mean)
    mean = jnp.asarray(mean, model.dtype) if traced else np.asarray(mean, model.dtype)
    shape = model.variables.statistic_shape
    if mean.shape[-2:] == model.mean_shape != (model.size,):
        mean = mean.reshape(*mean.shape[:-2], model.size)
    if mean.shape[-len(shape) :] != shape:
        raise ValueError(
            f"{name} has shape {mean.shape}, but for this model it must end in {shape}. "
            f"Pass an array shaped like result.{'mean' if len(shape) == 1 else 'marginals'}."
        )
    low, high = model.variables.coding
    if not traced and (outside := (mean < low - 1e-6) | (mean > high + 1e-6)).any():
        place = first_true(outside)
        raise ValueError(
            f"{name}{list(place)} is {mean[place]:g}, which no distribution gives. "
            f"Keep it between {low} and {high}."
        )
    return mean


def _as_start(model: Model, method: Method, init: Result | ArrayLike | None) -> Start | None:
    if init is None:
        return None
    if isinstance(init, Result):
        expected = (model.size, int(model.state_counts.max()))
        if init.marginals.shape[-2:] != expected:
            raise ValueError(
                f"init has marginals of shape {init.marginals.shape}, but this model's end in "
                f"{expected}. Pass the result of a model with the same variables."
            )
        is_alike = init.method is not None and type(init.method.core) is type(method.core)
        start = Start(init.marginals, init.messages if is_alike else None)
        return jax.tree.map(lambda leaf: leaf.astype(model.dtype), start)
    mean = as_mean(model, init, "init")
    if len(model.variables.statistic_shape) == 2:
        return Start(mean)
    up = model.variables.numbered(mean)
    return Start((jnp if is_traced(mean) else np).stack([1 - up, up], axis=-1))
