"""Run a batch from the host in pieces: to use every core, or because it does not fit the device."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from mfjax.arrays import is_traced
from mfjax.solve.batch import batch_shape, owns_first_axis, piece_starts

ALIGNMENT = 64  # bytes, at which the CPU takes an array from NumPy without a copy


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stream(
    function: Callable[[Any], Any],
    tree: Any,
    ranks: PyTree[int],
    pieces: int,
    threads: int = 1,
    advance: Callable[[float], None] = lambda share: None,
) -> Any:
    """Call `function` on pieces of the first batch axis, and join its answers in NumPy arrays.

    XLA runs a program's loops one after another, but programs from different threads at once.
    """
    shape = batch_shape(tree, ranks)
    if not shape or min(pieces, shape[0]) <= 1:
        return jax.device_get(function(tree))
    starts, width = piece_starts(shape[0], pieces)
    owners, float64 = owns_first_axis(tree, ranks), jax.config.values["jax_enable_x64"]
    on_host = jax.tree.map(lambda leaf, owns: np.asarray(leaf) if owns else leaf, tree, owners)

    def launch(start: int) -> Any:
        def cut(leaf: Any, owns: bool) -> Any:
            return leaf[start : start + width] if owns else leaf

        with jax.enable_x64(float64):  # which each thread sets for itself
            return function(jax.tree.map(cut, on_host, owners))

    first = launch(0)  # compiled here, once
    if is_traced(first):
        return function(tree)
    joined = jax.tree.map(lambda leaf: _empty((shape[0], *leaf.shape[1:]), leaf.dtype), first)

    def finish(start: int) -> None:
        answer = launch(start) if start else first
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(answer)):
            whole[start : start + width] = part
        advance(1 / len(starts))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(finish, starts.tolist()))
    return joined


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    room = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % ALIGNMENT)
