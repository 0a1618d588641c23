"""Map a function of one member over broadcast batch axes, in bounded memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from mfjax.solve.memory import piece_bytes


def batch_shape(tree: PyTree[Array], ranks: PyTree[int]) -> tuple[int, ...]:
    """Broadcast the axes of each leaf that come before its last `rank`."""
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(ranks))
    return np.broadcast_shapes(*(leaf.shape[: leaf.ndim - rank] for leaf, rank in pairs))


def batch_count(tree: Any, ranks: Any) -> int:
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
    function: Callable[[Any], Any], tree: PyTree[Array], ranks: PyTree[int], workspace: int
) -> Any:
    """Apply `function`, which takes `workspace` bytes, to each member of a batched pytree.

    A leaf that several members share is never repeated.
    """
    shape = batch_shape(tree, ranks)
    leaves, structure = jax.tree.flatten(tree)

    def over(shape: tuple[int, ...], leaves: list[Array]) -> Any:
        if not shape:
            return function(jax.tree.unflatten(structure, leaves))
        size, *inner = shape
        shared, own = {}, {}
        for place, (leaf, rank) in enumerate(zip(leaves, jax.tree.leaves(ranks))):
            if leaf.ndim - rank < len(shape):
                shared[place] = leaf
            elif len(leaf) != size:
                shared[place] = leaf[0]
            else:
                own[place] = leaf

        def one(own: dict[int, Array]) -> Any:
            return over(tuple(inner), [(shared | own)[place] for place in range(len(leaves))])

        if size == 1:  # even one lane would pay for the masks of a batched loop
            return jax.tree.map(lambda leaf: leaf[None], one(jax.tree.map(lambda a: a[0], own)))
        return map_in_pieces(one, own, workspace * math.prod(inner))

    return over(shape, leaves)


def map_in_pieces(function: Callable[[Any], Any], items: PyTree[Array], workspace: int) -> Any:
    """Like `vmap`, but a piece at a time if `workspace` bytes for each item are too many."""
    count = len(jax.tree.leaves(items)[0])
    pieces = min(count, math.ceil(count * workspace / piece_bytes()))
    if pieces <= 1:
        return jax.vmap(function)(items)
    starts, width = piece_starts(count, pieces)

    @jax.checkpoint
    def piece(start: Array) -> Any:
        part = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, width), items)
        return jax.vmap(function)(part)

    def join(results: Array) -> Array:
        whole = results[:-1].reshape((len(starts) - 1) * width, *results.shape[2:])
        return jnp.concatenate([whole, results[-1, len(whole) - starts[-1] :]])

    return jax.tree.map(join, lax.map(piece, starts))


def jacobian(
    function: Callable[[Array], tuple[Array, Any]], point: Array, workspace: int
) -> tuple[Array, Any]:
    """Like `jacfwd` with `has_aux`, but with the new axis first and in bounded memory."""
    _, derivative, extra = jax.linearize(function, point, has_aux=True)
    return matrix_of(derivative, point, workspace), extra


def matrix_of(linear: Callable[[Array], Array], like: Array, workspace: int) -> Array:
    """Stack the images of the unit vectors."""

    def image(index: Array) -> Array:
        return linear(jax.nn.one_hot(index, len(like), dtype=like.dtype))

    return map_in_pieces(image, jnp.arange(len(like)), workspace)
