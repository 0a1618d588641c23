"""Run a batch from the host in pieces: to use every core, or because it does not fit the device."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import jax
import numpy as np
from jaxtyping import PyTree

from mfjax.arrays import byte_count, is_sharded, is_traced
from mfjax.progress import LESS, progress_bar
from mfjax.solve.batch import batch_count, batch_shape, owns_first_axis, piece_starts
from mfjax.solve.memory import device_bytes, piece_bytes, require_memory, stays_on_host
from mfjax.solve.process import core_count
from mfjax.tuning import THREAD_BYTES

PATIENCE, MAX_REPORTS = 5, 1000  # the seconds from which a job shows its progress, and how often
ALIGNMENT = 64  # bytes, at which the CPU takes an array from NumPy without a copy


def run_batch(
    function: Callable[[PyTree], PyTree],
    tree: PyTree,
    ranks: PyTree[int],
    workspace: int,
    answer_bytes: int,
    seconds: float = 0,
) -> PyTree:
    """Call a compiled function of a batch: whole, on several threads, or streamed from the host.

    The sizes and the expected `seconds` are those of one member.
    """
    leaves, on_cpu = jax.tree.leaves(tree), jax.default_backend() == "cpu"
    if is_traced(leaves) or any(map(is_sharded, leaves)):
        return function(tree)
    count = batch_count(tree, ranks)
    threads = thread_count(workspace)
    if any(map(stays_on_host, leaves)):
        require_memory(count * answer_bytes, "The answer", "Take the batch in parts.", host=True)
        pieces = -(-(byte_count(leaves) + count * answer_bytes) // piece_bytes())
        return stream(function, tree, ranks, pieces, threads)
    has_room = 4 * count * answer_bytes <= device_bytes()
    if on_cpu and has_room and count * seconds >= PATIENCE:
        pieces = int(min(count, MAX_REPORTS, threads * -(-count * seconds // PATIENCE)))
        label = f"Solving {count:,} ({LESS})"
        with progress_bar(label, 1 if pieces > 1 else None, True) as advance:
            return jax.device_put(stream(function, tree, ranks, pieces, threads, advance))
    threads = min(threads, count, count * workspace // THREAD_BYTES)
    if not on_cpu or threads < 2 or not has_room:
        return function(tree)
    return jax.device_put(stream(function, tree, ranks, threads, threads))


def stream(
    function: Callable[[PyTree], PyTree],
    tree: PyTree,
    ranks: PyTree[int],
    pieces: int,
    threads: int = 1,
    advance: Callable[[float], None] = lambda share: None,
) -> PyTree:
    """Call `function` on pieces of the first batch axis, and join its answers in NumPy arrays.

    XLA runs a program's loops one after another, but programs from different threads at once.
    """
    shape = batch_shape(tree, ranks)
    if not shape or min(pieces, shape[0]) <= 1:
        return jax.device_get(function(tree))
    starts, width = piece_starts(shape[0], pieces)
    owners = owns_first_axis(tree, ranks)
    on_host = jax.tree.map(lambda leaf, owns: np.asarray(leaf) if owns else leaf, tree, owners)

    def launch(start: int) -> PyTree:
        def cut(leaf: PyTree, owns: bool) -> PyTree:
            return leaf[start : start + width] if owns else leaf

        return function(jax.tree.map(cut, on_host, owners))

    first = launch(0)  # compiled here, once
    if is_traced(first):
        return function(tree)
    joined = jax.tree.map(lambda leaf: _empty((shape[0], *leaf.shape[1:]), leaf.dtype), first)

    def finish(start: int) -> None:
        answer, overlap = launch(start) if start else first, -start % width
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(answer)):
            whole[start + overlap : start + width] = np.asarray(part)[overlap:]
        advance(1 / len(starts))

    on_threads(finish, starts.tolist(), threads)
    return joined


def on_threads(function: Callable, items: Iterable, threads: int) -> list:
    settings = jax.config.values

    def call(item: object) -> object:
        with _adopted(settings):
            return function(item)

    if threads == 1:
        return list(map(function, items))
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(cancel_futures=True)  # so that an interrupt does not wait for the rest


def thread_count(workspace: int) -> int:
    cores = core_count() if jax.default_backend() == "cpu" else 2
    return min(cores, 1 + device_bytes() // (4 * workspace + 1))


@contextmanager
def _adopted(settings: dict[str, object]) -> Iterator[None]:
    """Enter the contexts of another thread, such as `jax.enable_x64`: each has its own."""
    with ExitStack() as stack:
        for name, value in jax.config.values.items():
            if settings[name] != value and hasattr(jax, context := name.removeprefix("jax_")):
                stack.enter_context(getattr(jax, context)(settings[name]))
        yield


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    room = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % ALIGNMENT)
