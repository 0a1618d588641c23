"""A failure is never silent: a plain call warns once, with the count and a remedy."""

import contextlib
import inspect
import warnings
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array, Bool

from mfjax.errors import ConvergenceWarning
from mfjax.methods.base import Method, Result
from mfjax.methods.default.method import Default

OUT_OF_RANGE = "its solution has negative entropy, so neither its means nor ln Z can be trusted."
STOPPING = "raise max_steps", "loosen tol"  # for the calls that take them


def warn_of_failures(
    converged: Bool[Array, " *batch"],
    method: Method,
    result: Result | None = None,
    remedies: tuple[str, ...] = (),
) -> None:
    """Warn once. `remedies` are those for an iteration among the call's own arguments."""
    if (failed := known_failures(converged)) is None:
        if result is not None and (outside := known_failures(result.in_range)) is not None:
            warn(
                f"{method} is outside its range on {outside.sum():,} of {outside.size:,} models: "
                f"{OUT_OF_RANGE} Name no method, or use Gibbs()."
            )
        return
    who = "The default" if isinstance(method, Default) else method
    message = f"{who} did not converge on {failed.sum():,} of {failed.size:,} models."
    if result is not None and (no_state := if_known(result.log_z == -np.inf)) is not None:
        proven = np.asarray(if_known(result.contradiction))
        if proven.any():
            message += (
                f" In {proven.sum():,}, the zeros and the evidence are a contradiction: no state "
                "is possible, and Z = 0. Check the evidence against the tables."
            )
        if (no_state & ~proven).any():
            message += (
                f" In {(no_state & ~proven).sum():,}, it found no feasible start that avoids every "
                "zero, so its ln Z is -inf. Use Bethe()"
                + (", or pass a possible state as `init`." if method.core.ITERATES else ".")
            )
        failed &= ~no_state
    if failed.any():
        core = method.core
        options = [*remedies, "use float64"] * core.ITERATES + [*filter(None, [core.REMEDY])]
        message += " Check that the parameters are finite and the input is possible"
        if isinstance(method, Default):
            message += ". If so, no answer passed its tests: raise the budget, or name a method."
        else:
            message += f"; then {', '.join(options)} or try another method." if options else "."
    warn(message)


def known_failures(sound: Bool[Array, " *batch"]) -> np.ndarray | None:
    """Mark the members that failed; None if none did, or if the call is being traced."""
    flags = if_known(sound)
    return None if flags is None or flags.all() else ~flags


def warn(message: str) -> None:
    """Point at the line that called the library."""
    package, frame, level, outermost = str(Path(__file__).parent), inspect.currentframe(), 1, 1
    while frame:
        file = frame.f_code.co_filename
        decorates = file == contextlib.__file__ and level == outermost + 1
        outermost = level if decorates or file.startswith(package) else outermost
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ConvergenceWarning, stacklevel=outermost + 1)


def if_known(flags: Array) -> np.ndarray | None:
    """Among several processes, each speaks for its own members."""
    known = flags.to_concrete_value() if isinstance(flags, jax.core.Tracer) else flags
    if isinstance(known, jax.Array) and not known.is_fully_addressable:
        return np.concatenate([np.ravel(shard.data) for shard in known.addressable_shards])
    return None if known is None else np.asarray(known)
