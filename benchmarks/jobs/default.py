"""The default and its estimate of the error, on hard models whose truth is known."""

import time

import jax
import numpy as np

import mfjax as mf
from benchmarks.known import FAMILIES
from benchmarks.problems import error
from mfjax.methods.compatibility import is_compatible
from mfjax.reliability import errors_of

NAMED = [mf.Naive(), mf.TAP(), mf.AdaptiveTAP(), mf.Bethe()]
WRONG, NEGLIGIBLE = 0.05, 1e-4


def rows(settings):
    everything = []
    for family, (build, count) in {} if settings.quick else FAMILIES.items():
        if settings.only not in family:
            continue
        model, truth = build(np.random.default_rng(2027), count)
        start = time.process_time()
        result = jax.block_until_ready(mf.infer(model))
        seconds = time.process_time() - start
        # Where a method is refused, or would invert large matrices, the best of the others counts.
        methods = [m for m in NAMED if is_compatible(model.outline, m)]
        methods = [m for m in methods if m != mf.AdaptiveTAP() or model.size < 500]
        named = [
            np.nan_to_num(error(mf.infer(model, m, max_steps=200), truth), nan=0.5) for m in methods
        ]
        (estimate,) = errors_of([result], model, None)
        columns = error(result, truth), min(named, key=np.mean), result.converged, estimate
        everything.append(np.array([*columns, np.full(count, seconds / count)], float))
        yield summary(family, *everything[-1])
        jax.clear_caches()
    if everything:
        yield summary("All", *np.hstack(everything))


def summary(family, errors, named, converged, estimates, seconds):
    ratios = np.maximum(estimates, NEGLIGIBLE) / np.maximum(errors, NEGLIGIBLE)
    return {
        "Family": family,
        "Models": len(errors),
        "Best named": f"{named.mean():.3f}",
        "Default": f"{errors.mean():.4f}",
        "Converged": int(converged.sum()),
        "Worst of those": f"{errors[converged > 0].max(initial=0):.3f}",
        "Estimate within 3×": int(np.sum((ratios > 1 / 3) & (ratios < 3))),
        "Wrong, and flagged": f"{sum(errors > WRONG)}, {sum(estimates[errors > WRONG] > WRONG)}",
        "CPU seconds each": f"{seconds.mean():.1f}",
    }
