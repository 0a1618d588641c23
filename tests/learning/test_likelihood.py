import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles
from tests.test_sampling import CASES, H, W


@pytest.mark.parametrize("case", CASES)
def test_likelihoods_equal_the_joint_table(case):
    model, oracle = CASES[case]
    joint = oracle(None).p.reshape(model.state_counts)
    joint = joint.sum((4, 5)) if case == "rbm" else joint
    states = np.argwhere(joint > 0)[::5]
    data = (2 * states - 1 if model.CODING == (-1, 1) else states).astype(float)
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


@pytest.mark.parametrize("method", [mf.TAP(), mf.Bethe()])
def test_gradients_with_hidden_spins(method):
    data = oracles.draw(oracles.ising(H, W), 5)
    data[1:, :2] = np.nan

    def total(t):
        return mf.log_likelihood(mf.Ising(H + t * np.c_[[1, 0]], W * (1 + t)), data, method).sum()

    assert_allclose(jax.jit(jax.grad(total))(0.0), oracles.slope(total, 0.0, 1.0), rtol=1e-6)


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
