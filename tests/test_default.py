"""The default past the reach of `Exact`. Most models have 48 dense spins, and so share programs."""

import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

import mfjax as mf
from mfjax import dispatch
from tests import oracles


def blocks(beta, seed=0):
    """Glasses of 8 spins in one matrix, whose structure the default cannot see."""
    h, w = oracles.glass(8, beta, (6,), seed)
    exact = list(map(oracles.ising, h, w))
    return h.ravel(), block_diag(*w), np.hstack([part.mean for part in exact]), exact


def magnets(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    h, w = [rng.normal(0.4 / n, 0.05, n) for n in sizes], [2.5 / n for n in sizes]
    matrix = block_diag(*(c * (1 - np.eye(n)) for c, n in zip(w, sizes)))
    return np.hstack(h), matrix, np.hstack(list(map(oracles.curie_weiss_mean, h, w)))


EASY, COLD, DOMAINS = blocks(0.4), blocks(2.5), magnets(16, 16, 16)
H, W, MEAN = map(np.array, zip(EASY, COLD, DOMAINS, magnets(48), (EASY[0] * np.nan, *EASY[1:3])))


def error(result, mean):
    return np.abs(np.asarray(result.mean) - mean).mean(axis=-1) / 2


@pytest.fixture(scope="module")
def alone():
    return [mf.infer(mf.Ising(h, w)) for h, w in zip(H[:4], W[:4])]


def test_each_member_gets_what_it_needs(alone):
    assert alone[0].method == mf.AdaptiveTAP()
    assert all(isinstance(result.method, mf.Gibbs) for result in alone[1:])
    for result, mean in zip(alone, MEAN):
        assert result.converged and error(result, mean) < 0.01
    assert_allclose(alone[1].log_z, sum(part.log_z for part in COLD[3]), atol=0.2)


def test_a_batch_changes_no_answer(alone):
    with pytest.warns(mf.ConvergenceWarning, match="default did not converge on 1 of 5"):
        batch = mf.infer(mf.Ising(H, W))
    assert_array_equal(batch.converged, [1, 1, 1, 1, 0])
    assert [batch.method.stages[s].method for s in batch.stage[:4]] == [r.method for r in alone]
    assert_allclose(batch.mean[:4], [result.mean for result in alone], atol=1e-4)
    assert np.isnan(batch.mean[4]).all() and batch.stage[4] == 0


def test_members_on_threads_keep_their_own_answers(alone, monkeypatch):
    def run(query, request):
        result = dispatch.run(query, request)
        if query.is_random:  # freeing arrays lets other threads in, and this gives them time
            weakref.finalize(result, time.sleep, 2).atexit = False
        return result

    monkeypatch.setattr("mfjax.escalation.run", run)
    monkeypatch.setattr("mfjax.escalation.thread_count", lambda _: 3)
    with pytest.warns(mf.ConvergenceWarning):
        batch = mf.infer(mf.Ising(H, W))
    assert_allclose(batch.mean[:4], [result.mean for result in alone], atol=1e-4)


def test_nor_do_jit_and_vmap_and_a_gradient_follows_the_method(alone):
    def log_z(h):
        result = jax.vmap(lambda h, w: mf.infer(mf.Ising(h, w)))(h, W)
        return jnp.where(result.converged, result.log_z, 0).sum(), result

    slopes, batch = jax.jit(jax.grad(log_z, has_aux=True))(H)
    assert_array_equal(batch.converged, [1, 1, 1, 1, 0])
    assert_allclose(batch.mean[:4], [result.mean for result in alone], atol=0.02)
    assert (np.abs(slopes[:4] - MEAN[:4]).mean(axis=1) < 0.04).all()
    assert not slopes[4].any()


@pytest.mark.parametrize("member", range(4))
def test_renumbering_and_flipping_change_nothing(alone, member):
    rng = np.random.default_rng(member)
    signs, order = rng.choice([-1, 1], 48), rng.permutation(48)
    h, w = (signs * H[member])[order], (signs * W[member] * signs[:, None])[order][:, order]
    assert error(mf.infer(mf.Ising(h, w)), (signs * alone[member].mean)[order]) < 0.012


def test_nor_does_a_free_variable_or_the_storage(alone):
    edges, signs = np.transpose(np.triu_indices(48, 1)), np.array([-1, 1])
    tables = np.multiply.outer(W[2][*edges.T], np.outer(signs, signs))
    fields = np.arange(48)[:, None], np.outer(H[2], signs)
    result = mf.infer(mf.FactorGraph([2] * 48 + [3], [fields, (edges, tables)]), budget=3)
    assert result.converged and error(alone[2], 2 * result.mean[:48] - 1) < 0.012
    assert_allclose(result.marginals[48], 1 / 3, atol=1e-3)


def test_an_answer_that_fails_every_test_has_not_converged():
    with pytest.warns(mf.ConvergenceWarning, match="raise the budget"):
        result = mf.infer(mf.Ising(H[2], W[2]), budget=1e-3)
    assert not result.converged and result.error > 0.05


def test_the_budget_says_where_it_is_exact():
    def chosen(*batch, size, **options):
        h, w = (jax.ShapeDtypeStruct(s, "float32") for s in [(*batch, size), (size, size)])
        return jax.eval_shape(lambda h, w: mf.infer(mf.Ising(h, w), **options), h, w).method

    assert chosen(size=24) == chosen(10**5, size=24) == chosen(size=30, budget=10) == mf.Exact()
    assert chosen(size=24, budget=0) != mf.Exact()
    with pytest.raises(ValueError, match="plain number of seconds"):
        chosen(size=4, budget=-1)
    with pytest.raises(ValueError, match="budget is for the default"):
        chosen(size=4, budget=1, method=mf.TAP())


def test_evidence_can_leave_a_member_exact():
    evidence = np.where(np.arange(48) < 16, np.nan, 1)
    result = mf.infer(mf.Ising(H[2], W[2]), evidence=evidence)
    assert result.converged and error(result, np.where(evidence == 1, 1, MEAN[2])) < 1e-4


def test_correlations_and_likelihoods_follow_the_choice():
    for (h, w, _, parts), most in (EASY, 0.04), (COLD, 0.1):
        errors = mf.covariance(mf.Ising(h, w)) - block_diag(*(part.covariance for part in parts))
        assert np.abs(errors).max() < most
    expected = H[1].sum() + W[1].sum() / 2 - sum(part.log_z for part in COLD[3])
    assert_allclose(mf.log_likelihood(mf.Ising(H[1], W[1]), np.ones((1, 48))), expected, atol=0.2)


@pytest.mark.parametrize(("member", "method"), [(0, None), (0, mf.TAP()), (2, mf.TAP()), (1, None)])
def test_the_estimate_is_near_the_error(member, method):
    model = mf.Ising(H[member], W[member])
    true = error(mf.infer(model, method), MEAN[member])
    assert true / 3 < mf.estimate_error(model, method) < 3 * true


@pytest.mark.float64
def test_on_small_models_the_estimate_is_the_error():
    h, w = oracles.glass(8, 1.0, (3,))
    h[2, 0] = np.nan
    with pytest.warns(mf.ConvergenceWarning):
        estimate, result = (f(mf.Ising(h, w), mf.TAP()) for f in (mf.estimate_error, mf.infer))
    assert_allclose(estimate, error(result, [oracles.ising(*pair).mean for pair in zip(h, w)]))
    assert jax.jit(mf.estimate_error)(mf.Ising(h[0], w[0])) == 0


def test_matchings_are_judged_by_clamping():
    weights = np.random.default_rng(0).random((5, 5))
    model = mf.Matchings(weights)
    true = np.abs(mf.infer(model, mf.Bethe()).mean - oracles.matchings(weights, model.perfect)[1])
    assert true.mean() / 3 < mf.estimate_error(model, budget=0) < 3 * true.mean()


def test_a_gradient_without_jit_takes_only_the_stages_that_it_needs(alone):
    slope = jax.grad(lambda h: mf.infer(mf.Ising(h, W[0])).log_z)(H[0])
    assert_allclose(slope, alone[0].mean, atol=1e-5)
