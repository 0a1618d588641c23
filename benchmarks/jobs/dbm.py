"""Deep Boltzmann machines: the cost of a training step, and the exact test log-likelihood."""

import numpy as np

import mfjax as mf
from benchmarks.datasets import splits
from benchmarks.measure import ms, warm

STEPS = 100


def rows(settings):
    sizes = (20, 10, 20) if settings.quick else (784, 500, 1000)
    data = np.random.default_rng(0).random((1000, sizes[0])) < 0.2
    deep = mf.DBM.start(data, sizes[1:])
    wide = mf.RBM.start(data, sum(w.size for w in deep.w) // sizes[0])
    cases = [(wide, mf.Gibbs()), (wide, mf.TAP()), (deep, mf.Naive()), (deep, mf.TAP())]
    steps = [lambda case=case: trained(*case, data, STEPS) for case in cases]
    for (model, method), time in zip(cases, times := warm(*steps)):
        row = {"Machine": type(model).__name__, "Method": f"`{method.name}`"}
        row |= {"A step, ms": ms(time / STEPS), "Cost": f"{time / times[0]:.1f}×"}
        if settings.data:
            train, test = splits(settings.data, "nltcs")
            small = type(model).start(train, (12, 6) if model is deep else 16)
            score = mf.log_likelihood(trained(small, method, train, 10_000), test, mf.Exact())
            row["nltcs"] = f"{score.mean():.3f}"
        yield row


def trained(model, method, data, steps):
    return mf.train(model, data, method, steps=steps, progress=False).model
