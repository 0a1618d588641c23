"""The pseudolikelihood as it is fitted today. Both return (h, w) for the penalty ½ λ Σ_{i<j} w²."""

import numpy as np
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression


def by_regressions(spins, penalty):
    """A logistic regression for each spin, whose coefficients are 2 w, averaged afterwards."""
    n = spins.shape[1]
    h, w = np.zeros(n), np.zeros((n, n))
    for spin in range(n):
        others = np.arange(n) != spin
        regression = LogisticRegression(alpha=penalty * len(spins) / 8, max_iter=1000)
        regression.fit(spins[:, others], spins[:, spin])
        h[spin], w[spin, others] = regression.intercept_[0] / 2, regression.coef_[0] / 2
    return h, (w + w.T) / 2


def by_numpy(spins, penalty):
    """One joint L-BFGS, on centred and merged rows in float32, with a loose tolerance."""
    packed = np.packbits(spins > 0, axis=1)
    _, first, counts = np.unique(
        packed.view(f"V{packed.shape[1]}"), return_index=True, return_counts=True
    )
    mean, n = spins.mean(axis=0), spins.shape[1]
    rows, shares = spins[first], (counts / len(spins)).astype(np.float32)
    centred, upper = rows - mean, np.triu_indices(n, 1)

    def unpack(point):
        w = np.zeros((n, n), np.float32)
        w[upper] = point[n:]
        return point[:n].astype(np.float32), w + w.T

    def loss(point):
        bias, w = unpack(point)
        fields = centred @ w + bias
        slopes = np.tanh(fields)
        value = shares @ (np.abs(fields) - rows * fields - np.log(1 + np.abs(slopes))).sum(axis=1)
        errors = (slopes - rows) * shares[:, None]
        pairs = centred.T @ errors
        gradient = np.append(errors.sum(axis=0), (pairs + pairs.T)[upper] + penalty * point[n:])
        return value + n * np.log(2) + penalty * point[n:] @ point[n:] / 2, gradient

    start = np.append(np.arctanh(mean), np.zeros(len(upper[0])))
    bias, w = unpack(minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-5}).x)
    return bias - w @ mean, w
