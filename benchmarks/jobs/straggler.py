"""What one member that fails costs a batch."""

import warnings

import numpy as np

import mfjax as mf
from benchmarks.measure import glass, ms, warm


def rows(settings):
    for batch, n in [] if settings.quick else [(16384, 16), (2048, 64)]:
        h, w = glass(batch, n, 0.7)
        models = [mf.Ising(h, w)]
        # Couplings this strong are too stiff to solve, so the member runs out of steps.
        for spoiler in (np.nan, 1e5):
            models.append(mf.Ising(h, np.concatenate([w[:1] * np.float32(spoiler), w[1:]])))
        with warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning):
            clean, broken, stalled = warm(*(lambda m=m: mf.infer(m, mf.TAP()) for m in models))
            steps = mf.infer(models[-1], mf.TAP()).steps[0]
        yield {
            "Batch × spins": f"{batch:,} × {n}",
            "Clean, ms": ms(clean),
            "One NaN": f"{broken / clean:.2f}×",
            "One stalled": f"{stalled / clean:.2f}×",
            "Its steps": f"{steps:,}",
        }
