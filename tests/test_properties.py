"""Seeded property tests. Shapes are fixed where JAX is involved, so that each compiles once."""

import contextlib
import gzip
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SEEDS = st.integers(0, 2**32 - 1)
with jax.enable_x64():
    PAIR = mf.FactorGraph([2, 3], [((0, 1), np.zeros((2, 3)))])
NAMED = PAIR.labelled("ab", ["ny", ["low", "mid", "top"]])
BIF = b"""variable a {type discrete [2] {n, y};} variable "b" {type discrete [2] {0, 1};} // c
probability (a) {table 0.5, 0.5;} probability (b | a) {(n) 1, 0; default 0.1, 0.9;}
"""
FILES = {
    "m.uai": (mf.load, b"MARKOV\n2\n2 3\n2\n1 0\n2 0 1\n\n2\n1 2\n6\n1 2 3 4 5 0\n"),
    "m.fg": (mf.load, b"1\n\n2\n0 1\n2 2\n2\n0 1.5\n3 2\n"),
    "m.evid": (lambda path: mf.load_evidence(path, PAIR), b"2\n1 0 1\n2 0 0 1 2\n"),
    "n.bif": (mf.load, BIF),
    "e.json": (lambda path: mf.load_evidence(path, NAMED), b'[{"a": "y", "b": 2}, {"b": null}]'),
    "e.csv": (lambda path: mf.load_evidence(path, NAMED), b"a,b\ny,low\n?,2\n"),
    "t.csv": (mf.load_table, b'title\na,b,"c"\n1,0,y\n0,?,n\n1,1,y\n'),
    "c.csv": (lambda path: mf.load_table(path, categorical=True), b"a;b\nred;1\nblue;2.5\nred;\n"),
    "a.a3m": (mf.load_alignment, b">q/3-7\nACDEF\n>b\nACklDEF\n>c\nA-DEY\n"),
    "a.sto": (mf.load_alignment, b"# STOCKHOLM 1.0\na ACGU\nb A.GU\n#=GC RF x.xx\n//\n"),
}
WORDS = [b"0", b"1", b"-1", b"99999999999", b"1e999", b"nan", b" ", b"\n", b"\r", b'"', b">", b"#"]
SPLICES = st.tuples(
    st.floats(0, 1), st.integers(0, 6), st.sampled_from(WORDS) | st.binary(max_size=4)
)


@contextlib.contextmanager
def scratch(name):
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, name)


def spliced(data, splices):
    for place, length, new in splices:
        start = int(place * len(data))
        data = data[:start] + new + data[start + length :]
    return data


def read_or_refused(read, path):
    try:
        assert read(path) is not None
    except ValueError as error:
        # Our own messages name the file, and end in a remedy.
        assert str(error).startswith(f"{path}: ") and str(error).endswith(".")


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=300)
@given(splices=st.lists(SPLICES, max_size=4), noise=st.binary(max_size=30), packed=st.booleans())
def test_any_bytes_give_an_answer_or_our_own_error(name, splices, noise, packed):
    read, clean = FILES[name]
    with scratch(name + ".gz" * packed) as path:
        damaged = spliced(clean, splices)
        for data in gzip.compress(damaged) if packed else damaged, noise:
            path.write_bytes(data)
            read_or_refused(read, path)


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters='"\n\r\0'), min_size=1, max_size=5)


@pytest.mark.float64
@given(SEEDS, st.lists(TEXTS, min_size=7, max_size=7, unique=True))
def test_a_network_comes_back_from_bif(seed, words):
    rng, counts, factors = np.random.default_rng(seed), [2, 3, 2], []
    for place, child in enumerate(order := rng.permutation(3)):
        parents = rng.permutation(order[:place])[: rng.integers(3)]
        table = rng.dirichlet(np.ones(counts[child]), [counts[parent] for parent in parents])
        factors.append(([*parents, child], np.log(table)))
    labels = words[:2], words[2:5], words[5:]
    model = mf.FactorGraph(counts, factors, names=words[:3], labels=labels)
    with scratch("n.bif") as path:
        mf.save(model, path)
        again = mf.load(path)
    assert (again.names, again.labels) == (model.names, model.labels)
    assert_allclose(oracles.Joint(counts, again.factors).p, oracles.Joint(counts, factors).p)


@given(st.lists(SPLICES, min_size=1, max_size=3))
def test_a_damaged_archive_is_read_or_refused(splices):
    with scratch("m.npz") as path:
        mf.save(PAIR, path)
        path.write_bytes(spliced(path.read_bytes(), splices))
        read_or_refused(mf.load, path)


@pytest.mark.float64
@settings(max_examples=25)
@given(SEEDS, st.sampled_from(["m.npz", "m.uai", "m.fg.gz"]))
def test_saving_and_loading_keep_the_distribution(seed, name):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, 4).tolist()
    scopes = [rng.choice(4, rng.integers(4), replace=False).tolist() for _ in range(3)]
    factors = oracles.random_factors(counts, scopes, 3, zeros=0.2, seed=seed)
    with scratch(name) as path:
        mf.save(mf.FactorGraph(counts, factors, offset=1.5), path)
        loaded = jax.device_get(mf.load(path).to_factor_graph())
    before, after = oracles.Joint(counts, factors), oracles.Joint(counts, loaded.factors)
    assert_allclose(after.p, before.p, atol=1e-14)
    assert_allclose(after.log_z + loaded.offset, before.log_z + 1.5)


@pytest.mark.float64
@pytest.mark.parametrize("method", [mf.TAP(), mf.AdaptiveTAP(), mf.Bethe(), None], ids=repr)
@settings(max_examples=20)
@given(seed=SEEDS)
def test_permuting_and_flipping_spins(method, seed):
    (h, w), rng = oracles.glass(6, 0.5, seed=seed), np.random.default_rng(seed)
    order, flips = rng.permutation(6), rng.choice([-1, 1], 6)
    result = mf.infer(mf.Ising(h, w), method)
    moved = mf.infer(
        mf.Ising(flips * h[order], np.outer(flips, flips) * w[order][:, order]), method
    )
    assert_allclose(moved.mean, flips * np.asarray(result.mean)[order], atol=1e-7)
    assert_allclose(moved.log_z, result.log_z)


@pytest.mark.float64
@pytest.mark.parametrize("method", [mf.TAP(), mf.Bethe(), mf.Exact()], ids=repr)
@settings(max_examples=10)
@given(seed=SEEDS)
def test_dense_sparse_and_tables_agree_and_a_batch_is_its_members(method, seed):
    (h, w), edges = oracles.glass(6, 0.5, (3,), seed), np.transpose(np.triu_indices(6, 1))
    batch, sparse = mf.infer(mf.Ising(h, w), method), mf.SparseIsing(h[1], edges, w[1][*edges.T])
    for model in mf.Ising(h[1], w[1]), sparse, sparse.to_factor_graph():
        result = mf.infer(model, method)
        assert_allclose(result.marginals, batch.marginals[1], atol=1e-8)
        assert_allclose(result.log_z, batch.log_z[1])
