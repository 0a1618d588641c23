"""Run a batch from the host a piece at a time, so that it need not fit on the device."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from mfjax.solve.batch import batch_shape, owns_first_axis, piece_starts


def stream(
    function: Callable[..., Any],
    arguments: tuple,
    ranks: PyTree[int],
    members: int,
    advance: Callable[[float], None] = lambda share: None,
) -> Any:
    """Call `function` on about `members` at a time, and join its answers in NumPy arrays."""
    shape = batch_shape(arguments, ranks)
    if math.prod(shape) <= max(1, members):
        return jax.device_get(function(*arguments))
    starts, width = piece_starts(shape[0], math.ceil(math.prod(shape) / max(1, members)))
    owners = owns_first_axis(arguments, ranks)

    def launch(start: int) -> Any:
        def cut(leaf: Any, owns: bool) -> Any:
            return leaf[start : start + width] if owns else leaf

        return function(*jax.tree.map(cut, arguments, owners))

    # The next piece is under way while this one is fetched.
    ahead = launch(0)
    joined = jax.tree.map(lambda leaf: np.empty((shape[0], *leaf.shape[1:]), leaf.dtype), ahead)
    for place, start in enumerate(starts.tolist(), 1):
        answer, ahead = ahead, launch(int(starts[place])) if place < len(starts) else None
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(answer)):
            whole[start : start + width] = part
        advance(1 / len(starts))
    return joined
