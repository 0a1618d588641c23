"""Map a function of one member over broadcast batch axes, in bounded memory and with few axes.

On the CPU, XLA hands reductions and products to YNNPACK, which has killed the process on arrays
of 7 or 8 axes (up to jaxlib 0.11.2 at least, github.com/jax-ml/jax/issues/39257). So no axes pile
up here. Tables are flat, whatever their width; every map goes through `map_in_pieces`; and of maps
within maps only the outermost is vectorised, or two if the inner one is over the directions of a
derivative.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from mfjax.solve.memory import piece_bytes

MAP_AXES, DIRECTION_AXES = 1, 2

_vectorised_axes = ContextVar("vectorised_axes", default=0)


def batch_shape(tree: PyTree[Array], ranks: PyTree[int]) -> tuple[int, ...]:
    """Broadcast the axes of each leaf that come before its last `rank`."""
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(ranks))
    return np.broadcast_shapes(*(leaf.shape[: leaf.ndim - rank] for leaf, rank in pairs))


def batch_count(tree: PyTree, ranks: PyTree) -> int:
    try:
        return math.prod(batch_shape(tree, ranks))
    except ValueError:
        shapes = jax.tree.map(lambda leaf, rank: leaf.shape[: leaf.ndim - rank], tree, ranks)
        found = {s for s in jax.tree.leaves(shapes, lambda s: type(s) is tuple) if s}
        raise ValueError(
            f"The batch axes of the model and the other arguments do not broadcast: {found}. "
            "Give each leading axis one length, or length 1 to share along it."
        ) from None


def owns_first_axis(tree: PyTree[Array], ranks: PyTree[int]) -> PyTree[bool]:
    """Mark the leaves that are not shared along the first batch axis."""
    shape = batch_shape(tree, ranks)
    return jax.tree.map(
        lambda leaf, rank: 0 < leaf.ndim - rank == len(shape) and len(leaf) == shape[0], tree, ranks
    )


def piece_starts(count: int, pieces: int) -> tuple[np.ndarray, int]:
    """The last piece overlaps its neighbour: a shorter one would be compiled separately."""
    width = math.ceil(count / pieces)
    return np.minimum(np.arange(0, count, width), count - width), width


def map_members(
    function: Callable[[PyTree], PyTree], tree: PyTree[Array], ranks: PyTree[int], workspace: int
) -> PyTree:
    """Apply `function`, which takes `workspace` bytes, to each member of a batched pytree.

    A leaf that several members share is never repeated.
    """
    shape = batch_shape(tree, ranks)
    leaves, structure = jax.tree.flatten(tree)
    splits = [leaf.ndim - rank for leaf, rank in zip(leaves, jax.tree.leaves(ranks))]
    lengths = [(1,) * (len(shape) - split) + a.shape[:split] for a, split in zip(leaves, splits)]
    # Neighbouring axes that the same leaves have become one. Even one lane would pay for the masks
    # of a batched loop, so axes of length 1 go.
    owners = [
        (size, [place for place, own in enumerate(lengths) if own[axis] == size])
        for axis, size in enumerate(shape)
        if size != 1
    ]
    axes = [
        (math.prod(size for size, _ in run), places)
        for places, run in itertools.groupby(owners, lambda axis: axis[1])
    ]
    longest = max(axes, key=lambda axis: axis[0], default=None)

    def over(level: int, leaves: dict[int, Array]) -> PyTree:
        if level == len(axes):
            return function(jax.tree.unflatten(structure, leaves.values()))
        return map_in_pieces(
            lambda own: over(level + 1, leaves | own),
            {place: leaves[place] for place in axes[level][1]},
            workspace * math.prod(size for size, _ in axes[level + 1 :]),
            MAP_AXES if axes[level] is longest else 0,
        )

    def merged(place: int) -> Array:
        leaf, sizes = leaves[place], [size for size, places in axes if place in places]
        return leaf.reshape((*sizes, *leaf.shape[splits[place] :]))

    answers = over(0, {place: merged(place) for place in range(len(leaves))})
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[len(axes) :]), answers)


def map_in_pieces(
    function: Callable[[PyTree], PyTree], items: PyTree[Array], workspace: int, axes: int = MAP_AXES
) -> PyTree:
    """Like `vmap`, but a piece at a time if `workspace` bytes for each item are too many.

    Within `axes` vectorised axes already, it takes the items in turn.
    """
    with _another_axis(axes) as vectorised:
        mapped = jax.vmap(function) if vectorised else partial(lax.map, function)
        return _in_pieces(mapped, items, workspace)


@contextmanager
def _another_axis(most: int) -> Iterator[bool]:
    """Say whether there is room to vectorise what is traced inside, and if so take it."""
    room = _vectorised_axes.get() < most or jax.default_backend() != "cpu"
    token = _vectorised_axes.set(_vectorised_axes.get() + room)
    try:
        yield room
    finally:
        _vectorised_axes.reset(token)


def _in_pieces(mapped: Callable[[PyTree], PyTree], items: PyTree[Array], workspace: int) -> PyTree:
    count = len(jax.tree.leaves(items)[0])
    pieces = min(count, math.ceil(count * workspace / piece_bytes()))
    if pieces <= 1:
        return mapped(items)
    starts, width = piece_starts(count, pieces)

    @jax.checkpoint
    def piece(start: Array) -> PyTree:
        return mapped(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, width), items))

    def join(results: Array) -> Array:
        whole = results[:-1].reshape((len(starts) - 1) * width, *results.shape[2:])
        return jnp.concatenate([whole, results[-1, len(whole) - starts[-1] :]])

    return jax.tree.map(join, lax.map(piece, starts))


def jacobian(
    function: Callable[[Array], tuple[Array, PyTree]], point: Array, workspace: int
) -> tuple[Array, PyTree]:
    """Like `jacfwd` with `has_aux`, but with the new axis first and in bounded memory."""
    with _another_axis(DIRECTION_AXES):  # which `matrix_of` adds to all that is traced here
        _, derivative, extra = jax.linearize(function, point, has_aux=True)
    return matrix_of(derivative, point, workspace), extra


def matrix_of(linear: Callable[[Array], Array], like: Array, workspace: int) -> Array:
    """Stack the images of the unit vectors."""

    def image(index: Array) -> Array:
        return linear(jax.nn.one_hot(index, len(like), dtype=like.dtype))

    return map_in_pieces(image, jnp.arange(len(like)), workspace, DIRECTION_AXES)


def map_sparingly(
    function: Callable[[PyTree], PyTree], tree: PyTree[Array], ranks: PyTree[int]
) -> PyTree:
    """Like `map_members`, but each answer has only the batch axes of the leaves that it reads."""
    shape, splits = batch_shape(tree, ranks), jax.tree.map(lambda a, r: a.ndim - r, tree, ranks)
    member = jax.tree.map(lambda a, s: jax.ShapeDtypeStruct(a.shape[s:], a.dtype), tree, splits)
    jaxpr = jax.make_jaxpr(function)(member).jaxpr
    inputs = zip(jaxpr.invars, *map(jax.tree.leaves, (tree, splits)))
    axes = {id(variable): leaf.shape[:split] for variable, leaf, split in inputs}
    for equation in jaxpr.eqns:
        read = np.broadcast_shapes(*(axes.get(id(variable), ()) for variable in equation.invars))
        axes |= dict.fromkeys(map(id, equation.outvars), read)

    answers, structure = jax.tree.flatten(map_members(function, tree, ranks, 0))
    owns = (axes.get(id(variable), ()) for variable in jaxpr.outvars)
    return jax.tree.unflatten(
        structure,
        (
            answer[(0,) * (len(shape) - len(own)) + tuple(map(slice, own))]
            for answer, own in zip(answers, owns)
        ),
    )


def member_at(tree: PyTree[Array], ranks: PyTree[int], place: tuple[int, ...]) -> PyTree[Array]:
    """Take one member out of a batch."""

    def own(leaf: Array, rank: int) -> Array:
        axes = leaf.shape[: leaf.ndim - rank]
        index = tuple(i % length for i, length in zip(place[len(place) - len(axes) :], axes))
        return leaf[(*index, ...)] if axes else leaf

    return jax.tree.map(own, tree, ranks)
