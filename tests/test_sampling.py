import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles
from tests.methods.test_plefka import TERMS

KEY = jax.random.key(0)
H, W = oracles.glass(6, 0.8)
EDGES = oracles.grid_edges(2, 3)
CARDINALITIES = [2, 3, 3, 2, 2, 3]
FACTORS = oracles.random_factors(
    CARDINALITIES, [(0,), (0, 1), (1, 2, 3), (5, 4), (5, 2)], zeros=0.15
)
with jax.enable_x64():
    CASES = {
        "dense": (mf.Ising(H, W), lambda e: oracles.ising(H, W, e)),
        "sparse": (
            mf.SparseIsing(H, EDGES, W[tuple(EDGES.T)]),
            lambda e: oracles.ising(H, oracles.dense(6, EDGES, W[tuple(EDGES.T)]), e),
        ),
        "sets": (
            mf.HigherOrderIsing(H, TERMS),
            lambda e: oracles.Enumerated(H, oracles.set_energy(6, TERMS), e),
        ),
        "rbm": (mf.RBM(*oracles.rbm(4, 2)), lambda e: oracles.rbm_joint(*oracles.rbm(4, 2), e)),
        "tables": (
            mf.FactorGraph(CARDINALITIES, FACTORS),
            lambda e: oracles.Joint(CARDINALITIES, FACTORS, e),
        ),
    }
EVIDENCE = np.array([np.nan] * 4 + [1, np.nan])


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("by_chains", [False, True])
def test_samples_follow_the_distribution(case, by_chains):
    model, oracle = CASES[case]
    count, p = 20_000, oracle(EVIDENCE).p.ravel()
    init = np.full((count, 6), np.nan) if by_chains else None
    drawn = np.asarray(mf.sample(KEY, model, count, EVIDENCE, init, sweeps=40))
    codes = np.ravel_multi_index(np.maximum(drawn, 0).astype(int).T, model.state_counts)
    counts = np.bincount(codes, minlength=len(p))
    assert not counts[p == 0].any()
    assert (abs(counts - count * p) <= 4.5 * np.sqrt(count * p) + 1).all()


def test_annealing_gives_each_mode_its_share():
    h = np.full(40, 0.015)
    drawn = mf.sample(KEY, mf.Ising(np.stack([h, h]), 0.075 * (1 - np.eye(40))), 3000)
    assert drawn.shape == (2, 3000, 40)
    assert (drawn[0] != drawn[1]).any()
    assert_allclose(drawn.mean(), oracles.curie_weiss_mean(h, 0.075).mean(), atol=0.05)


def test_draws_are_exact_where_chains_would_stick():
    h = np.append(2.5, np.full(19, -0.1))
    drawn = mf.sample(KEY, mf.Ising(h, 3 * (1 - np.eye(20))), 5000)
    assert_allclose(drawn.mean(), np.tanh(h.sum()), atol=0.04)
    chain = mf.SparseIsing(np.full((2, 40), 0.02), oracles.grid_edges(1, 40), np.full(39, 5.0))
    drawn = mf.sample(KEY, chain, 5000)
    assert_allclose(drawn.mean(), np.tanh(0.8), atol=0.03)
    assert (drawn[0] != drawn[1]).any()


@pytest.mark.parametrize("by_chains", [False, True])
def test_a_large_sparse_model_with_a_busy_spin(by_chains):
    edges = np.vstack([oracles.grid_edges(1, 100), np.arange(100, 200)[:, None] * [0, 1]])
    model, init = mf.SparseIsing(np.zeros(200), edges, np.full(199, 0.5)), np.ones((500, 200))
    drawn = mf.sample(KEY, model, 500, init=init if by_chains else None, sweeps=50)
    assert_allclose(drawn[:, edges].prod(axis=2).mean(), np.tanh(0.5), atol=0.015)


def test_failures_are_nan():
    with pytest.warns(mf.ConvergenceWarning, match=r"No samples.*1 of 2.*possible\.$"):
        drawn = mf.sample(KEY, mf.Ising(np.stack([H, H * np.nan]), W), 3)
    assert np.isnan(drawn).all(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("case", CASES)
def test_gibbs_as_a_method(case):
    model, oracle = CASES[case]
    result, exact = mf.infer(model, mf.Gibbs(1, sweeps=200), EVIDENCE), oracle(EVIDENCE)
    assert_allclose(result.log_z, exact.log_z, atol=0.05)
    if case == "tables":
        assert_allclose(result.marginals, exact.marginals, atol=0.015)
    else:
        assert_allclose(
            result.mean, exact.marginals[:, 1] if case == "rbm" else exact.mean, atol=0.03
        )


def test_gibbs_has_derivatives():
    method, exact = mf.Gibbs(sweeps=100), oracles.ising(H, W)
    assert_allclose(mf.covariance(mf.Ising(H, W), method), exact.covariance, atol=0.04)
    assert_allclose(
        jax.grad(lambda h: mf.infer(mf.Ising(h, W), method).log_z)(H), exact.mean, atol=0.03
    )


def test_gibbs_at_any_scale():
    h, w = oracles.glass(6, 20 * 6**0.5, (8,), field=20)
    h[0], w[0] = 0.02, 2 * (1 - np.eye(6))
    result, exact = mf.infer(mf.Ising(h, w), mf.Gibbs()), list(map(oracles.ising, h, w))
    assert_allclose(result.mean, [part.mean for part in exact], atol=0.02)
    assert (abs(result.log_z - np.array([e.log_z for e in exact])) < 4 * result.log_z_error).all()
    assert (result.log_z_error < 0.05).all()


def test_chains_that_have_not_mixed_say_so():
    # Too cold a glass, and too sudden a transition, for so few sweeps.
    glass = mf.Ising(*oracles.glass(300, 10.0, field=1))
    with pytest.warns(mf.ConvergenceWarning, match="more sweeps"):
        assert mf.infer(glass, mf.Gibbs(0, 256, 50)).residual > 0.02
    with pytest.warns(mf.ConvergenceWarning, match="did not mix"):
        assert np.isnan(mf.sample(KEY, glass, 10, sweeps=30)).all()
    potts = mf.Potts(np.zeros((80, 10)), np.multiply.outer(1 - np.eye(80), np.eye(10) * 5.3 / 80))
    for seed in 0, 8, 15, 18:
        with pytest.warns(mf.ConvergenceWarning, match="more sweeps"):
            mf.infer(potts, mf.Gibbs(seed, 64, 100))


def test_a_large_constant_changes_no_sample_and_no_likelihood():
    plain, shifted = mf.Ising(H, W), mf.Ising(H, W + 1e6 * np.eye(6), offset=1e7)
    drawn = mf.sample(KEY, plain, 100)
    assert (mf.sample(KEY, shifted, 100) == drawn).all()
    assert (mf.log_likelihood(shifted, drawn) == mf.log_likelihood(plain, drawn)).all()


@pytest.mark.parametrize("padding", [0, 2])
def test_one_sweep_from_visible_rows_is_one_gibbs_step(padding):
    a, b, w = oracles.rbm(4, 2, strength=2)
    row, layers = np.array([1.0, 0, 1, 1]), (oracles.all_spins(2) + 1) / 2
    probs = 1 / (1 + np.exp(-row @ w - b))
    expected = np.where(layers, probs, 1 - probs).prod(axis=1) @ (
        1 / (1 + np.exp(-layers @ w.T - a))
    )
    init = np.tile(np.append(row, [np.nan] * padding), (20_000, 1))
    drawn = mf.sample(KEY, mf.RBM(a, b, w), 20_000, init=init, sweeps=1)
    assert_allclose(drawn[:, :4].mean(axis=0), expected, atol=0.012)
