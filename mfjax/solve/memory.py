"""How much memory a job may take."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np

from mfjax.arrays import first_true
from mfjax.errors import TooLargeError
from mfjax.solve.process import host_bytes

BLOCK_BYTES = 2**28
MAX_STORED = 2**21  # numbers in a state


@cache
def device_bytes() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_bytes()


def piece_bytes() -> int:
    """Return the workspace past which a batch is taken a piece at a time."""
    return BLOCK_BYTES if jax.default_backend() == "cpu" else device_bytes() // 4


def sparing(function: Callable, state: jax.Array) -> Callable:
    """On a large state, have a gradient redo the work, where it would store every part of it."""
    return jax.checkpoint(function) if state.size > MAX_STORED else function


def is_streamed(byte_count: int) -> bool:
    return byte_count > BLOCK_BYTES and byte_count > device_bytes() // 4


def stays_on_host(array: object) -> bool:
    """Say whether this is a NumPy array so large that it is streamed, and never copied whole."""
    return isinstance(array, np.ndarray) and is_streamed(array.nbytes)


def first_where(test: Callable[[Any], Any], array: Any, rank: int) -> tuple[int, ...] | None:
    """Locate the first entry that `test` marks, a block of the first batch axis at a time."""
    if array.ndim <= rank or array.nbytes <= BLOCK_BYTES or not isinstance(array, np.ndarray):
        return first_true(np.asarray(marks)) if np.any(marks := test(array)) else None
    step = max(1, BLOCK_BYTES * len(array) // array.nbytes)
    for start in range(0, len(array), step):
        if np.any(marks := test(array[start : start + step])):
            first, *others = first_true(marks)
            return start + first, *others
    return None


def require_memory(needed: float, job: str, remedy: str, host: bool = False) -> None:
    if needed > BLOCK_BYTES and needed > (room := host_bytes() if host else device_bytes()):
        raise TooLargeError(
            f"{job} needs about {needed / 1e9:,.1f} GB of memory, and this process may use "
            f"{room / 1e9:,.1f} GB. {remedy}"
        )
