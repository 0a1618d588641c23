"""eLasso (van Borkulo et al., 2014) on scikit-learn: a lasso for each item, by the extended BIC."""

import numpy as np
from sklearn import config_context
from sklearn.linear_model import LogisticRegression

GAMMA = 0.25
STEP, PATIENCE = 0.91, 10  # glmnet's spacing of the penalties; it would try up to 100


def edges(x):
    """Take complete rows of 0 and 1, and keep an edge where both ends agree."""
    chosen = np.array([np.insert(_neighbours(x, i), i, False) for i in range(x.shape[1])])
    return chosen & chosen.T


def _neighbours(x, item):
    others, y = np.delete(x, item, axis=1), x[:, item]
    others = np.ascontiguousarray((others - others.mean(axis=0)) / others.std(axis=0))
    strongest = abs(others.T @ (y - y.mean())).max()
    price, path = np.log(len(x)) + 2 * GAMMA * np.log(others.shape[1]), []
    lasso = LogisticRegression(l1_ratio=1, solver="newton-cd-gram", warm_start=True, tol=1e-3)
    for penalty in strongest * STEP ** np.arange(100):
        with config_context(assume_finite=True, skip_parameter_validation=True):
            lasso.set_params(alpha=penalty).fit(others, y)
        odds, used = others @ lasso.coef_[0] + lasso.intercept_, lasso.coef_[0] != 0
        path.append((2 * np.logaddexp(0, odds * (1 - 2 * y)).sum() + price * used.sum(), used))
        best = min(range(len(path)), key=lambda step: path[step][0])
        if len(path) - best > PATIENCE:
            break
    return path[best][1]
