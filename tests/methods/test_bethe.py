import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles
from tests.solve.test_implicit import BRIEF, EVIDENCE, MODELS, assert_derivatives_match_differences

CARDINALITIES = [2, 3, 4, 1, 2, 3, 2, 2]
FOREST = [(1, 0), (2, 1, 4), (2,), (3, 4), (6, 5), ()]


@pytest.mark.float64
def test_a_forest_of_tables_is_exact():
    evidence = np.array([np.nan] * 8)
    evidence[5] = 0
    for seed in range(10):
        factors = oracles.random_factors(CARDINALITIES, FOREST, 3.0, zeros=0.3, seed=seed)
        model = mf.FactorGraph(CARDINALITIES, factors)
        result, exact = (
            mf.infer(model, mf.Bethe(), evidence),
            oracles.Joint(CARDINALITIES, factors, evidence),
        )
        assert_allclose(result.log_z, exact.log_z)
        assert_allclose(result.marginals, exact.marginals, atol=1e-9)
        for scope, table in zip(FOREST, result.factor_marginals, strict=True):
            assert_allclose(table, exact.marginal(scope), atol=1e-9)
    gradient = jax.grad(lambda model: mf.infer(model, mf.Bethe(), evidence).log_z)(model)
    for scope, table in gradient.factors:
        assert_allclose(table, exact.marginal(scope), atol=1e-9)
    assert_allclose(mf.covariance(model, mf.Bethe(), evidence), exact.covariance(), atol=1e-9)


@pytest.mark.float64
@pytest.mark.parametrize(
    ("method", "dtype", "atol"),
    [(mf.TreeReweighted(), np.float64, 1e-9), (mf.Bethe(), np.float32, 1e-4)],
)
def test_a_tree_of_spins_is_exact(method, dtype, atol):
    edges = np.array([[1, 0], [1, 2], [3, 1], [3, 4], [5, 6], [1, 7]])
    evidence = np.array([np.nan, np.nan, np.nan, -1, 1, np.nan, np.nan, np.nan])
    for scale in (1, 30):
        h, w = scale * np.random.default_rng(0).normal(size=(2, 8)).astype(dtype)
        model = mf.SparseIsing(h, edges, w[:6])
        result, exact = (
            mf.infer(model, method, evidence),
            oracles.ising(h, oracles.dense(8, edges, w[:6]), evidence),
        )
        assert result.mean.dtype == result.log_z.dtype == result.factor_marginals.dtype == dtype
        assert_allclose(result.mean, exact.mean, atol=atol)
        assert_allclose(result.log_z, exact.log_z, atol=atol)
        assert_allclose(mf.covariance(model, method, evidence), exact.covariance, atol=atol)
        joint = exact.p.reshape([2] * 8)
        pairs = [np.einsum(joint, range(8), edge.tolist()) for edge in edges]
        assert_allclose(result.factor_marginals, pairs, atol=atol)


def test_news_travels_down_a_long_saturated_chain():
    n = 1500
    h = np.zeros(n)
    h[0], h[-1] = 20, -25
    result = mf.infer(mf.SparseIsing(h, oracles.grid_edges(1, n), np.full(n - 1, 60.0)), mf.Bethe())
    assert_allclose(result.mean, np.tanh(-5), atol=1e-7)


@pytest.mark.float64
def test_every_storage_gives_textbook_propagation():
    h, w = oracles.glass(7, 0.8)
    edges = np.transpose(np.triu_indices(7, 1))
    dense = mf.infer(mf.Ising(h, w), mf.Bethe())
    assert_allclose(dense.mean, oracles.ising_propagation(h, w), atol=1e-9)
    values = w[tuple(edges.T)]
    others = mf.SparseIsing(h, edges, values), mf.HigherOrderIsing(h, [(edges, values)])
    for model in (*others, mf.Ising(h, w).to_factor_graph()):
        result = mf.infer(model, mf.Bethe(), max_steps=BRIEF)
        assert_allclose(result.marginals, dense.marginals, atol=1e-9)
        assert_allclose(result.log_z, dense.log_z)
    assert_allclose(dense.factor_marginals[2, 5].sum(axis=0), dense.marginals[5], atol=1e-9)


@pytest.mark.float64
def test_factor_marginals_lie_in_the_local_polytope():
    scopes = [*map(tuple, oracles.grid_edges(3, 3)), (0, 4, 8)]
    model = mf.FactorGraph([3] * 9, oracles.random_factors([3] * 9, scopes, zeros=0.1))
    result = mf.infer(model, mf.Bethe())
    for scope, table in zip(scopes, result.factor_marginals):
        assert (table >= 0).all()
        for axis, variable in enumerate(scope):
            marginal = np.einsum(table, range(len(scope)), [axis])
            assert_allclose(marginal, result.marginals[variable], atol=1e-9)
    assert mf.infer(model, mf.Bethe(), init=result, max_steps=BRIEF).steps == 0


@pytest.mark.float64
@pytest.mark.filterwarnings("ignore:.*outside its range")
def test_oscillating_problems_converge_with_no_tuning():
    rng = np.random.default_rng(0)
    w = np.triu(rng.uniform(-1, 0, (8, 16, 16)), 1)
    result = mf.infer(mf.Ising(rng.uniform(-0.25, 0.25, (8, 16)), w + w.mT), mf.Bethe())
    i, j = np.triu_indices(16, 1)
    assert_allclose(result.factor_marginals[:, i, j].sum(-1), result.marginals[:, i], atol=1e-8)
    assert_allclose(result.factor_marginals[:, i, j].sum(-2), result.marginals[:, j], atol=1e-8)


@pytest.mark.parametrize("as_tables", [False, True])
def test_a_ferromagnet_with_no_field_orders(as_tables):
    model = mf.Ising(np.zeros(20), 0.08 * (1 - np.eye(20)))
    result = mf.infer(model.to_factor_graph() if as_tables else model, mf.Bethe())
    assert abs(result.marginals[:, 1] - 0.5).min() > 0.35


@pytest.mark.float64
@pytest.mark.parametrize(
    ("kind", "method"),
    [("sparse", mf.TreeReweighted()), ("sets", mf.Bethe())],
)
def test_derivatives(kind, method):
    def outputs(t):
        result = mf.infer(MODELS[kind](t), method, EVIDENCE, tol=1e-13, max_steps=BRIEF)
        return jnp.hstack([result.log_z, result.mean, result.factor_marginals[-1].ravel()[::3]])

    assert_derivatives_match_differences(outputs)


def test_the_bounds_hold_on_spins():
    h, w = oracles.glass(8, 1.5, (20,))
    exact = np.array([oracles.ising(*member).log_z for member in zip(h, w)])
    assert (mf.infer(mf.Ising(h, w), mf.Naive()).log_z < exact).all()
    assert (mf.infer(mf.Ising(h, w), mf.TreeReweighted()).log_z > exact).all()


def test_the_upper_bound_holds_on_tables_with_zeros_and_parallel_factors():
    cardinalities, scopes = [2, 3, 3, 2, 3, 3], [*oracles.grid_edges(2, 3), (1, 0), (4, 1)]
    for seed in range(10):
        factors = oracles.random_factors(cardinalities, scopes, zeros=0.1, seed=seed)
        bound = mf.infer(mf.FactorGraph(cardinalities, factors), mf.TreeReweighted()).log_z
        assert 0 <= bound - oracles.Joint(cardinalities, factors).log_z < 3


def test_the_upper_bound_needs_pairs():
    with pytest.raises(ValueError, match="pairwise.*Bethe"):
        mf.infer(MODELS["sets"](0), mf.TreeReweighted())


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_export(platform):
    def loss(h):
        return mf.infer(
            mf.Ising(h, oracles.glass(6, 1, dtype=np.float32)[1]), mf.Bethe()
        ).mean.sum()

    exported = jax.export.export(jax.jit(jax.grad(loss)), platforms=[platform])(
        jnp.zeros((3, 6), "float32")
    )
    products = [
        line
        for line in exported.mlir_module().splitlines()
        if "dot_general" in line and "stablehlo" in line
    ]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_just_below_the_critical_point_it_still_orders():
    # On a graph of degree 4, propagation orders where 3 tanh w exceeds 1.
    edges = [(i, (i + step) % 12) for i in range(12) for step in (1, 2)]
    w = np.arctanh(np.array([[0.997], [1.003]]) / 3) * np.ones(24)
    hot, cold = mf.infer(mf.SparseIsing(np.zeros(12), edges, w), mf.Bethe()).mean
    assert_allclose(hot, 0, atol=1e-6)
    assert abs(cold).min() > 0.1


@pytest.mark.float64
def test_strong_loops_reach_the_default_tolerance():
    edges, rng = oracles.grid_edges(8, 8), np.random.default_rng(1)
    h, w = rng.uniform(-1, 1, 64), rng.uniform(-10, 10, len(edges))
    result = mf.infer(mf.SparseIsing(h, edges, w), mf.TreeReweighted())
    assert result.converged and result.log_z > oracles.strip_log_z(h, w, 8, 8)


@pytest.mark.parametrize("is_dense", [True, False])
def test_couplings_on_both_sides_of_the_range_of_odds(is_dense):
    edges, rng = np.array([[0, 1], [1, 2], [1, 3], [3, 4]]), np.random.default_rng(0)
    scales = np.array([[0.5], [7.9], [7.9], [8.1], [60]])
    w, h = scales * rng.choice([-1, 1], (5, 4)), scales * rng.normal(size=(5, 5))
    h[2, :2] = 100, 8  # a saturated spin, and one whose field all but cancels its message
    w[2, 0] = -7.9
    matrices = np.array([oracles.dense(5, edges, row) for row in w])
    model = mf.Ising(h, matrices) if is_dense else mf.SparseIsing(h, edges, w)
    result, exact = mf.infer(model, mf.Bethe(), max_steps=BRIEF), map(oracles.ising, h, matrices)
    for member, truth in enumerate(exact):
        assert_allclose(result.mean[member], truth.mean, atol=1e-4)
        assert_allclose(result.log_z[member], truth.log_z, rtol=1e-5)
