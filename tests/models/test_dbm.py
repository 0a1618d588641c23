import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import mfjax as mf
from tests import oracles

BIASES, W = oracles.dbm([4, 3, 2, 2])
MODEL = mf.DBM(BIASES, W)


def test_the_likelihood_sums_over_hidden_and_missing_units(tmp_path):
    mf.save(MODEL, tmp_path / "m.npz")
    rows = np.array([[1, 0, 1, 1], [0, np.nan, 0, 1]])
    given = [oracles.dbm_joint(BIASES, W, np.append(row, [np.nan] * 7)).log_z for row in rows]
    expected = np.array(given) - oracles.dbm_joint(BIASES, W).log_z
    assert_allclose(mf.log_likelihood(mf.load(tmp_path / "m.npz"), rows), expected, atol=1e-5)


def test_naive_mean_field_solves_each_layers_equation_in_a_batch():
    first = np.stack([BIASES[0], -BIASES[0]])
    probs = mf.infer(mf.DBM([first, *BIASES[1:]], W), mf.Naive(), tol=1e-6).marginals[1, :, 1]
    x = np.split(np.asarray(probs), [4, 7, 9])
    assert_allclose(x[0], expit(first[1] + W[0] @ x[1]), atol=1e-5)
    assert_allclose(x[2], expit(BIASES[2] + x[1] @ W[1] + W[2] @ x[3]), atol=1e-5)


@pytest.mark.parametrize(("method", "missing"), [(mf.Naive(), 0), (mf.TAP(), 0.1)])
def test_training_comes_close_to_the_datas_own_entropy(method, missing):
    rng = np.random.default_rng(0)
    patterns = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 0, 0, 0, 1]])
    data = patterns[rng.integers(3, size=3000)] ^ (rng.random((3000, 6)) < 0.1)
    seen = np.where(rng.random(data.shape) < missing, np.nan, data)
    run = mf.train(mf.DBM.start(seen, (4, 2)), seen, method, steps=2000)
    learned = [[np.asarray(x, float) for x in part] for part in (run.model.biases, run.model.w)]
    p = oracles.dbm_joint(*learned).marginal(range(6))
    shares = np.unique(data, axis=0, return_counts=True)[1] / len(data)
    # Independent units are 0.9 nats short.
    assert np.log(p[tuple(data.T)]).mean() > shares @ np.log(shares) - 0.1


def test_held_out_rows_score_better_as_training_goes_on():
    data = np.random.default_rng(0).integers(2, size=(400, 2)).repeat(3, axis=1)
    start = mf.DBM.start(data, (4, 2))
    run = mf.train(start, data[:300], mf.Gibbs(), steps=300, validation=data[300:])
    assert run.history["validation_loss"].min() < 6 * np.log(2) / 3


def test_refusals():
    with pytest.raises(ValueError, match="between each two"):
        mf.DBM(BIASES, W[:2])
    with pytest.raises(ValueError, match="each layer's units"):
        mf.DBM.start(np.eye(3), 5)
    with pytest.raises(ValueError, match="Use log_likelihood"):
        mf.pseudo_log_likelihood(MODEL, np.eye(4))
