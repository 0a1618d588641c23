import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import root

import mfjax as mf
from mfjax.learning import moment_matching
from tests import oracles

H, W = oracles.glass(6, 0.8)
EXACT = oracles.ising(H, W)
DATA = oracles.draw(EXACT, 3000)
ROWS = np.array([[1, 1]] * 4 + [[1, 0], [0, 1]] + [[0, 0]] * 4)


@pytest.mark.parametrize(
    "data",
    [
        ROWS,
        ROWS + 1,
        ROWS + [0, 1],
        2 * ROWS - 1,
        ROWS == 1,
        ROWS.tolist(),
        pd.DataFrame(ROWS, dtype="Int8"),
    ],
)
def test_every_coding_gives_the_same_model(data):
    model = mf.fit(data, penalty=0).model
    assert_allclose(model.h, 0, atol=1e-6)
    assert_allclose(model.w[0, 1], np.log(2), atol=1e-6)


@pytest.mark.parametrize(("stage", "atol"), [("exact", 1e-5), ("pseudolikelihood", 3e-3)])
def test_weights_that_are_the_distribution_give_the_model(stage, atol):
    model = mf.fit(EXACT.spins, weights=EXACT.p, penalty=0, stage=stage).model
    assert_allclose(model.w, W, atol=atol)
    assert_allclose(model.h, H, atol=atol)


@pytest.mark.parametrize("l1", [False, True])
def test_the_penalty_is_the_one_that_is_documented(l1):
    model = mf.fit(DATA, penalty=0.1, l1=l1).model
    w = np.asarray(model.w)
    fitted = oracles.ising(np.asarray(model.h), w)
    gradient = np.cov(DATA.T, ddof=0) - fitted.covariance
    assert_allclose(fitted.mean, DATA.mean(axis=0), atol=1e-5)
    assert_allclose(gradient[w != 0], 0.1 * (np.sign(w) if l1 else w)[w != 0], atol=1e-5)
    assert (abs(gradient[w == 0]) <= 0.1).all()
    assert (np.count_nonzero(w) < 30) == l1


def test_the_chosen_penalty_follows_the_data():
    noise = np.random.default_rng(0).choice([-1, 1], DATA.shape)
    assert mf.fit(DATA).penalty < 0.05 < mf.fit(noise).penalty
    assert_allclose(mf.fit(DATA[::-1]).model.w, mf.fit(DATA).model.w)
    found = mf.fit(DATA, stage="mean-field")
    assert found.stages == ("mean-field",)
    assert abs(found.model.w - W).mean() < 0.3 * abs(W).mean()


def test_missing_values_do_not_weaken_the_couplings():
    data = np.where(np.random.default_rng(1).random(DATA.shape) < 0.3, np.nan, DATA)
    found = mf.fit(data, penalty=1e-4)
    assert (found.rows, found.missing) == (3000, np.isnan(data).sum())

    def likelihood(h, w):
        agrees = ~(data[:, None] == -EXACT.spins).any(axis=2)
        return np.log(agrees @ oracles.ising(np.asarray(h), np.asarray(w)).p).mean()

    # Only a fit close to the maximum explains its own data better than the truth does.
    assert likelihood(found.model.h, found.model.w) > likelihood(H, W)


def test_a_constant_column_is_named_and_uncoupled():
    found = mf.fit(pd.DataFrame({"a": ROWS[:, 0], "never": 0, "b": ROWS[:, 1]}))
    assert found.constant == ("never",)
    assert found.model.names == ("a", "never", "b")
    assert not found.model.w[1].any()
    assert -np.inf < found.model.h[1] < -1
    assert mf.fit([[1, 0], [1, 0]]).constant == (0, 1)


@pytest.mark.parametrize("stage", ["exact", "pseudolikelihood"])
def test_a_column_that_is_seldom_observed_keeps_its_coupling(stage):
    rng = np.random.default_rng(1)
    data = rng.choice([-1.0, 1.0], (2000, 5))
    data[:, 1] = data[:, 0] * np.where(rng.random(2000) < 0.2, -1, 1)
    data[100:, 1] = np.nan
    spins, (i, j) = oracles.all_spins(5), np.triu_indices(5, 1)
    features, agrees = (
        np.hstack([spins, spins[:, i] * spins[:, j]]),
        ~(data[:, None] == -spins).any(axis=2),
    )

    def stationary(parameters):
        """The gradient of the stage's objective, on the rows as these parameters complete them."""
        weights = np.exp(features @ parameters)
        completed = weights * (agrees.T @ (1 / (agrees @ weights))) / len(data)
        if stage == "exact":
            return (completed - weights / weights.sum()) @ features
        w = np.zeros((5, 5))
        w[i, j] = w[j, i] = parameters[5:]
        errors = completed[:, None] * (spins - np.tanh(spins @ w + parameters[:5]))
        return np.append(errors.sum(axis=0), (errors.T @ spins + spins.T @ errors)[i, j])

    best = root(stationary, np.zeros(15)).x
    assert_allclose(mf.fit(data, penalty=0, stage=stage).model.w[i, j], best[5:], atol=0.01)


def test_a_million_rows_of_rare_independent_units():
    rates = np.geomspace(0.001, 0.15, 8)
    data = np.random.default_rng(0).random((10**6, 8)) < rates
    # Columns of noise make the rows differ, or merging would leave few to add up.
    found = mf.fit(
        np.hstack([data, oracles.two_modes(10**6, 20, 0.5, 0.5)]), stage="pseudolikelihood"
    )
    assert abs(found.model.w).max() < 0.02
    fields = found.model.h + found.model.w @ np.append(2 * rates - 1, np.zeros(20))
    assert_allclose(1 / (1 + np.exp(-2 * fields[:8])), data.mean(axis=0), rtol=0.01)


def test_chains_from_anywhere_agree_with_the_data():
    # Rare bursts, as among neurons. The pseudolikelihood's model has a state with every unit on.
    rng, key = np.random.default_rng(0), jax.random.key(0)
    data = rng.random((4000, 40)) < rng.beta(0.4, 5, (4000, 1))
    found, rough = mf.fit(data), mf.fit(data, stage="pseudolikelihood")
    assert found.stages == ("mean-field", "pseudolikelihood", "moments")
    assert (mf.sample(key, rough.model, 4000, init=np.ones(data.shape)) > 0).mean() > 0.5
    for init in None, 2 * data - 1, np.ones(data.shape):
        drawn = mf.sample(key, found.model, 4000, init=init)
        assert abs((drawn > 0).mean(axis=0) - data.mean(axis=0)).mean() < 0.007


def test_a_runaway_state_that_is_left_is_reported(monkeypatch):
    rng = np.random.default_rng(0)
    idle = moment_matching.USUAL._replace(rounds=[(0.0, 1)], stiffnesses=[])
    monkeypatch.setattr(moment_matching, "USUAL", idle)
    with pytest.warns(mf.ConvergenceWarning, match="runaway") as caught:
        found = mf.fit(rng.random((4000, 40)) < rng.beta(0.4, 5, (4000, 1)))
    assert not found.converged and found.stranded > 0.1 and caught[0].filename == __file__


def test_a_distant_mode_that_rare_bursts_hold_up_is_narrowed_away(monkeypatch):
    rng = np.random.default_rng(1)
    data = 0.8 * rng.normal(size=(5000, 1)) + rng.normal(size=(5000, 60)) > 2.4
    brief = moment_matching.USUAL._replace(rounds=[(0.05, 300)])
    monkeypatch.setattr(moment_matching, "USUAL", brief)
    drawn = mf.sample(jax.random.key(0), mf.fit(data, penalty=0.005).model, 2000)
    assert abs((drawn > 0).mean() - data.mean()) < 0.007


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[0, 1], [1, 2]], "row 1 of column 1 holds 2"),
        ([[0, 1], [-1, 1], [-1, 0], [1, 1]], "row 0 of column 0 holds 0"),
        ([[0, 1], [1]], "one length"),
        ([[0, 1], [-99, 0], [1, -99]] * 9, "replace -99 by NaN"),
        ("data.csv", "load_table.*fit_family"),
        ([[0, 1]], "single row"),
        (np.zeros((0, 3)), "not empty"),
        ([[0, np.nan], [1, np.nan]], "Column 1 has no values"),
        (np.zeros((2, 20_000)), "limit"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(ValueError, match=message):
        mf.fit(data)
