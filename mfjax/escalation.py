"""Take the default's stages from the host, so that each is compiled only if a member needs it."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from mfjax.arrays import is_sharded, is_traced, or_nan, standard_promotion
from mfjax.dispatch import Query, Request, run
from mfjax.failures import if_known
from mfjax.methods.base import Result, Start
from mfjax.methods.compatibility import is_compatible
from mfjax.methods.default.method import Default, better, numbered
from mfjax.methods.default.stages import GOOD, Stage
from mfjax.progress import LESS, progress_bar
from mfjax.solve.batch import member_at
from mfjax.solve.streaming import on_threads, thread_count

Place = tuple[int, ...]


def escalated(query: Query, request: Request) -> Result:
    """Run a query whose answer is a `Result`, and say which method gave it."""
    default = query.method
    if not isinstance(default, Default) or not _is_at_hand(request):
        return run(query, request).replace(method=default.without_tracers())
    first = run(query.replace(method=default.stages[0]), request)
    if (errors := if_known(first.error)) is None:
        return run(query, request).replace(method=default)
    if not (waiting := _places(errors > GOOD)):
        return first.replace(method=default.stages[0].method)

    whole, ranks = _numbered(first), query.ranks(request)
    own_ranks = jax.tree.map(lambda leaf: leaf.ndim - errors.ndim, whole)
    best = {place: member_at(whole, own_ranks, place) for place in waiting}
    by_stage = {0: first}  # of a lone model: the members of a batch run on threads at once

    def attempt(number: int, place: Place) -> None:
        member = member_at(request, ranks, place)
        problem = member.problem
        stage = default.stages[number].specialised(problem.model.outline, problem.evidence)
        if is_compatible(problem.model.outline, stage):
            start = Start(jax.lax.stop_gradient(best[place].marginals))
            found = run(query.replace(method=stage), member._replace(init=start))
            best[place] = _better(best[place], found, number)
            if not errors.ndim:
                by_stage[number] = found

    for number, stage in list(enumerate(default.stages))[1:]:
        _for_each(partial(attempt, number), waiting, stage, request)
        waiting = [place for place in waiting if best[place].error > GOOD]
    if not errors.ndim:
        number = int(best[()].stage)
        return by_stage[number].replace(method=default.stages[number].method)
    return _with_members(whole, best).replace(method=default)


def run_as_chosen(query: Query, request: Request, chosen: Callable[[], Result]) -> PyTree:
    """Answer another query, with values and flags, by the method that `infer` has `chosen`."""
    default = query.method
    if not isinstance(default, Default) or not _is_at_hand(request):
        return run(query, request)
    if if_known((result := chosen()).converged) is None:
        return run(query, request)

    def by(stage: Stage, request: Request) -> PyTree:
        return run(query.replace(method=stage.method, solver=stage.limited(query.solver)), request)

    if result.stage is None:
        answer = by(next(s for s in default.stages if s.method is result.method), request)
    else:
        ranks, stages, own = query.ranks(request), np.asarray(result.stage), {}
        for place in _places(result.converged & (stages > 0)):
            own[place] = by(default.stages[stages[place]], member_at(request, ranks, place))
        answer = _with_members(by(default.stages[0], request), own)
    return _where_passed(result.converged, *answer)


def _is_at_hand(request: Request) -> bool:
    """Under `grad` alone the values are known, but not under `jit` or `vmap`."""
    leaves = jax.tree.leaves(request)
    known = (x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x for x in leaves)
    return all(leaf is not None and not is_sharded(leaf) for leaf in known)


def _places(marks: Array | np.ndarray) -> list[Place]:
    return list(map(tuple, np.argwhere(np.asarray(marks)).tolist()))


def _for_each(
    attempt: Callable[[Place], None], places: list[Place], stage: Stage, request: Request
) -> None:
    label = f"{stage.method.name} on {len(places):,} ({LESS})"
    with progress_bar(label, len(places) if len(places) > 1 else None, bool(places)) as advance:

        def step(place: Place) -> None:
            attempt(place)
            advance(1)

        on_threads(step, places[:1], 1)  # which compiles it, once
        on_threads(step, places[1:], 1 if is_traced(request) else thread_count(0))


def _with_members(whole: PyTree[Array], members: dict[Place, PyTree[Array]]) -> PyTree[Array]:
    def put(leaf: Array, *parts: Array) -> Array:
        index = tuple(np.array(list(members)).T)
        if is_traced((leaf, parts)):
            return leaf.at[index].set(jnp.stack(parts))
        host = np.array(leaf)  # JAX would compile for each count of members
        host[index] = parts
        return jax.device_put(host)

    return jax.tree.map(put, whole, *members.values()) if members else whole


@jax.jit
@standard_promotion()
def _where_passed(passed: Array, values: Array, converged: Array) -> tuple[Array, Array]:
    marks = passed.reshape(passed.shape + (1,) * (values.ndim - passed.ndim))
    return or_nan(marks, values), passed & converged


_better, _numbered = (jax.jit(standard_promotion()(f)) for f in (better, numbered))
