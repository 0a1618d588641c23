"""The pseudolikelihood stage at a given penalty, against scikit-learn and tuned NumPy."""

import numpy as np
from threadpoolctl import threadpool_limits

import mfjax as mf
from benchmarks.datasets import splits
from benchmarks.measure import ms, require_close, warm
from benchmarks.peers.pseudolikelihood import by_numpy, by_regressions


def rows(settings):
    if settings.quick:
        rng = np.random.default_rng(0)
        data = (rng.random((2000, 8)) < rng.random((2000, 1))).astype(np.float32)
        yield compare("random", data, data, 0.01)
    for name, penalty in [("plants", 0.008), ("baudio", 0.08)] if settings.data else []:
        yield compare(name, *splits(settings.data, name), penalty)


def compare(name, train, test, penalty):
    varies = train.std(axis=0) > 0  # the regressions raise on a constant column
    train, test = (np.ascontiguousarray(2 * part[:, varies] - 1) for part in (train, test))
    fits = {
        "mfjax": lambda: mf.fit(train, penalty=penalty, stage="pseudolikelihood").model,
        "NumPy": lambda: mf.Ising(*by_numpy(train, penalty)),
        "scikit-learn": lambda: mf.Ising(*by_regressions(train, penalty)),
    }
    row, scores, times = {"Data": name}, {}, {}
    for peer, call in fits.items():
        # One thread is their best setting: with two, NumPy's and SciPy's pools fight.
        with threadpool_limits(1):
            (times[peer],), scores[peer] = warm(call), mf.pseudo_log_likelihood(call(), test).mean()
        row[f"{peer}, ms (score)"] = f"{ms(times[peer])} ({scores[peer]:.3f})"
    require_close(name, scores["mfjax"], scores["NumPy"], 0.02)
    return row | {
        "Speed-ups": ", ".join(f"{times[peer] / times['mfjax']:.1f}×" for peer in list(fits)[1:])
    }
