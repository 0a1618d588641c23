"""Random models for the accuracy jobs, and their true marginals."""

import jax
import numpy as np
from scipy.special import expit, softmax

import mfjax as mf
from benchmarks.measure import glass, grid

WAINWRIGHT_JORDAN = [
    (graph, signs, d)
    for graph, signs, strengths in [
        ("full", "repulsive", (0.25, 0.5)),
        ("full", "mixed", (0.25, 0.5)),
        ("full", "attractive", (0.06, 0.12)),
        *(("grid", signs, (1, 2)) for signs in ("repulsive", "mixed", "attractive")),
    ]
    for d in strengths
]


def wainwright_jordan(graph, signs, d, count=30, side=4):
    """h ~ U(±0.25), and w uniform over a range of 2d. As a dense batch, whatever the graph."""
    rng, n = np.random.default_rng(0), side**2
    i, j = grid(side)[1].T if graph == "grid" else np.triu_indices(n, 1)
    low = {"repulsive": -2 * d, "mixed": -d, "attractive": 0}[signs]
    w = np.zeros((count, n, n), np.float32)
    w[:, i, j] = rng.uniform(low, low + 2 * d, (count, len(i)))
    return mf.Ising(rng.uniform(-0.25, 0.25, (count, n)).astype(np.float32), w + w.mT)


def as_marginals(ups):
    return np.stack([1 - ups, ups], axis=-1)


def error(result, truth):
    return np.abs(np.asarray(result.marginals) - truth).mean(axis=(-2, -1))


def exact(model):
    return np.asarray(mf.infer(model, mf.Exact()).marginals)


def sampled(model, chains=2000, rounds=100):
    """Average each variable's conditional, not its value, which removes most of the noise."""
    keys, total = jax.random.split(jax.random.key(0), rounds + 1), 0
    rows = mf.sample(keys[0], model, chains, sweeps=1000)
    for key in keys[1:]:
        rows = mf.sample(key, model, chains, init=rows, sweeps=3)
        total += np.asarray(_conditionals(model, rows), float) / rounds
    return total


@jax.jit
def _conditionals(model, rows):
    if isinstance(model, mf.Potts):
        system = model.lower()
        fields = system.fields(system.states_of(rows)).reshape(-1, *model.h.shape)
        return jax.nn.softmax(fields).mean(axis=0)
    own = jax.numpy.exp(model.log_conditionals(rows))
    ups = jax.numpy.where(rows > 0, own, 1 - own).mean(axis=0)
    return jax.numpy.stack([1 - ups, ups], axis=1)


def dense_glass(n, beta, seed=0):
    model = mf.Ising(*(array[0] for array in glass(1, n, beta, seed)))
    return model, sampled(model)


def curie_weiss(n=100, beta=1.5):
    """Equal couplings are a Gaussian average over one field that all the spins share."""
    h, shared = np.random.default_rng(0).normal(0.003, 0.02, n), np.linspace(-4, 4, 4001)
    fields = h + shared[:, None]
    weights = softmax(np.logaddexp(fields, -fields).sum(axis=1) - n * shared**2 / (2 * beta))
    return mf.Ising(h, beta / n * (1 - np.eye(n))), as_marginals(weights @ expit(2 * fields))


def mixed_grid(side=40, strength=1):
    h, edges, w = grid(side)
    model = mf.SparseIsing(h, edges, strength * w)
    return model, sampled(model, chains=500)


def ordered_grid(side=40, coupling=0.6):
    """Without a field each state is as likely as its mirror image, so one phase is sampled."""
    h, edges, _ = grid(side)
    h, w = h / 50 + np.float32(2e-4), np.full(len(edges), coupling, np.float32)
    up = np.ones((4000, len(h)))
    rows = np.asarray(mf.sample(jax.random.key(0), mf.SparseIsing(0 * h, edges, w), 4000, init=up))
    rows = np.vstack([rows, -rows])
    return mf.SparseIsing(h, edges, w), as_marginals(softmax(rows @ h) @ (rows > 0))


def potts(n=30, q=5, beta=1.0):
    rng = np.random.default_rng(0)
    w = rng.normal(0, beta / n**0.5, (n, n, q, q)) * np.tri(n, k=-1)[..., None, None]
    model = mf.Potts(rng.normal(0, 0.3, (n, q)), w + w.transpose(1, 0, 3, 2))
    return model, sampled(model)


def published_marginals(path):
    numbers = iter(path.with_suffix(".uai.MAR").read_text().split()[2:])
    return [[float(next(numbers)) for _ in range(int(count))] for count in numbers]


def competition(path):
    """Return the model, its evidence, ln Z, and what measures the error of a result."""
    model = mf.load(path)
    evidence = mf.load_evidence(f"{path}.evid", model)
    log_z = np.log(10) * float(path.with_suffix(".uai.PR").read_text().split()[-1])
    truth = published_marginals(path)

    def error_of(marginals):
        errors = [
            np.abs(np.subtract(ours[: len(p)], p)).mean() for ours, p in zip(marginals, truth)
        ]
        # Like the peers' figures, the mean leaves out the observed variables.
        return np.mean(errors, where=np.isnan(evidence))

    return model, evidence, log_z, error_of
