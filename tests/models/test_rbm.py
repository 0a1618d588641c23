import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles

EVIDENCE = np.array([1, np.nan, np.nan, np.nan, np.nan, np.nan, 0])


@pytest.mark.float64
@pytest.mark.parametrize("visible", [3, 4])
def test_exact_sums_over_either_layer(visible):
    parameters = oracles.rbm(visible, 7 - visible)
    result, exact = (
        mf.infer(mf.RBM(*parameters), mf.Exact(), EVIDENCE),
        oracles.rbm_joint(*parameters, EVIDENCE),
    )
    assert_allclose(result.log_z, exact.log_z)
    assert_allclose(result.mean, exact.marginals[:, 1], atol=1e-12)
    covariance = mf.covariance(mf.RBM(*parameters), mf.Exact(), EVIDENCE)
    assert_allclose(covariance, exact.covariance()[..., 1, 1], atol=1e-12)


@pytest.mark.float64
@pytest.mark.parametrize("method", [mf.Naive(), mf.Plefka(4), mf.Plefka(5), mf.Bethe()])
def test_it_is_the_ising_model_of_its_spins(method):
    a, b, w = oracles.rbm(4, 3)
    full = np.block([[np.zeros((4, 4)), w], [w.T, np.zeros((3, 3))]])
    bias = np.append(a, b)
    spins = mf.Ising(bias / 2 + full.sum(1) / 4, full / 4, bias.sum() / 2 + full.sum() / 8)
    result, expected = (
        mf.infer(mf.RBM(a, b, w), method, EVIDENCE),
        mf.infer(spins, method, 2 * EVIDENCE - 1),
    )
    assert_allclose(result.log_z, expected.log_z)
    assert_allclose(result.mean, expected.marginals[:, 1], atol=1e-9)
    assert_allclose(
        4 * mf.covariance(mf.RBM(a, b, w), method), mf.covariance(spins, method), atol=1e-8
    )


def test_inference_forms_no_square_matrix():
    model = mf.RBM(*oracles.rbm(300, 20))
    text = jax.jit(jax.grad(lambda m: mf.infer(m, mf.Plefka(3)).mean.sum())).lower(model).as_text()
    assert not re.search(r"3[02]0x3[02]0", text)


def test_files_and_bad_shapes(tmp_path):
    a, b, w = oracles.rbm(4, 3)
    for name in "m.npz", "m.uai":
        mf.save(mf.RBM(a, b, w), tmp_path / name)
        assert_allclose(
            mf.infer(mf.load(tmp_path / name), mf.Exact()).log_z, oracles.rbm_joint(a, b, w).log_z
        )
    with pytest.raises(ValueError, match="visible, hidden"):
        mf.RBM(a, b, w.T)


@pytest.mark.parametrize("layer", [slice(0, 8), slice(8, None)])
def test_naive_follows_a_cue_in_either_layer(layer):
    w, cue = np.full((8, 5), 2.0), np.full((2, 13), 0.5)
    cue[:, layer] = [[0.1], [0.9]]
    result = mf.infer(mf.RBM(-w.sum(1) / 2, -w.sum(0) / 2, w), mf.Naive(), init=cue)
    assert (result.mean[0] < 0.1).all() and (result.mean[1] > 0.9).all()
