"""How often the truth lies within two standard errors, over repeated simulations."""

import numpy as np

import mfjax as mf
from benchmarks.jobs.sparse import network

CASES = [  # spins, repeats, options
    (8, 40, {}),
    (8, 40, {"stage": "pseudolikelihood"}),
    (30, 10, {"sparse": True}),
    (24, 1, {}),
]


def rows(settings):
    for spins, repeats, options in [(8, 2, {})] if settings.quick else CASES:
        row = {}
        for missing in 0, 0.1, 0.3:
            covered = []
            for seed in range(repeats):
                model, data = network(seed, spins, 2000, 3 / spins)
                data[np.random.default_rng(seed).random(data.shape) < missing] = np.nan
                found = mf.fit(data, progress=False, **options)
                errors, pairs = found.standard_errors, np.triu(found.model.w) != 0
                covered += list(abs(found.model.h - model.h) < 2 * errors.h)
                covered += list((abs(found.model.w - model.w) < 2 * errors.w)[pairs])
            row[f"{missing:.0%} missing"] = f"{np.mean(covered):.1%}"
        yield {"Fit": f"{spins} spins: {', '.join(found.stages)}", **row}
