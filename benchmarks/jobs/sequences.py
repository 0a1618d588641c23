"""How well sampled sequences have the correlations of their family."""

import time

import jax
import numpy as np

import mfjax as mf

COUNT = 2000


def rows(settings):
    if not settings.data:
        return
    alignment = mf.load_alignment(settings.data / "alignments/toxd.a3m.gz")
    for stage in "mean-field", "moments":
        start = time.perf_counter()
        family = mf.fit_family(alignment, stage=stage, identity=0.8)
        row = {"Stage": stage, "Fit, s": f"{time.perf_counter() - start:.0f}"}
        shares = family.weights / family.effective_size
        resample = np.random.default_rng(0).choice(alignment.states, (2, COUNT), p=shares)
        sets = {
            "`family.sample`": [
                list(map(alignment.alphabet.index, x)) for x in family.sample(COUNT)
            ],
            "From the family": mf.sample(jax.random.key(0), family.model, COUNT, init=resample[1]),
            "A resample": resample[0],
        }
        own = covariances(alignment.states, shares)
        pearson = {name: np.corrcoef(own, covariances(x))[0, 1] for name, x in sets.items()}
        row |= {name: f"{value:.3f}".replace("nan", "all alike") for name, value in pearson.items()}
        yield row | {"_converged": family.converged}


def covariances(rows, shares=None):
    indicators = np.eye(21, dtype=np.float32)[np.asarray(rows, int)].reshape(len(rows), -1)
    column = np.arange(indicators.shape[1]) // 21
    return np.cov(indicators.T, aweights=shares)[column[:, None] < column]
