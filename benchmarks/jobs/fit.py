"""`fit` with its defaults, on real data."""

import time

import jax
import numpy as np

import mfjax as mf
from benchmarks.datasets import splits

CASES = [(name, {}) for name in ("nltcs", "plants", "baudio", "dna")]
CASES += [("dna", {"l1": True}), ("dna", {"l1": True, "stage": "pseudolikelihood"})]


def rows(settings):
    for name, options in CASES if settings.data else []:
        train, test = (2 * part - 1 for part in splits(settings.data, name))
        jax.clear_caches()
        start = time.perf_counter()
        model = mf.fit(train, **options).model
        cold = time.perf_counter() - start
        exact = name == "nltcs"
        score = (
            mf.log_likelihood(model, test, mf.Exact())
            if exact
            else mf.pseudo_log_likelihood(model, test)
        )
        starts = np.resize(train, (max(len(train), 8000), train.shape[1]))
        drawn = mf.sample(jax.random.key(1), model, len(starts), init=starts)
        yield {
            "Data": ", ".join([name, *(f"`{key}={value!r}`" for key, value in options.items())]),
            "Test score": f"{score.mean():.3f}",
            "Error of the samples' means": f"{abs(drawn.mean(0) - train.mean(0)).mean() / 2:.4f}",
            "Seconds, with compilation": f"{cold:.1f}",
        }
