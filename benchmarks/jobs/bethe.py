"""Belief propagation on spins, against PGMax at the same accuracy."""

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import glass, grid, ms, require_close, warm
from benchmarks.peers.pgmax_client import time_pgmax


def rows(settings):
    for batch, n in [(4, 8)] if settings.quick else [(256, 16), (32, 64), (1, 256)]:
        model = mf.Ising(*glass(batch, n, 0.5))
        yield {"Model": f"{batch} × {n} spins", **compare(settings, model)[0]}
    side = 8 if settings.quick else 256
    yield {"Model": f"{side} × {side} grid", **compare(settings, mf.SparseIsing(*grid(side)))[0]}


def reference(model, evidence=None):
    """Polish our solution in float64. From a cold start, it might reach another of several."""
    start = mf.infer(model, mf.Bethe(), evidence)
    with jax.enable_x64():
        precise = jax.tree.map(lambda leaf: leaf.astype(float), model)
        return np.asarray(mf.infer(precise, mf.Bethe(), evidence, start).marginals)


def compare(settings, model, evidence=None):
    """Return the cells of a row, and the speed-up if PGMax reaches the same answer."""
    result, truth = mf.infer(model, mf.Bethe(), evidence), reference(model, evidence)
    gap = require_close(repr(model), result.marginals, truth, 1e-2)
    (ours,) = warm(lambda: mf.infer(model, mf.Bethe(), evidence))
    cells = {"mfjax, ms": ms(ours), "Steps": int(result.steps.max()), "From float64": gap}
    goal = max(1e-5, np.abs(result.marginals - truth).max())
    peer = settings.pgmax and time_pgmax(settings.pgmax, model, evidence, truth, goal)
    if not peer:
        return cells, None
    ratio = peer["seconds"] / ours
    cells |= {"PGMax, ms": ms(peer["seconds"]), "Iterations": peer["iterations"]}
    return cells | {"Speed-up": f"{ratio:.1f}×"}, ratio
