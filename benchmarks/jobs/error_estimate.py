"""How well `estimate_error` follows the true error."""

import numpy as np

import mfjax as mf
from benchmarks import problems
from benchmarks.measure import glass

BETAS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
METHODS = (mf.TAP(), mf.Plefka(3), mf.Bethe(), None)


def small():
    models = [problems.wainwright_jordan(*row) for row in problems.WAINWRIGHT_JORDAN]
    models += [mf.Ising(*glass(30, 16, beta)) for beta in BETAS]
    return [(model, problems.exact(model)) for model in models]


def large():
    """The grids of 10 × 10 are held as dense matrices, so that their exact answer is not found."""
    cases = [problems.dense_glass(100, beta, seed) for beta in BETAS[1:] for seed in range(3)]
    for graph, signs, d in problems.WAINWRIGHT_JORDAN[6:]:
        batch, edges = problems.wainwright_jordan(graph, signs, d, 2, 10), problems.grid(10)[1]
        for h, w in zip(batch.h, batch.w):
            cases.append((mf.Ising(h, w), problems.exact(mf.SparseIsing(h, edges, w[*edges.T]))))
    return [*cases, problems.curie_weiss()]


def rows(settings):
    for spins, build in [] if settings.quick else [(16, small), (100, large)]:
        cases = build()
        for method in METHODS[: 3 if spins == 16 else 4]:
            true = np.hstack([problems.error(mf.infer(m, method), truth) for m, truth in cases])
            estimate = np.hstack([mf.estimate_error(m, method) for m, _ in cases])
            close, bad = (estimate < 3 * true) & (true < 3 * estimate), true > 0.1
            yield {
                "Spins, method": f"{spins}, {method.name if method else 'default'}",
                "Within 3×": f"{close.sum()} of {len(true)}",
                "Over 0.02, of errors over 0.1": f"{sum(estimate[bad] > 0.02)} of {sum(bad)}",
                "Not converged": np.isnan(estimate).sum(),
            }
