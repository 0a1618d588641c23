"""What surrounds each command: JAX's settings, and errors without tracebacks."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import typer
lazy import jax

from mfjax.errors import ConvergenceWarning

DONE, NOT_CONVERGED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
CACHE_BYTES = 2**28


@contextmanager
def session(float64: bool = True) -> Iterator[None]:
    try:
        _configure_jax(float64)
        with warnings.catch_warnings():
            # The commands report failures in their own words, and can do without the cache.
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", ".*persistent compilation cache")
            yield
    except KeyboardInterrupt:
        os._exit(INTERRUPTED)  # an orderly exit would wait for the programs that are under way
    except (OSError, ValueError, MemoryError, ImportError) as error:
        complain(_explain(error))
        raise typer.Exit(BAD_INPUT) from None


def _configure_jax(float64: bool) -> None:
    jax.config.update("jax_enable_x64", float64)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_dir("mfjax")
        jax.config.update("jax_compilation_cache_dir", folder)
        _prune(folder)


def _prune(folder: str) -> None:
    """Delete the programs used longest ago. JAX's own limit fails on those cached without one."""
    with suppress(OSError):  # another command may be at it too
        entries = [(path.stat(), path) for path in Path(folder).glob("*-cache")]
        room = CACHE_BYTES
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
            if (room := room - status.st_size) < 0:
                path.unlink()


def inert(text: str) -> str:
    """Escape the control characters of a file's contents or name, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def complain(message: str) -> None:
    print(f"mfjax: {inert(message)}", file=sys.stderr)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}. Check the path and its permissions."
    if isinstance(error, MemoryError):
        return "Memory ran out. Use a smaller model or batch."
    return str(error)
