"""Hard models past the reach of `Exact`, whose marginals are known another way.

Each family returns a batch of models and their true marginals. The structure that makes the truth
known is hidden: by zeros among the couplings, or by a symmetry among the variables.
"""

import itertools

import numpy as np
from scipy.special import gammaln, softmax

import mfjax as mf
from benchmarks.problems import as_marginals


def disguised(rng, h, w, mean):
    """Flip and renumber the spins."""
    signs, order = rng.choice([-1, 1], len(h)), rng.permutation(len(h))
    return (signs * h)[order], (signs * w * signs[:, None])[order][:, order], (signs * mean)[order]


def dense(members):
    h, w, mean = map(np.array, zip(*members))
    return mf.Ising(h, w), as_marginals((1 + mean) / 2)


def of_classes(rng, sizes, h, w):
    """Spins of one class are alike, so only the sum of each class matters."""
    ups = np.stack(np.meshgrid(*(np.arange(size + 1) for size in sizes)), -1).reshape(-1, len(h))
    sums = 2 * ups - sizes
    ways = -(gammaln(ups + 1) + gammaln(sizes - ups + 1)).sum(axis=1)
    mean = softmax(ways + sums @ h + ((sums @ w) * sums).sum(axis=1) / 2) @ sums / sizes
    own = np.repeat(np.arange(len(h)), sizes)
    return disguised(rng, h[own], w[own][:, own] * (1 - np.eye(len(own))), mean[own])


def domains(rng, count):
    def member():
        sizes, seams = (
            rng.multinomial(60, [1 / 3] * 3) + 10,
            np.triu(rng.normal(0, 4e-4, (3, 3)), 1),
        )
        w = np.diag(rng.uniform(1.1, 3, 3) / sizes) + seams + seams.T
        return of_classes(rng, sizes, rng.normal(0, 0.02, 3), w)

    return dense(member() for _ in range(count))


def hopfield(rng, count):
    def member():
        patterns = np.array([[1, *rest] for rest in itertools.product([1, -1], repeat=2)])
        w, cue = rng.uniform(0.7, 3) * patterns @ patterns.T / 64, rng.normal(0, 0.015, 3)
        return of_classes(rng, rng.multinomial(56, [1 / 4] * 4) + 2, patterns @ cue, w)

    return dense(member() for _ in range(count))


def all_spins(size):
    return 1.0 - 2 * (np.arange(2**size)[:, None] >> np.arange(size) & 1)


def blocks(rng, count, size=12):
    def member():
        h, w, states = (
            rng.normal(0, 0.2, (5, size)),
            np.triu(rng.normal(size=(5, size, size)), 1),
            all_spins(size),
        )
        w = (w + w.mT) * rng.uniform(0.5, 3) / size**0.5
        mean = softmax(h @ states.T + ((states @ w) * states).sum(axis=2) / 2, axis=1) @ states
        matrix = np.einsum("bij,bc->bicj", w, np.eye(5)).reshape(h.size, h.size)
        return disguised(rng, h.ravel(), matrix, mean.ravel())

    return dense(member() for _ in range(count))


def cold_glasses(rng, count, small=17, large=47):
    """Two layers, of which the larger sums itself."""

    def member():
        h, w = rng.normal(0, 0.15, small + large), np.zeros((small + large,) * 2)
        w[:small, small:] = rng.normal(
            0, rng.uniform(1.5, 4) / (small * large) ** 0.25, (small, large)
        )
        fields = (states := all_spins(small)) @ w[:small, small:] + h[small:]
        probs = softmax(states @ h[:small] + np.logaddexp(fields, -fields).sum(axis=1))
        return disguised(rng, h, w + w.T, probs @ np.hstack([states, np.tanh(fields)]))

    return dense(member() for _ in range(count))


def grid(side, strip):
    """Return the edges, and mark those within strips of rows."""
    sites = np.arange(side**2).reshape(side, side)
    edges = np.vstack([np.stack([s[:-1].ravel(), s[1:].ravel()], 1) for s in (sites, sites.T)])
    return edges, np.ptp(edges // (side * strip), axis=1) == 0


def in_strips(h, edges, w, kept):
    truth = mf.infer(mf.SparseIsing(h, edges[kept], w[:, kept]), mf.Exact()).marginals
    return mf.SparseIsing(h, edges, w * kept), truth


def frustrated_grids(rng, count):
    edges, kept = grid(36, 12)
    w = rng.uniform(-1, 1, (count, len(edges))) * rng.uniform(0.5, 2, (count, 1))
    return in_strips(rng.uniform(-0.25, 0.25, (count, 36**2)), edges, w, kept)


def ordered_grids(rng, count):
    edges, kept = grid(36, 12)
    w = rng.uniform(0.8, 1.2, (count, len(edges))) * rng.uniform(0.3, 0.8, (count, 1))
    return in_strips(rng.normal(0, 0.03, (count, 36**2)), edges, w, kept)


def codes(rng, count, bits=300, checks=286):
    """A code of low rate, whose words can be listed. Its checks are as good as hard."""
    while True:
        ends = np.concatenate([rng.permutation(bits) for _ in range(4)])[: 4 * checks].reshape(
            -1, 4
        )
        if np.diff(np.sort(ends)).all():
            break
    matrix, pivots = np.eye(bits, dtype=bool)[ends].any(axis=1), []
    for column in range(bits):
        if len(rows := len(pivots) + np.flatnonzero(matrix[len(pivots) :, column])):
            matrix[[len(pivots), rows[0]]] = matrix[[rows[0], len(pivots)]]
            others = matrix[:, column] & (np.arange(checks) != len(pivots))
            matrix[others] ^= matrix[len(pivots)]
            pivots.append(column)
    free = np.setdiff1d(np.arange(bits), pivots)
    words = np.zeros((2 ** len(free), bits))
    words[:, free] = all_spins(len(free)) < 0
    words[:, pivots] = words[:, free] @ matrix[: len(pivots), free].T % 2
    words, noise = 1 - 2 * words, rng.uniform(0.9, 1.5, (count, 1))
    h = rng.normal(rng.choice(words, count), noise) / noise**2
    model = mf.HigherOrderIsing(h, [(ends, np.full(checks, 15.0))])
    return model, as_marginals(softmax(h @ words.T, axis=1) @ (words > 0))


def potts(rng, count, size=60, states=4):
    """Each variable is coupled alike to all the others, on both sides of the sudden transition."""
    tallies = np.indices((size + 1,) * (states - 1)).reshape(states - 1, -1).T
    tallies = np.column_stack([tallies, size - tallies.sum(axis=1)])[tallies.sum(axis=1) <= size]
    h, w = rng.normal(0, 0.015, (count, states)), rng.uniform(2.5, 5, count) / size
    logs = h @ tallies.T + w[:, None] * (tallies**2).sum(axis=1) / 2 - gammaln(tallies + 1).sum(1)
    truth, tables = (
        softmax(logs, axis=1) @ tallies / size,
        np.multiply.outer(1 - np.eye(size), np.eye(states)),
    )
    model = mf.Potts(np.repeat(h[:, None], size, 1), np.multiply.outer(w, tables))
    return model, np.repeat(truth[:, None], size, 1)


def potts_grids(rng, count, side=24, states=3):
    edges, kept = grid(side, 6)
    h, sites = rng.normal(0, 0.15, (count, side**2, states)), np.arange(side**2)[:, None]
    w = rng.uniform(0.5, 1.5, (count, len(edges))) * rng.uniform(0.4, 1.4, (count, 1)) * kept
    tables, counts = np.multiply.outer(w, np.eye(states)), [states] * side**2
    strips = mf.FactorGraph(counts, [(sites, h), (edges[kept], tables[:, kept])])
    truth = mf.infer(strips, mf.Exact()).marginals
    return mf.FactorGraph(counts, [(sites, h), (edges, tables)]), truth


FAMILIES = {
    "Three ordered domains": (domains, 29),
    "Hopfield nets": (hopfield, 29),
    "Blocks of glass": (blocks, 29),
    "Cold glasses": (cold_glasses, 29),
    "Frustrated grids": (frustrated_grids, 12),
    "Ordered grids with seams": (ordered_grids, 12),
    "Codes": (codes, 20),
    "Dense Potts models": (potts, 29),
    "Potts grids with seams": (potts_grids, 12),
}
