"""Time and error of each Plefka order."""

import jax
import jax.numpy as jnp
import numpy as np

import mfjax as mf
from benchmarks.measure import glass, ms, seconds, warm

REPEATS = 10


def rows(settings):
    h, w = jax.device_put(glass(1, 16 if settings.quick else 256, 0.25))
    large = mf.Ising(h[0], w[0])
    with jax.enable_x64():
        small = mf.Ising(*(array.astype(float) for array in glass(30, 16, 0.25)))
        exact = np.asarray(mf.infer(small, mf.Exact()).marginals)

    for order in range(1, 4 if settings.quick else 8):
        method = mf.Plefka(order)
        row = {"Method": f"`{method}`", **accuracy(small, exact, method)}
        if order <= 5:
            cold = seconds(lambda method=method: mf.infer(large, method))
            step, product = warm(repeated(step_of(method), large), repeated(product_of, large))
            row |= {"First call at 256, s": f"{cold:.1f}", "Step at 256, ms": ms(step / REPEATS)}
            row["In matrix products"] = f"{step / product:.1f}"
        yield row
    yield {"Method": "`Bethe()`", **accuracy(small, exact, mf.Bethe())}


def accuracy(models, exact, method):
    with jax.enable_x64():
        error = np.abs(np.asarray(mf.infer(models, method).marginals) - exact).mean()
        (solve,) = warm(lambda: mf.infer(models, method), budget=0.2)
    return {"Error at 16": f"{error:.1e}", "30 solves at 16, ms": ms(solve)}


def step_of(method):
    return lambda model: (mf.fixed_point_map(model, method), jnp.tanh(model.h))


def product_of(model):
    return lambda matrix: jnp.matmul(model.w, matrix, precision="highest"), model.w


def repeated(prepare, model):
    """Run a step several times in one program, as the solver does."""

    @jax.jit
    def run(model):
        step, start = prepare(model)
        return jax.lax.fori_loop(0, REPEATS, lambda _, state: step(state), start)

    return lambda: run(model)
