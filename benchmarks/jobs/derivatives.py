"""What derivatives of TAP cost, in solves."""

import jax

import mfjax as mf
from benchmarks.measure import glass, grid, ms, warm


def rows(settings):
    for batch, n in [(8, 8)] if settings.quick else [(16384, 16), (2048, 64), (128, 256)]:
        yield compare(f"{batch:,} × {n} spins", mf.Ising(*glass(batch, n, 0.7)), dense=True)
    if not settings.quick:
        yield compare("256 × 256 grid", mf.SparseIsing(*grid(256)), dense=False)


def compare(case, model, dense):
    @jax.jit
    def solve(model):
        return mf.infer(model, mf.TAP())

    calls = {
        "ln Z and gradient": jax.jit(jax.value_and_grad(lambda m: solve(m).log_z.sum())),
        "Gradient of a loss on the means": jax.jit(jax.grad(lambda m: (solve(m).mean ** 2).sum())),
    }
    if dense:
        calls["Covariance"] = jax.jit(lambda model: mf.covariance(model, mf.TAP()))
    base, *times = warm(*(lambda call=call: call(model) for call in [solve, *calls.values()]))
    ratios = {name: f"{time / base:.1f}×" for name, time in zip(calls, times)}
    return {"Model": case, "Solve, ms": ms(base), **ratios}
