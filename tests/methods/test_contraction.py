import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from mfjax.methods.contraction import plan
from mfjax.methods.contraction.ordering import find_ordering
from mfjax.methods.exact import method
from mfjax.structure.tensors import TensorNetwork
from tests import oracles


def grid(rows, columns, strength=1.0, dtype=np.float64):
    rng, edges = np.random.default_rng(0), oracles.grid_edges(rows, columns)
    h, w = rng.normal(0, 0.3, rows * columns), rng.normal(0, strength, len(edges))
    return h.astype(dtype), edges, w.astype(dtype)


@pytest.mark.float64
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_with_zeros_and_evidence(seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([1, 2, 3, 4, 7], 9).tolist()
    scopes = [rng.choice(9, rng.integers(5), replace=False).tolist() for _ in range(12)]
    factors = oracles.random_factors(counts, scopes, 2, zeros=0.15, seed=seed)
    evidence = np.where(rng.random(9) < 0.2, 0, np.nan)
    result = mf.infer(mf.FactorGraph(counts, factors), mf.Exact(), evidence)
    joint = oracles.Joint(counts, factors, evidence)
    assert_allclose(result.log_z, joint.log_z)
    assert_allclose(result.marginals, joint.marginals, atol=1e-13)


@pytest.mark.float64
def test_a_grid_and_its_derivatives_against_a_transfer_matrix():
    h, edges, w = grid(12, 6)
    first, second = np.random.default_rng(1).normal(size=(2, len(h)))

    def infer(h):
        return mf.infer(mf.SparseIsing(h, edges, w), mf.Exact())

    def slope(h):
        return oracles.slope(lambda h: oracles.strip_log_z(h, w, 12, 6), h, first, 1e-4)

    assert_allclose(infer(h).log_z, oracles.strip_log_z(h, w, 12, 6))
    assert_allclose(infer(h).mean @ first, slope(h), rtol=1e-6)
    assert_allclose(jax.grad(lambda h: infer(h).log_z)(h), infer(h).mean, atol=1e-12)
    backward = jax.grad(lambda h: infer(h).mean @ first)(h)
    assert_allclose(backward @ second, oracles.slope(slope, h, second, 1e-4), rtol=1e-4)


@pytest.mark.float64
def test_third_derivatives_in_either_mode():
    h, w = oracles.glass(4, 1.5)

    def log_z(h):
        return mf.infer(mf.Ising(h, w).to_factor_graph(), mf.Exact()).log_z

    third = jax.jit(jax.jacfwd(jax.jacrev(jax.grad(log_z))))(h)
    assert_allclose(third, oracles.ising(h, w).third_cumulant(), atol=1e-12)


@pytest.mark.float64
@pytest.mark.parametrize("shape", [(14, 14), (1, 3000)])
def test_float32_is_enough(shape):
    h, edges, w = grid(*shape, 0.5, np.float32)
    with jax.enable_x64(False):  # the plan is kept, and must serve both
        result = mf.infer(mf.SparseIsing(h, edges, w), mf.Exact())
    precise = mf.infer(mf.SparseIsing(h.astype(float), edges, w), mf.Exact())
    assert result.marginals.dtype == np.float32
    assert_allclose(result.marginals, precise.marginals, atol=3e-6)


@pytest.mark.float64
def test_evidence_is_applied_before_the_cost_is_counted():
    h, edges, w = grid(40, 40)
    model, evidence = mf.SparseIsing(h, edges, w), np.ones((2, 1600))
    with pytest.raises(mf.TooLargeError, match=r"2\^\d\d"):
        mf.infer(model, mf.Exact())
    evidence[1], evidence[:, 41] = -1, np.nan
    result, pull = mf.infer(model, mf.Exact(), evidence), w[(edges == 41).any(axis=1)].sum()
    assert_allclose(result.mean[:, 41], np.tanh([h[41] + pull, h[41] - pull]))


def wiring_of(size, scopes):
    scopes = np.asarray(scopes)
    table = np.zeros((len(scopes), *[2] * scopes.shape[1]))
    return mf.FactorGraph([2] * size, [(scopes, table)]).structure.wiring


def test_a_shuffled_grid_is_swept():
    edges = np.random.default_rng(0).permutation(400)[oracles.grid_edges(20, 20)]
    assert find_ordering(TensorNetwork.of(wiring_of(400, edges)), 2**50).terms < 2**28


def test_a_random_graph_gets_an_order_with_little_fill_and_then_a_better_tree():
    rng = np.random.default_rng(0)
    wiring = wiring_of(300, [rng.choice(300, 3, replace=False) for _ in range(180)])
    first = find_ordering(TensorNetwork.of(wiring), 2**50).terms
    assert first < 2**38  # by size or sweeps alone, 2^40
    assert plan.find_plan(wiring, frozenset(), False, 2**32).tree.entries.sum() < first / 20


@pytest.fixture
def planning(monkeypatch):
    """Change the limits, so that a model small enough to check gets a large one's plan."""

    def forget():
        for cache in plan._searched, method._engine:
            cache.cache_clear()
        jax.clear_caches()

    def change(**limits):
        for name, value in limits.items():
            monkeypatch.setattr(plan, name, value)
        forget()

    yield change
    forget()


def plan_of(model):
    return mf.Exact().engine(model.outline).solve.__self__.plan


def test_sliced_large_joins_with_zeros_evidence_and_couplings_past_the_range_of_floats(planning):
    planning(UNROLLING_WORK=2**16, SLICE_ENTRIES=2**12)
    counts, pairs = [7, 8, 9, 6, 7, 5], list(itertools.combinations(range(6), 2))
    factors = oracles.random_factors(counts, pairs, zeros=0.1)
    scales, evidence = np.array([1.0, 60.0]), np.array([np.nan] * 5 + [2])
    joints = [oracles.Joint(counts, [(s, t * x) for s, x in factors], evidence) for t in scales]
    model = mf.FactorGraph(counts, [(s, scales[:, None, None] * x) for s, x in factors])
    assert plan_of(model).large.any() and plan_of(model).sliced

    result = jax.jit(lambda model: mf.infer(model, mf.Exact(), evidence))(model)
    drawn = np.asarray(mf.sample(jax.random.key(0), model, 4000, evidence), int)
    best = mf.mode(model, evidence=evidence)
    for member, joint in enumerate(joints):
        assert_allclose(result.log_z[member], joint.log_z, rtol=1e-6)
        assert_allclose(result.marginals[member], joint.marginals, atol=1e-5)
        assert_allclose(result.factor_marginals[1][member], joint.marginal(pairs[1]), atol=1e-5)
        assert (np.asarray(result.marginals[member])[5, :2] == 0).all()
        assert joint.energy[tuple(drawn[member].T)].min() > -np.inf
        shares = (drawn[member, ..., None] == np.arange(9)).mean(axis=0)
        assert_allclose(shares, joint.marginals, atol=0.03)
        assert joint.energy[tuple(np.asarray(best.state[member], int))] == joint.energy.max()


@pytest.mark.float64
def test_second_derivatives_through_large_joins(planning):
    planning(UNROLLING_WORK=2**18)
    h, w = oracles.potts(5, 12)
    direction = np.random.default_rng(0).normal(size=h.shape)
    assert plan_of(mf.Potts(h, w)).large.any()
    found = jax.grad(lambda h: (mf.infer(mf.Potts(h, w)).marginals * direction).sum())(h)
    expected = oracles.slope(lambda h: oracles.potts_joint(h, w).marginals, h, direction)
    assert_allclose(found, expected, atol=1e-8)
    # Improbable entries keep their digits: a large model has enough of them to matter.
    cold, joint = mf.Potts(20 * h, 20 * w), oracles.potts_joint(20 * h, 20 * w)
    assert_allclose(mf.infer(cold).marginals, joint.marginals, rtol=1e-9)


@pytest.mark.float64
def test_joins_of_many_kinds_against_the_forward_algorithm():
    rng = np.random.default_rng(0)
    counts, order = rng.choice([2, 3, 4], 1500), rng.permutation(1500)
    scopes = np.lib.stride_tricks.sliding_window_view(order, 3).tolist()
    factors = oracles.random_factors(counts, scopes)
    forward = np.zeros(counts[order[:2]])
    for _, table in factors:
        forward = np.logaddexp.reduce(forward[..., None] + table, axis=0)
    result = mf.infer(mf.FactorGraph(counts, factors))
    assert_allclose(result.log_z, np.logaddexp.reduce(forward, axis=None), rtol=1e-12)


def test_long_thin_models_are_exact_by_default():
    n = 20_001
    chain = mf.SparseIsing(np.eye(1, n)[0], oracles.grid_edges(1, n), np.full(n - 1, 8.0))
    assert_allclose(mf.infer(chain).mean[-1], np.tanh(1) * np.tanh(8) ** (n - 1), atol=1e-4)

    h, w = np.full(n, 1e-3), np.full(n - 1, 0.05)
    star = mf.SparseIsing(h, np.arange(1, n)[:, None] * [0, 1], w)
    field = h[0] + (n - 1) * np.arctanh(np.tanh(w[0]) * np.tanh(h[0]))
    assert_allclose(mf.infer(star).mean[0], np.tanh(field), atol=1e-3)


@pytest.mark.parametrize("shape", [(10_001, 2), (3000, 5)])
def test_strips_against_a_transfer_matrix(shape):
    h, edges, w = grid(*shape)
    result = mf.infer(mf.SparseIsing(h, edges, w))
    assert result.method == mf.Exact()
    assert_allclose(result.log_z, oracles.strip_log_z(h, w, *shape), rtol=1e-6)


def test_a_cheap_plan_serves_every_set_of_observed_variables():
    model, evidence = mf.SparseIsing(*grid(14, 14)), np.where(np.eye(2, 196), 1, np.nan)
    mf.infer(model, evidence=evidence[0])
    with jax.no_tracing():
        result = mf.infer(model, evidence=evidence[1])
    assert result.mean[1] == 1


def test_the_program_does_not_grow_with_the_steps():
    def operations(*shape):
        model = mf.SparseIsing(*grid(*shape))
        return jax.jit(lambda m: mf.infer(m, mf.Exact())).lower(model).as_text().count("\n")

    assert operations(40, 12) < 1.2 * operations(6, 6)
