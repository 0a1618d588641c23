"""A failure is never silent: a plain call warns once, with the count and a remedy."""

import warnings

import jax
import numpy as np
from jaxtyping import Array, Bool

from mfjax.errors import ConvergenceWarning
from mfjax.methods.base import Method, Result


def warn_of_failures(
    converged: Bool[Array, " *batch"], method: Method, result: Result | None = None
) -> None:
    """Warn once, unless the call is being traced and nothing is known yet."""
    flags = _if_known(converged)
    if flags is None or flags.all():
        return
    message = f"{method} did not converge on {np.count_nonzero(~flags):,} of {flags.size:,} models."
    failed = ~flags
    if result is not None and (no_state := _if_known(result.log_z == -np.inf)) is not None:
        proven = np.asarray(_if_known(result.contradiction))
        if proven.any():
            message += (
                f" In {proven.sum():,}, the zeros and the evidence are a contradiction: no state "
                "is possible, and Z = 0. Check the evidence against the tables."
            )
        if (no_state & ~proven).any():
            message += (
                f" In {(no_state & ~proven).sum():,}, it found no feasible start that avoids every "
                "zero, so its ln Z is -inf. Pass a possible state as `init`, or use Bethe()."
            )
        failed &= ~no_state
    if failed.any():
        message += (
            " Check that the parameters are finite and the evidence is possible; "
            "then raise max_steps, loosen tol, use float64 or try another method."
        )
    warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _if_known(flags: Array) -> np.ndarray | None:
    """Among several processes, each speaks for its own members."""
    known = flags.to_concrete_value() if isinstance(flags, jax.core.Tracer) else flags
    if isinstance(known, jax.Array) and not known.is_fully_addressable:
        return np.concatenate([np.ravel(shard.data) for shard in known.addressable_shards])
    return None if known is None else np.asarray(known)
