"""Take the schemes in turn, so that message passing needs no tuning."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller

import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from mfjax.arrays import (
    Flag,
    Vector,
)
from mfjax.solve.fixed_point import NUDGE
from mfjax.solve.implicit import Root, Stopping
from mfjax.solve.loop import anywhere, runs_on_cpu
from mfjax.solve.propagation.anderson import extrapolated
from mfjax.solve.propagation.network import (
    InLogs,
    Network,
)
from mfjax.solve.propagation.newton import NEWTON_STEPS, finished
from mfjax.solve.propagation.plain import DAMPED_PATIENCE, iterate_plainly
from mfjax.solve.rules import one_by_one

TIGHT, MAX_NEWTON = 1e-6, 2048  # the tolerance that needs Newton's method, and its most messages


def propagate(
    network_of: Callable[[PyTree], Network],
    problem: PyTree,
    start: Vector,
    stopping: Stopping,
    hopeful: bool = False,
) -> Root:
    """Find a fixed point of the messages. The root's `log_z` is left to the caller.

    If `hopeful`, only the first scheme is compiled, and what needs another has not converged.
    """
    network = network_of(problem)
    # Hard constraints make many optima and long plateaus, where an early nudge would choose.
    nudge = jnp.where(network.is_constrained(), min(NUDGE, 100 * stopping.tol), NUDGE)
    plainly = partial(iterate_plainly, network_of, stopping)
    if (shortcut := network.shortcut() if runs_on_cpu() else None) is None:
        root = plainly(InLogs, problem, start, nudge)
    else:
        overflows = shortcut.would_overflow()
        root = plainly(methodcaller("shortcut"), problem, start, nudge, overflows)

        def redone(overflows: Flag, root: Root, *inputs: PyTree) -> Root:
            return lax.cond(overflows, lambda: plainly(InLogs, *inputs), lambda: root)

        if not hopeful:  # this is rare, and one at a time is much less to compile
            in_logs = partial(one_by_one(redone), overflows, root, problem, start, nudge)
            root = lax.cond(anywhere(overflows), in_logs, lambda: root)
    if hopeful or network.is_forest or stopping.max_steps <= DAMPED_PATIENCE:
        return root
    is_tight = start.dtype == jnp.float64 and stopping.tol < TIGHT
    has_newton = is_tight and start.size <= MAX_NEWTON and stopping.max_steps > 4 * NEWTON_STEPS
    stopping = stopping._replace(max_steps=stopping.max_steps - NEWTON_STEPS * has_newton)
    root = extrapolated(network_of, problem, start, stopping, nudge, root)
    if has_newton:
        return one_by_one(partial(finished, network_of, stopping.tol))(problem, root)
    return root
