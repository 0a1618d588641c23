import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles


def chosen(build, *shapes):
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    return jax.eval_shape(lambda *arrays: mf.infer(build(*arrays)), *arrays).method


def on(edges):
    return lambda h, w: mf.SparseIsing(h, edges, w)


def test_the_default_follows_the_structure_and_the_batch():
    assert chosen(mf.Ising, (16,), (16, 16)) == mf.Exact()
    assert chosen(mf.Ising, (10**6, 16), (16, 16)) == mf.TAP()
    assert chosen(mf.Ising, (100,), (100, 100)).core == mf.AdaptiveTAP()
    assert chosen(on(oracles.grid_edges(10, 10)), (100,), (180,)) == mf.Exact()
    assert chosen(on(oracles.grid_edges(40, 40)), (1600,), (3120,)) == mf.Phases(mf.Bethe())
    assert chosen(on(oracles.grid_edges(1, 50_000)), (50_000,), (49_999,)) == mf.Exact()
    assert chosen(mf.Matchings, (50, 50)) == mf.Bethe()


def test_a_large_ferromagnet_in_a_weak_field():
    h = np.random.default_rng(0).normal(0.003, 0.02, 60)
    model, truth = mf.Ising(h, 0.03 * (1 - np.eye(60))), oracles.curie_weiss_mean(h, 0.03)
    error = np.abs(mf.infer(model).mean - truth).mean() / 2
    assert error < 0.002
    assert mf.estimate_error(model) < 0.005
    restarted = mf.infer(model, mf.Phases(mf.TAP()), restarts=2, anneal=False)
    assert_allclose(restarted.mean, truth, atol=0.03)
    tap_error = np.abs(mf.infer(model, mf.TAP()).mean - truth).mean() / 2
    assert tap_error > 0.2
    assert_allclose(mf.estimate_error(model, mf.TAP()), tap_error, rtol=0.05)


@pytest.mark.float64
def test_on_small_models_the_estimate_is_the_error():
    h, w = oracles.glass(8, 1.0, (3,))
    h[2, 0] = np.nan
    with pytest.warns(mf.ConvergenceWarning):
        estimate, result = (
            mf.estimate_error(mf.Ising(h, w), mf.TAP()),
            mf.infer(mf.Ising(h, w), mf.TAP()),
        )
    truth = [oracles.ising(*member).mean for member in zip(h, w)]
    assert_allclose(estimate, np.abs(result.mean - np.array(truth)).mean(axis=1) / 2)
    assert jax.jit(mf.estimate_error)(mf.Ising(h[0], w[0])) == 0


def test_clamping_measures_the_error_where_no_exact_answer_is_found():
    # Small blocks in one dense matrix, whose structure the default cannot see.
    h, w = oracles.glass(6, 0.8, (10,))
    matrix = np.einsum("bij,bc->bicj", w, np.eye(10)).reshape(60, 60)
    truth = np.hstack([oracles.ising(*block).mean for block in zip(h, w)])
    model = mf.Ising(h.ravel(), matrix)
    error = np.abs(mf.infer(model).mean - truth).mean() / 2
    assert error / 3 < mf.estimate_error(model) < 3 * error
