"""Error against time for each approximation, on each kind of model."""

import numpy as np

import mfjax as mf
from benchmarks import problems
from benchmarks.measure import glass, ms, warm

METHODS = [mf.Naive(), mf.TAP(), mf.Plefka(3), mf.AdaptiveTAP(), mf.Bethe()]


def small():
    model = mf.Ising(*(array[0] for array in glass(1, 16, 1.0)))
    return model, problems.exact(model)


KINDS = {
    "16-spin glass, β = 1": small,
    "100-spin glass, β = 0.5": lambda: problems.dense_glass(100, 0.5),
    "100-spin glass, β = 1": lambda: problems.dense_glass(100, 1.0),
    "100-spin glass, β = 1.5": lambda: problems.dense_glass(100, 1.5),
    "100-spin ferromagnet": problems.curie_weiss,
    "40 × 40 grid, mixed": problems.mixed_grid,
    "40 × 40 grid, twice as strong": lambda: problems.mixed_grid(strength=2),
    "40 × 40 ferromagnet": problems.ordered_grid,
    "Potts, 30 × 5": problems.potts,
}


def rows(settings):
    for kind, build in [] if settings.quick else KINDS.items():
        model, truth = build()
        yield {"Model": kind} | {method.name: cell(model, method, truth) for method in METHODS}


def cell(model, method, truth):
    spins_only = method in (mf.Plefka(3), mf.AdaptiveTAP())
    if (
        spins_only
        and isinstance(model, mf.Potts)
        or method == mf.AdaptiveTAP()
        and model.size > 500
    ):
        return "–"
    result = mf.infer(model, method)
    (time,) = warm(lambda: mf.infer(model, method), budget=0.2)
    text = f"{np.mean(problems.error(result, truth)):.1e}, {ms(time)}"
    return text if result.converged else f"({text})"
