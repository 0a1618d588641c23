"""The rows of the benchmark matrix. Each builds its work for a size and a float type."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from Bio import AlignIO
from sklearn.datasets import load_sample_image
from sklearn.neural_network import BernoulliRBM

import mfjax as mf
from benchmarks.measure import glass, grid
from benchmarks.peers import dca, handwritten, pseudolikelihood
from benchmarks.peers.handwritten import batched
from mfjax.sklearn import BoltzmannMachine, RestrictedBoltzmannMachine


class Work(NamedTuple):
    arguments: tuple  # of `ours`
    ours: Callable
    baselines: list[Callable]  # which take no arguments; the fastest counts
    tolerance: float = 1e-3
    traceable: bool = True
    least: Callable | None = None  # gives the bytes and the operations that the job cannot avoid


class Case(NamedTuple):
    name: str
    baseline: str
    unit: str
    sizes: tuple[int, int]  # small and large
    build: Callable[..., Work]


CASES: list[Case] = []
FOLDER = tempfile.TemporaryDirectory()
HAND = "JAX by hand"


def case(name, baseline, unit, sizes, *arguments):
    def register(build):
        CASES.append(Case(name, baseline, unit, sizes, partial(build, *arguments)))
        return build

    return register


def put(dtype, *arrays):
    return [jnp.asarray(a, dtype if a.dtype.kind == "f" else None) for a in arrays]


def calls(functions, *arrays):
    return [partial(function, *arrays) for function in functions]


def mean_by(method):
    return lambda model: mf.infer(model, method, tol=1e-5).mean


def dense(method, peer, n, beta, count, dtype):
    arrays = put(dtype, *glass(count, n, beta))
    model = mf.Ising(*arrays)

    def least():
        return model.w.nbytes, 4 * n * n * int(mf.infer(model, method, tol=1e-5).steps.sum())

    work = Work((model,), mean_by(method), calls(batched(peer), *arrays))
    return work._replace(least=least) if method == mf.TAP() else work


for name, method, peer, n, beta, sizes in [
    ("TAP", mf.TAP(), handwritten.tap, 16, 0.7, (1, 16384)),
    ("TAP", mf.TAP(), handwritten.tap, 64, 0.7, (1, 2048)),
    ("TAP", mf.TAP(), handwritten.tap, 256, 0.7, (1, 128)),
    ("Naive", mf.Naive(), handwritten.naive, 64, 0.4, (1, 1000)),
    ("Order 3", mf.Plefka(3), handwritten.third_order, 64, 0.6, (1, 100)),
    ("Adaptive TAP", mf.AdaptiveTAP(), handwritten.expectation_propagation, 48, 0.6, (1, 40)),
    ("Bethe", mf.Bethe(), handwritten.dense_propagation, 32, 0.5, (1, 500)),
    ("Exact", mf.Exact(), handwritten.enumeration, 16, 1.0, (1, 50)),
]:
    case(f"{name}, {n} dense spins", HAND, "models", sizes, method, peer, n, beta)(dense)


@case("Clamped TAP, 64 dense spins", HAND, "models", (1, 100))
def clamped(count, dtype):
    """The baseline is spared the choice: it clamps the first four spins."""
    arrays = put(dtype, *glass(count, 64, 0.4))
    peers = calls(batched(handwritten.clamped_tap), *arrays)
    return Work((mf.Ising(*arrays),), mean_by(mf.Clamped(mf.TAP(), 4)), peers, 0.02)


@case("TAP, grid", HAND, "spins", (100, 40_000), mf.TAP())
@case("Bethe, grid", HAND, "spins", (100, 40_000), mf.Bethe())
@case("Tree-reweighted, grid", HAND, "spins", (100, 10_000), mf.TreeReweighted())
def sparse(method, count, dtype):
    h, edges, w = grid(int(count**0.5))
    arrays = put(dtype, h, edges, w / 2)
    model = mf.SparseIsing(arrays[0], edges, arrays[2])
    if method == mf.TreeReweighted():
        arrays += put(dtype, model.structure.edge_probs)
    peer = handwritten.sparse_tap if method == mf.TAP() else handwritten.sparse_propagation
    return Work((model,), mean_by(method), calls([jax.jit(peer)], *arrays))


@case("Exact, grid 12 wide", HAND, "rows", (12, 50))
def strip(rows, dtype):
    edges, rng = mf.grid_edges(rows, 12), np.random.default_rng(0)
    h, w = put(dtype, rng.normal(0, 0.3, 12 * rows), rng.normal(0, 0.5, len(edges)))
    peer = jax.jit(partial(handwritten.strip, 12))
    return Work((mf.SparseIsing(h, edges, w),), mean_by(mf.Exact()), calls([peer], h, edges, w))


@case("Naive, three-spin terms", HAND, "spins", (100, 20_000))
def triples(n, dtype):
    rng = np.random.default_rng(0)
    sets = (rng.integers(n, size=(2 * n, 1)) + rng.integers(1, n // 3, (2 * n, 3)).cumsum(1)) % n
    h, w = put(dtype, rng.normal(0, 0.3, n), rng.uniform(-0.2, 0.2, 2 * n))
    peer = calls([jax.jit(handwritten.triples_naive)], h, jnp.asarray(sets), w)
    return Work((mf.HigherOrderIsing(h, [(sets, w)]),), mean_by(mf.Naive()), peer)


@case("Naive, RBM of 200 × 50", HAND, "fields", (1, 2000))
def rbm(count, dtype):
    rng = np.random.default_rng(0)
    a, b, w = put(
        dtype, *(rng.normal(0, s, n) for s, n in [(1, (count, 200)), (1, 50), (0.15, (200, 50))])
    )
    peers = batched(lambda a: handwritten.rbm_naive(a, b, w))
    return Work((mf.RBM(a, b, w),), mean_by(mf.Naive()), calls(peers, a))


def marginals_by(method):
    return lambda model: mf.infer(model, method, tol=1e-5).marginals


@case("Naive, Potts 40 × 8", HAND, "models", (1, 50), mf.Naive())
@case("TAP, Potts 40 × 8", HAND, "models", (1, 50), mf.TAP())
def potts(method, count, dtype):
    rng = np.random.default_rng(0)
    w = rng.normal(0, 0.15, (count, 40, 40, 8, 8)) * np.tri(40, k=-1)[..., None, None]
    arrays = put(dtype, rng.normal(0, 0.3, (count, 40, 8)), w + w.transpose(0, 2, 1, 4, 3))
    peers = batched(partial(handwritten.potts_mean_field, method.order))
    return Work((mf.Potts(*arrays),), marginals_by(method), calls(peers, *arrays))


def table_grid(count, dtype):
    (h, edges, _), rng = grid(int(count**0.5)), np.random.default_rng(0)
    h, tables = put(dtype, rng.normal(0, 0.3, (len(h), 4)), rng.normal(0, 0.4, (len(edges), 4, 4)))
    model = mf.FactorGraph([4] * len(h), [(np.arange(len(h))[:, None], h), (edges, tables)])
    return model, h, jnp.asarray(edges), tables


@case("Bethe, grid of 4-state tables", HAND, "variables", (100, 10_000))
def tables(count, dtype):
    model, *arrays = table_grid(count, dtype)
    peer = calls([jax.jit(handwritten.table_propagation)], *arrays)
    return Work((model,), marginals_by(mf.Bethe()), peer)


@case("Naive, `SparsePotts` grid of 16 states", HAND, "variables", (100, 10_000), mf.Naive())
@case("Bethe, `SparsePotts` grid of 16 states", HAND, "variables", (100, 10_000), mf.Bethe())
def sparse_potts(method, count, dtype):
    side, rng, states = int(count**0.5), np.random.default_rng(0), np.arange(16)
    edges, table = mf.grid_edges(side, side), -np.minimum(abs(states - states[:, None]), 3) / 3
    h, w, table = put(dtype, rng.normal(size=(side**2, 16)), rng.random(len(edges)), table)
    peer = partial(jax.jit(handwritten.weighted_propagation), h, jnp.asarray(edges), w, table)
    if method == mf.Naive():
        across, down = w.reshape(2, -1)
        ties = across.reshape(side, -1, 1), down.reshape(-1, side, 1)
        peer = partial(
            jax.jit(handwritten.grid_mean_field), h.reshape(side, side, -1), *ties, table
        )
    return Work((mf.SparsePotts(h, edges, w, table),), marginals_by(method), [peer])


@case("Gradient of ln Z, chains of up to 50 × 12", HAND, "chains", (1, 256))
def chain_crf(count, dtype):
    rng = np.random.default_rng(0)
    h, table = put(dtype, rng.normal(size=(count, 50, 12)), rng.normal(size=(12, 12)))
    is_real = jnp.arange(50) < rng.integers(5, 51, (count, 1))

    def ours(h, is_real, table):
        model = mf.SparsePotts(h * is_real[..., None], mf.grid_edges(50), is_real[:, 1:], table)
        return mf.infer(model).log_z.mean()

    def theirs(h, is_real, table):
        return jax.vmap(handwritten.chain_log_z, (0, 0, None))(h, is_real, table).mean()

    def slopes(function):
        both = jax.grad(function, (0, 2))
        return jax.jit(lambda *arrays: jnp.concatenate([x.ravel() for x in both(*arrays)]))

    return Work((h, is_real, table), slopes(ours), calls([slopes(theirs)], h, is_real, table))


@case("`DenseCRF`, five steps, 8 labels", "Exact kernels by hand", "pixels", (100, 2500))
def dense_crf(count, dtype):
    side, rng = int(count**0.5), np.random.default_rng(0)
    image = load_sample_image("china.jpg")[100 : 100 + side, 250 : 250 + side]
    model = mf.DenseCRF.from_image(*put(dtype, rng.normal(size=(side, side, 8))), image, (1, 1))
    peer = calls([jax.jit(handwritten.dense_crf)], model.h, model.features, model.w)
    return Work(
        (model,), lambda model: mf.infer(model, solver=mf.Unrolled(5)).marginals, peer, 0.05
    )


@case("Bethe, matchings", HAND, "edges", (100, 90_000))
def matchings(count, dtype):
    (weights,) = put(dtype, np.random.default_rng(0).uniform(0.1, 1, [int(count**0.5)] * 2))
    peer = calls([jax.jit(handwritten.permanent_propagation)], weights)
    return Work((mf.Matchings(weights),), mean_by(mf.Bethe()), peer)


@case("Covariance by TAP, 64 spins", HAND, "models", (1, 500))
def covariance(count, dtype):
    arrays = put(dtype, *glass(count, 64, 0.6))
    ours = partial(mf.covariance, method=mf.TAP(), tol=1e-5)
    return Work((mf.Ising(*arrays),), ours, calls(batched(handwritten.tap_covariance), *arrays))


def unrolled(h, w):
    """Return the damped loop with just the steps that bring the whole batch within 1e-4."""
    goal, run = (
        mf.infer(mf.Ising(h, w), mf.TAP()).mean,
        jax.vmap(handwritten.unrolled_tap, (None, 0, 0)),
    )
    steps = next(s for s in range(20, 999, 10) if np.abs(run(s, h, w) - goal).max() < 1e-4)
    return partial(handwritten.unrolled_tap, steps)


@case("Third cumulant by TAP, 16 spins", "Unrolled JAX", "models", (1, 50))
def cumulant(count, dtype):
    arrays = put(dtype, *glass(count, 16, 0.5))
    peers = batched(jax.jacfwd(jax.jacfwd(unrolled(*arrays))))
    ours = partial(mf.cumulant, method=mf.TAP(), order=3, tol=1e-5)
    return Work((mf.Ising(*arrays),), ours, calls(peers, *arrays), 0.02)


@case("Gradient of a loss on the means, 64 spins", "Unrolled JAX", "models", (1, 500))
def gradient(count, dtype):
    arrays = put(dtype, *glass(count, 64, 0.6))
    loop = unrolled(*arrays)
    theirs = jax.grad(lambda h, w: jnp.sum(loop(h, (w + w.T) / 2) ** 2), 1)
    hollow = 1 - np.eye(64, dtype=dtype)
    peers = batched(lambda h, w: theirs(h, w) * hollow)

    def ours(model):
        return jax.grad(lambda model: jnp.sum(mean_by(mf.TAP())(model) ** 2))(model).w

    return Work((mf.Ising(*arrays),), ours, calls(peers, *arrays), 0.02)


@case("Sampling, 100 dense spins", HAND, "chains", (10, 1000), True)
@case("Sampling, 20 × 20 grid", HAND, "chains", (10, 500), False)
def sampling(is_dense, count, dtype):
    arrays = put(dtype, *((part[0] for part in glass(1, 100, 0.5)) if is_dense else grid(20)))
    model = mf.Ising(*arrays) if is_dense else mf.SparseIsing(*arrays)
    colours = () if is_dense else (np.indices((20, 20)).sum(axis=0).ravel() % 2,)
    chains = partial(
        handwritten.dense_chains if is_dense else handwritten.sparse_chains, count, 50, *colours
    )
    peer, starts = jax.jit(lambda *a: chains(*a).mean(axis=0)), np.ones((count, model.size), dtype)

    def ours(model, key):
        return mf.sample(key, model, count, init=starts, sweeps=50).mean(axis=0)

    return Work((model, jax.random.key(1)), ours, calls([peer], *arrays), 7 / count**0.5)


@case("Inversion by TAP, 64 spins", HAND, "models", (1, 500))
def inversion(count, dtype):
    model = mf.Ising(*put(dtype, *glass(count, 64, 0.3)))
    moments = mf.infer(model, mf.TAP()).mean, mf.covariance(model, mf.TAP())
    peers = calls(batched(handwritten.tap_inversion), *moments)
    return Work(moments, lambda *moments: mf.invert(*moments, mf.TAP()).model.w, peers)


def binary(rows, columns, dtype):
    """Columns that share a few causes."""
    rng = np.random.default_rng(0)
    odds = rng.normal(size=(rows, 5)) @ rng.normal(0, 0.5, (5, columns))
    return (rng.logistic(size=odds.shape) < odds).astype(dtype)


@case("`fit`, pseudolikelihood, 60 columns", "NumPy L-BFGS", "rows", (500, 10_000), False)
@case("`BoltzmannMachine`, pseudolikelihood", "NumPy L-BFGS", "rows", (500, 10_000), True)
def fit(as_estimator, rows, dtype):
    data, options = binary(rows, 60, dtype), {"penalty": 0.01, "stage": "pseudolikelihood"}

    def ours(data):
        found = (
            BoltzmannMachine(**options).fit(data).report_
            if as_estimator
            else mf.fit(data, **options)
        )
        return found.model.w

    return Work(
        (data,), ours, [lambda: pseudolikelihood.by_numpy(2 * data - 1, 0.01)[1]], 0.03, False
    )


@case("`train`, RBM of 200 × 64", "`BernoulliRBM`", "rows", (500, 5000), False)
@case("`RestrictedBoltzmannMachine`, 200 × 64", "`BernoulliRBM`", "rows", (500, 5000), True)
def train(as_estimator, rows, dtype):
    """Five epochs. What they agree on is the mean of the reconstructed data."""
    data, options = binary(rows, 200, dtype), {"n_iter": 5, "batch_size": 50, "random_state": 0}

    def again(a, b, w):
        return jax.nn.sigmoid(a + jax.nn.sigmoid(b + data[:500] @ w) @ w.T).mean()

    def ours(data):
        if as_estimator:
            model = RestrictedBoltzmannMachine(64, **options).fit(data).model_
        else:
            start = jax.tree.map(lambda leaf: leaf.astype(dtype), mf.RBM.start(data, 64))
            model = mf.train(start, data, mf.Gibbs(), steps=rows // 10, batch_size=50).model
        return again(model.visible_bias, model.hidden_bias, model.w)

    def theirs():
        machine = BernoulliRBM(64, **options).fit(data)
        return again(machine.intercept_visible_, machine.intercept_hidden_, machine.components_.T)

    return Work((data,), ours, [theirs], 0.1, False)


def family(rows):
    rng = np.random.default_rng(0)
    related = rng.integers(21, size=(rows // 10, 60))[rng.integers(rows // 10, size=rows)]
    return np.where(rng.random(related.shape) < 0.1, rng.integers(21, size=related.shape), related)


@case("`contacts`, 60 columns", "NumPy", "sequences", (100, 2000))
def contacts(rows, dtype):
    states, ours = family(rows), partial(mf.contacts, identity=0.8, pseudocount=0.5)
    work = Work((states,), ours, [lambda: dca.scores(states, 21)], 2e-3, False)
    return work._replace(least=lambda: (4 * 1200**2, 1200**3))


@case("Reading FASTA", "Biopython's `AlignIO`", "sequences", (100, 10_000))
def read_fasta(rows, dtype):
    path, letters = Path(FOLDER.name, f"{rows}.fasta"), np.array(list("-ACDEFGHIKLMNPQRSTVWY"))
    path.write_text("".join(f">s\n{''.join(row)}\n" for row in letters[family(rows)]))

    def theirs():
        text = "".join(str(record.seq) for record in AlignIO.read(path, "fasta"))
        return np.searchsorted(letters.astype("S1"), np.frombuffer(text.encode(), "S1")).reshape(
            rows, -1
        )

    return Work((path,), lambda path: mf.load_alignment(path).states, [theirs], 0, False)


@case("Reading CSV, 60 columns", "`np.loadtxt` or pandas", "rows", (100, 10_000))
def read_csv(rows, dtype):
    path = Path(FOLDER.name, f"{rows}.csv")
    np.savetxt(path, binary(rows, 60, int), "%d", ",")
    peers = [
        lambda: 2 * np.loadtxt(path, dtype, delimiter=",") - 1,
        lambda: 2 * pd.read_csv(path, header=None, dtype=dtype).to_numpy() - 1,
    ]
    return Work((path,), lambda path: mf.load_table(path).values, peers, 0, False)


@case("Reading UAI, 4-state grid", "Python by hand", "variables", (100, 2500))
def read_uai(count, dtype):
    path = Path(FOLDER.name, f"{count}-{dtype.__name__}.uai")
    mf.save(table_grid(count, dtype)[0], path)

    def theirs():
        words = iter(path.read_text().split()[1:])
        counts = [int(next(words)) for _ in range(int(next(words)))]
        scopes = [
            [int(next(words)) for _ in range(int(next(words)))] for _ in range(int(next(words)))
        ]
        tables = [
            np.log([float(next(words)) for _ in range(int(next(words)))]).reshape(
                [counts[v] for v in scope]
            )
            for scope in scopes
        ]
        return np.stack(tables[len(counts) :])

    return Work((path,), lambda path: mf.load(path).stacked_tables[1], [theirs], 1e-5, False)


@case("Reading .npz, 64 spins", "`np.load`", "models", (1, 1000))
def read_npz(count, dtype):
    path = Path(FOLDER.name, f"{count}-{dtype.__name__}.npz")
    mf.save(mf.Ising(*put(dtype, *glass(count, 64, 0.5))), path)
    peer = [lambda: jnp.asarray(dict(np.load(path))["w"])]
    return Work((path,), lambda path: mf.load(path).w, peer, 0, False)
