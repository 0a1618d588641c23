"""TAP with each member's whole solve in one GPU kernel, against XLA's own loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import mfjax as mf
from benchmarks.measure import glass, ms, require_close, seconds, warm
from mfjax.solve.solvers import Implicit

SHAPES = [(65536, 64), (16384, 16), (1, 16), (5000, 23), (16384, 128)]


def means(model, solver):
    return mf.infer(model, mf.TAP(), solver=solver).mean


@jax.jit
@jax.grad
def gradient(model, solver):
    return jnp.sum(means(model, solver) ** 2)


def rows(settings):
    if not (settings.quick or jax.default_backend() == "gpu"):
        return
    shapes = [(2, 16)] if settings.quick else SHAPES
    for shape in shapes:
        yield compare("Means", means, *shape)
    yield compare("Gradient", lambda *arguments: gradient(*arguments).h, *shapes[0])


def compare(job, function, batch, n):
    model = mf.Ising(*glass(batch, n, 0.7))
    calls = [partial(function, model, solver) for solver in (mf.OnChip(), Implicit(1e-5, 5000))]
    cold, (on_chip, by_xla) = seconds(calls[0]), warm(*calls, budget=0.3)
    # A rare glass has two minima, and rounding may choose.
    gaps = np.abs(calls[0]() - calls[1]()).max(axis=-1)
    return {
        "Job": f"{job}, {batch:,} × {n}",
        "`OnChip`, ms": ms(on_chip),
        "XLA, ms": ms(by_xla),
        "Speed-up": f"{by_xla / on_chip:.1f}×",
        "First call, s": f"{cold:.1f}",
        "Difference": require_close(job, np.quantile(gaps, 0.99), 0, 1e-3),
    }
