"""How much memory a job may take."""

from functools import cache

import jax

from mfjax.errors import TooLargeError


@cache
def device_bytes() -> int:
    import psutil

    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total


def piece_bytes() -> int:
    """Return the workspace past which a batch is taken a piece at a time."""
    return 2**28 if jax.default_backend() == "cpu" else device_bytes() // 4


def require_memory(needed: float, job: str, remedy: str) -> None:
    if needed > piece_bytes() and needed > device_bytes():
        raise TooLargeError(
            f"{job} needs about {needed / 1e9:,.0f} GB of memory, and the device has "
            f"{device_bytes() / 1e9:,.0f} GB. {remedy}"
        )
