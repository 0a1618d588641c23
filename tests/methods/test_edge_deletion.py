import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles

COUNTS = [2, 3, 2, 3, 2, 2, 3, 2, 2]
SCOPES = [*map(tuple, oracles.grid_edges(3, 3)), (0, 4, 8), (2, 6), (1,)]
FACTORS = oracles.random_factors(COUNTS, SCOPES, strength=0.7, zeros=0.08)
EVIDENCE = np.where(np.arange(9) == 4, 0, np.nan)


def test_it_spans_bethe_to_exact():
    model, exact = mf.FactorGraph(COUNTS, FACTORS), oracles.Joint(COUNTS, FACTORS, EVIDENCE)
    plain, whole = (mf.infer(model, mf.EdgeDeletion(e), EVIDENCE) for e in (1, 2**12))
    bethe = mf.infer(model, mf.Bethe(), EVIDENCE)
    for name in "marginals", "log_z", "entropy":
        assert_allclose(getattr(plain, name), getattr(bethe, name), atol=1e-4)
    assert_allclose(plain.factor_marginals[-3], bethe.factor_marginals[-3], atol=1e-4)
    assert_allclose(whole.marginals, exact.marginals, atol=1e-5)
    assert_allclose(whole.log_z, exact.log_z, atol=1e-5)


def test_larger_regions_are_more_accurate_on_average():
    edges, rng = oracles.grid_edges(8, 8), np.random.default_rng(0)
    model = mf.SparseIsing(
        rng.uniform(-0.3, 0.3, (16, 64)), edges, rng.uniform(-0.7, 0.7, (16, 112))
    )
    exact, *found = (mf.infer(model, m).mean for m in (mf.Exact(), mf.Bethe(), mf.EdgeDeletion(32)))
    errors = [np.abs(mean - exact).mean() for mean in found]
    assert 1e-5 < errors[1] < errors[0] / 2


@pytest.mark.float64
def test_its_derivatives_are_those_of_its_free_energy():
    (h, w), method = oracles.glass(7, 0.8), mf.EdgeDeletion(8)
    direction = np.random.default_rng(0).normal(size=7)

    def answer(h):
        result = mf.infer(mf.Ising(h, w), method)
        return jax.numpy.append(result.mean, result.log_z)

    value, slope = jax.jvp(answer, (h,), (direction,))
    assert_allclose(slope, oracles.slope(answer, h, direction, 1e-4), atol=1e-5)
    assert_allclose(slope[-1], value[:-1] @ direction, atol=1e-8)


def test_strong_fields_and_a_broken_member():
    h, w = oracles.glass(7, 0.8, (2,), field=60)
    h[1, 0] = np.nan
    with pytest.warns(mf.ConvergenceWarning, match="1 of 2"):
        result = mf.infer(mf.Ising(h, 20 * w), mf.EdgeDeletion(8))
    assert_allclose(result.log_z[0], oracles.ising(h[0], 20 * w[0]).log_z, rtol=1e-5)
    assert np.isnan(result.mean[1]).all()


def test_bad_sizes():
    with pytest.raises(ValueError, match="whole number from 1"):
        mf.EdgeDeletion(0.5)
    edges = oracles.grid_edges(300, 300)
    with pytest.raises(mf.TooLargeError, match="Use Bethe"):
        mf.infer(mf.SparseIsing(np.zeros(300**2), edges, np.ones(len(edges))), mf.EdgeDeletion())
