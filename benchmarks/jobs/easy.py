"""What the default's test adds on models that a cheap method solves."""

import mfjax as mf
from benchmarks.measure import glass, grid, ms, warm


def rows(settings):
    if settings.quick:
        return
    cases = [(f"2,000 glasses of {n}", mf.Ising(*glass(2000, n, 0.5)), mf.TAP()) for n in (30, 64)]
    for name, model, method in *cases, ("256 × 256 grid", mf.SparseIsing(*grid(256)), mf.Bethe()):
        default, named = warm(
            *(lambda m=m, model=model: mf.infer(model, m) for m in (None, method))
        )
        yield {
            "Model": name,
            "Default, ms": ms(default),
            "Converged": f"{mf.infer(model).converged.mean():.0%}",
            "Named": method.name,
            "Its ms": ms(named),
            "Ratio": f"{default / named:.1f}×",
        }
