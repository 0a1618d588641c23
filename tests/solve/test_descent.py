import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles

N = 32
FULL = 1 - np.eye(N)
BIPARTITE = (np.arange(N)[:, None] + np.arange(N)) % 2
STRENGTHS = np.linspace(1.2, 6, 20)[:, None, None] / N
HARD = {
    **{f"glass {beta}": oracles.glass(N, beta, (20,)) for beta in (0.5, 0.9, 1.5, 20)},
    "glass with no field": oracles.glass(N, 1.5, (20,), field=0),
    "ferromagnet with no field": (np.zeros((20, N)), STRENGTHS * FULL),
    "antiferromagnet": (oracles.glass(N, 1, (20,))[0], -3 * STRENGTHS * FULL),
    "antiferromagnet in a uniform field": (np.full((20, N), 0.2), -2 * STRENGTHS * BIPARTITE),
}


@pytest.mark.float64
@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("order", "by_hand"), [(1, oracles.naive_map), (2, oracles.tap_map)])
@pytest.mark.filterwarnings("ignore:.*outside its range")
def test_hard_problems_converge_to_minima(case, dtype, order, by_hand):
    h, w = HARD[case]
    result = mf.infer(mf.Ising(h.astype(dtype), w.astype(dtype)), mf.Plefka(order))
    mean = np.asarray(result.mean, float)
    assert result.converged.all()
    assert result.mean.dtype == result.log_z.dtype == result.marginals.dtype == dtype
    assert abs(by_hand(h, w, mean) - mean).max() < (2e-5 if dtype == np.float32 else 1e-10)
    assert oracles.stability(w, mean, order).min() > 0


def test_a_grid_with_no_field_orders_as_one_domain():
    edges = oracles.grid_edges(40, 40)
    result = mf.infer(mf.SparseIsing(np.zeros(1600), edges, np.full(len(edges), 0.6)), mf.Naive())
    assert abs(result.mean.mean()) > 0.9


@pytest.mark.parametrize("field", [1e-4, -1e-4, -1e-12])
def test_a_weak_field_picks_the_branch(field):
    h = np.zeros(N)
    h[3] = field
    result = mf.infer(mf.Ising(h, 2 * FULL / N), mf.Naive())
    assert (np.sign(field) * result.mean > 0.9).all()


def test_a_start_on_an_unstable_solution_is_left():
    w, unstable = 2 * FULL / N, np.full(N, -0.1)
    model = mf.Ising(np.arctanh(unstable) - w @ unstable, w)
    assert abs(mf.infer(model, mf.Naive(), init=unstable).mean).min() > 0.9
    hot = mf.infer(mf.Ising(np.zeros(N), w / 4), mf.Naive())
    assert (hot.mean == 0).all()
    assert abs(mf.infer(mf.Ising(np.zeros(N), w), mf.Naive(), init=hot).mean).min() > 0.9


@pytest.mark.float64
def test_init_picks_the_minimum_and_saves_steps():
    assert (
        mf.infer(mf.Ising(np.full(N, 0.05), 2 * FULL / N), mf.TAP(), init=-np.ones(N)).mean < 0
    ).all()
    h, w = oracles.glass(N, 0.7)
    first = mf.infer(mf.Ising(h, w), mf.TAP())
    again = mf.infer(mf.Ising(h, w), mf.TAP(), init=first)
    assert again.steps == 0
    assert_allclose(again.mean, first.mean)
    assert mf.infer(mf.Ising(h, 1.001 * w), mf.TAP(), init=first).steps < first.steps


def test_tiny_probabilities_keep_their_digits_in_float32():
    result = mf.infer(mf.Ising(np.float32([10, 10]), np.float32([[0, 15], [15, 0]])), mf.Naive())
    assert_allclose(result.marginals[:, 0], np.exp(-50), rtol=1e-3)
    assert_allclose(result.log_z, 35, rtol=1e-6)
