"""The exact test log-likelihood of RBMs trained with defaults."""

import time

import jax

import mfjax as mf
from benchmarks.datasets import splits
from mfjax.sklearn import RestrictedBoltzmannMachine


def rows(settings):
    for name, hidden in [("nltcs", 16), ("mnist", 20)] if settings.data else []:
        train, test = splits(settings.data, name)
        row = {"Data": f"{name}, {hidden} hidden"}
        for method in "gibbs", "tap":
            jax.clear_caches()
            start = time.perf_counter()
            model = RestrictedBoltzmannMachine(hidden, method).fit(train).model_
            cold = time.perf_counter() - start
            score = mf.log_likelihood(model, test, mf.Exact()).mean()
            row[f"`{method}` (seconds)"] = f"{score:.3f} ({cold:.1f})"
        yield row
