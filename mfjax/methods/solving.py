"""Choose the solver for a call, and check its options."""

import numbers
from functools import lru_cache

import numpy as np

from mfjax.arrays import is_traced
from mfjax.interactions.dense import Dense
from mfjax.methods.base import Method
from mfjax.methods.mean_field import MeanField
from mfjax.models.base import Model
from mfjax.solve.implicit import default_tol
from mfjax.solve.solvers import Implicit, OnChip, Solver, Unrolled

_implicit = lru_cache(Implicit)


def usual_solver(model: Model, method: Method) -> Implicit:
    return _implicit(default_tol(model.dtype), method.core.MAX_STEPS)


def chosen_solver(
    model: Model,
    method: Method,
    tol: float | None,
    max_steps: int | None,
    solver: Solver | None,
) -> Solver:
    if tol is not None and (is_traced(tol) or not tol >= 0):
        raise ValueError(f"tol must be a plain number from 0 up, such as 1e-5, not {tol}.")
    if solver is not None and not isinstance(solver, Solver):
        raise TypeError(f"Expected a solver, not {solver!r}. Pass one, such as mf.Unrolled(5).")
    if isinstance(solver, Unrolled):
        if not method.core.ITERATES:
            raise ValueError(f"{method} takes no steps to unroll. Use Naive(), TAP() or Bethe().")
        if max_steps is not None:
            raise ValueError(f"{solver} has its own number of steps. Leave out max_steps.")
        return solver.replace(
            tol=(solver.tol or default_tol(model.dtype)) if tol is None else float(tol)
        )
    steps = method.core.MAX_STEPS if max_steps is None else max_steps
    if not isinstance(steps, numbers.Integral) or steps < 0:
        raise ValueError(f"max_steps must be a plain whole number from 0 up, not {steps}.")
    stopping = default_tol(model.dtype) if tol is None else float(tol), min(int(steps), 2**30)
    if not isinstance(solver, OnChip):
        return solver or _implicit(*stopping)
    if need := _lacking_on_chip(model, method):
        raise ValueError(f"OnChip() needs {need}. Leave out `solver`.")
    return _on_chip(*stopping, model.size)


@lru_cache
def _on_chip(tol: float, max_steps: int, size: int) -> OnChip:
    return OnChip().replace(tol=tol, max_steps=max_steps, size=size)


def _lacking_on_chip(model: Model, method: Method) -> str | None:
    outline, most = model.outline, OnChip.MAX_SPINS
    if not isinstance(method.core, MeanField):
        return f"a mean field method, such as TAP(), not {method}"
    if type(outline.couplings) is not Dense:
        return f"an Ising model, not {outline.name}"
    if outline.size > most:
        return f"at most {most} spins, not {outline.size:,}"
    return None if model.dtype == np.float32 else f"float32, not {model.dtype}"
