import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles
from tests.test_sampling import CASES, H, W


@pytest.mark.float64
@pytest.mark.parametrize("case", CASES)
def test_likelihoods_equal_the_joint_table(case):
    model, oracle = CASES[case]
    joint = oracle(None).p.reshape(model.state_counts)
    joint = joint.sum((4, 5)) if case == "rbm" else joint
    states = np.argwhere(joint > 0)[::5]
    data = (2 * states - 1 if model.variables.coding == (-1, 1) else states).astype(float)
    assert_allclose(mf.log_likelihood(model, data, mf.Exact()), np.log(joint[*states.T]))
    conditionals = sum(
        np.log((joint / joint.sum(axis, keepdims=True).clip(1e-300))[*states.T])
        for axis in range(joint.ndim)
    )
    assert_allclose(mf.pseudo_log_likelihood(model, data), conditionals)

    data[0, 1] = np.nan
    expected = np.log([joint.sum(1)[*np.delete(states[0], 1)], *joint[*states[1:].T]])
    assert_allclose(mf.log_likelihood(model, data, mf.Exact()), expected)
    assert_allclose(
        jax.jit(lambda data: mf.log_likelihood(model, data, mf.Exact()))(data), expected
    )


@pytest.mark.float64
@pytest.mark.parametrize("method", [mf.TAP(), mf.Bethe()])
def test_gradients_with_hidden_spins(method):
    data = oracles.draw(oracles.ising(H, W), 5)
    data[1:, :2] = np.nan

    @jax.jit
    @jax.value_and_grad
    def total(t):
        return mf.log_likelihood(mf.Ising(H + t * np.c_[[1, 0]], W * (1 + t)), data, method).sum()

    slope = oracles.slope(lambda t: total(float(t))[0], 0.0, 1.0)
    assert_allclose(total(0.0)[1], slope, rtol=1e-6)


def test_the_pseudolikelihood_of_an_rbm_is_not_random():
    model = mf.RBM([0, np.log(9)], [0], np.zeros((2, 1)))
    assert_allclose(mf.pseudo_log_likelihood(model, [[1, 1]]), [np.log(0.5 * 0.9)])


def test_an_impossible_row_has_no_likelihood():
    model = mf.FactorGraph([2, 2], [((0, 1), [[0, -np.inf], [0, 0]])])
    assert_allclose(mf.log_likelihood(model, [[0, 1], [0, 0]], mf.Bethe()), [-np.inf, -np.log(3)])


def test_bad_data():
    model = mf.Ising(H, W)
    with pytest.raises(ValueError, match=r"data\[0, 0\] is 0.*2 \* x - 1"):
        mf.log_likelihood(model, np.zeros((2, 6)), mf.TAP())
    with pytest.raises(ValueError, match="missing.*log_likelihood"):
        mf.pseudo_log_likelihood(model, np.full((2, 6), np.nan))
    assert np.isnan(
        jax.jit(lambda data: mf.log_likelihood(model, data, mf.TAP()))(np.zeros((2, 6)))
    ).all()


def test_a_row_with_gaps_changes_no_other():
    h, w = oracles.glass(22, 1.5)
    model, rows = mf.Ising(h, w), np.random.default_rng(0).choice([-1.0, 1.0], (2000, 22))
    gappy = rows.copy()
    rows[-3] = rows[-1] * np.where(np.arange(22) == 5, -1, 1)
    gappy[-3], gappy[-1, 5], gappy[-2] = rows[-3], np.nan, np.nan
    whole, found = mf.log_likelihood(model, rows), mf.log_likelihood(model, gappy)
    assert_allclose(found[:-2], whole[:-2], rtol=1e-6)
    assert_allclose(found[-2:], [0, np.logaddexp(whole[-1], whole[-3])], atol=1e-4)


@pytest.mark.parametrize("score", [mf.log_likelihood, mf.pseudo_log_likelihood])
def test_a_gradient_over_a_million_rows_keeps_its_digits(score):
    rows = np.where(np.random.default_rng(0).random((10**6, 3)) < 0.01, 1, -1).astype(np.float32)
    blank = mf.Ising(np.zeros(3), np.zeros((3, 3)))
    gradient = jax.jit(jax.grad(lambda model: score(model, rows).mean()))(blank)
    assert_allclose(gradient.h, rows.mean(axis=0, dtype=float), atol=3e-5)


def test_a_failure_names_no_argument_that_the_call_lacks():
    with pytest.warns(mf.ConvergenceWarning) as caught:
        mf.log_likelihood(mf.Ising(H * np.nan, W), np.ones((2, 6)), mf.TAP())
    assert "max_steps" not in str(caught[0].message) and "tol" not in str(caught[0].message)
    assert caught[0].filename == __file__
