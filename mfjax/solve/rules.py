"""Derivative rules for functions that autodiff cannot see through.

`jax.custom_jvp` alone is not enough. When JAX (0.10 to 0.12) linearises a `scan` or a `lax.map`, it
inlines the function and forgets its rule, so the next derivative goes through the loop inside. A
primitive is never taken apart, so the call is wrapped in one.
"""

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from mfjax.arrays import standard_promotion


class custom_jvp:
    """Like `jax.custom_jvp`, whose first `static` arguments are not arrays."""

    def __init__(self, function: Callable, static: int = 0) -> None:
        # A rule calls the function, and its answer must have the same batch axes there as here.
        def primal(*arguments: PyTree) -> PyTree:
            return _whole(partial(function, *arguments[:static]), *arguments[static:])

        update_wrapper(self, function)
        self.static, self.function = static, jax.custom_jvp(primal, tuple(range(static)))

    def defjvp(self, rule: Callable, symbolic_zeros: bool = False) -> Callable:
        self.function.defjvp(standard_promotion()(rule), symbolic_zeros)
        return rule

    def __call__(self, *arguments: PyTree) -> PyTree:
        return _whole(partial(self.function, *arguments[: self.static]), *arguments[self.static :])


def quickly(quick: Callable, general: Callable) -> Callable:
    """Take the value from `quick`, and the derivatives from `general`, which has the same value."""
    function = custom_jvp(quick)

    @partial(function.defjvp, symbolic_zeros=True)
    def rule(primals: tuple, tangents: tuple) -> tuple:
        return function(*primals), along(general, primals, tangents)

    return function


def along(function: Callable, point: tuple, tangent: PyTree) -> PyTree:
    """Differentiate `function(*point)` in only those leaves that have a tangent."""
    leaves, structure = jax.tree.flatten(point)
    changes = {
        place: change
        for place, change in enumerate(jax.tree.leaves(tangent))
        if not isinstance(change, SymbolicZero)
    }

    # Recomputed on the way back: a gradient then stores the point, and nothing more.
    @partial(jax.checkpoint, prevent_cse=False)
    def of_moved(moved: dict[int, Array]) -> PyTree:
        return function(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))

    return jax.jvp(of_moved, ({place: leaves[place] for place in changes},), (changes,))[1]


def one_by_one(function: Callable) -> Callable:
    """Have `vmap` take the members in turn, so that each can skip work by a `cond`."""
    return partial(_whole, function, in_turn=True)


def _whole(function: Callable, *arguments: PyTree, in_turn: bool = False) -> PyTree:
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    answers = _whole_p.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr, in_turn=in_turn)
    return jax.tree.unflatten(jax.tree.structure(shapes), answers)


def _evaluate(*arrays: Array, jaxpr: ClosedJaxpr, in_turn: bool = False) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*arrays)


def _differentiate(
    arrays: Sequence[Array], tangents: Sequence[Any], jaxpr: ClosedJaxpr, in_turn: bool
) -> tuple:
    changes = {place: t for place, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def of_moved(moved: dict[int, Array]) -> list[Array]:
        return _evaluate(*(moved.get(place, a) for place, a in enumerate(arrays)), jaxpr=jaxpr)

    answers, slopes = jax.jvp(of_moved, ({place: arrays[place] for place in changes},), (changes,))
    return answers, [
        ad.Zero(jax.typeof(answer).to_tangent_aval()) if slope.dtype == jax.dtypes.float0 else slope
        for answer, slope in zip(answers, slopes)
    ]


def _batch(
    axis: Any,
    arrays: Sequence[Array],
    places: Sequence[int | None],
    jaxpr: ClosedJaxpr,
    in_turn: bool,
) -> tuple:
    bind = partial(_whole_p.bind, jaxpr=jaxpr, in_turn=in_turn)
    if all(place is None for place in places):
        return bind(*arrays), [None] * len(jaxpr.out_avals)
    if in_turn:
        own = {
            i: jax.numpy.moveaxis(arrays[i], p, 0) for i, p in enumerate(places) if p is not None
        }
        answers = jax.lax.map(lambda own: bind(*(own.get(*a) for a in enumerate(arrays))), own)
        return answers, [0] * len(answers)
    mapped = jax.vmap(partial(_evaluate, jaxpr=jaxpr), tuple(places), spmd_axis_name=axis.spmd_name)
    answers = _whole(mapped, *arrays)
    return answers, [0] * len(answers)


_whole_p = Primitive("mfjax_whole")
_whole_p.multiple_results = True
_whole_p.def_impl(_evaluate)
_whole_p.to_lojax = _evaluate  # type: ignore[method-assign]
_whole_p.def_effectful_abstract_eval(lambda *_, jaxpr, in_turn: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_whole_p] = _differentiate
batching.fancy_primitive_batchers[_whole_p] = _batch
mlir.register_lowering(_whole_p, mlir.lower_fun(_evaluate))
