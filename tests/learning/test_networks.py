"""Selected edges, standard errors, edge lists and imputation."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp

import mfjax as mf
from tests import oracles

RING = [(i, (i + 1) % 6) for i in range(6)]
H, W = np.linspace(-0.3, 0.3, 6), oracles.dense(6, RING, [0.4, -0.3, 0.5, 0.3, -0.4, 0.3])
SPINS, PAIRS = oracles.all_spins(6), np.triu_indices(6, 1)
FEATURES = np.hstack([SPINS, SPINS[:, PAIRS[0]] * SPINS[:, PAIRS[1]]])
JOINT = oracles.ising(H, W)


def with_gaps(data, share, seed=0):
    return np.where(np.random.default_rng(seed).random(data.shape) < share, np.nan, data)


def flat(parameters):
    return np.append(parameters.h, np.asarray(parameters.w)[PAIRS])


def jacobian(function, point, step=1e-4):
    moves = step * np.eye(len(point))
    return np.array([function(point + d) - function(point - d) for d in moves]).T / (2 * step)


@pytest.mark.parametrize("missing", [0, 0.15])
def test_the_ring_is_found_and_refitted_without_shrinkage(missing):
    data = with_gaps(oracles.draw(JOINT, 3000), missing)
    found = mf.fit(data, sparse=True)
    assert found.stages == ("selection", "exact")
    assert ((found.model.w != 0) == (W != 0)).all()
    assert ((found.standard_errors.w != 0) == (W != 0)).all()
    rows, counts = np.unique(np.nan_to_num(data), axis=0, return_counts=True)
    used, agrees = FEATURES[:, flat(found.model) != 0], (rows[:, None] != -SPINS).all(axis=2)

    def loss(theta):
        logs = used @ theta
        return logsumexp(logs) - counts @ logsumexp(logs * agrees, 1, agrees) / len(data)

    best = minimize(loss, np.zeros(12)).x
    assert_allclose(flat(found.model)[flat(found.model) != 0], best, atol=2e-3)


def test_noise_has_next_to_no_edges_and_a_copied_column_keeps_its_own():
    data = np.random.default_rng(0).random((200, 80)) < np.linspace(0.03, 0.5, 80)
    data[:, 70] = data[:, 60]
    found = mf.fit(data, sparse=True)
    edges = found.edges(errors=False)
    assert found.stages == ("selection", "pseudolikelihood") and len(edges) <= 4
    assert edges.iloc[0, :2].tolist() == [60, 70] and 2 < edges.weight[0] < 10


def test_categories_are_selected_a_table_at_a_time():
    h, w = oracles.potts(4, 3)
    chain = abs(np.subtract.outer(range(4), range(4))) == 1
    joint = oracles.Joint([3] * 4, oracles.potts_factors(h, 1.5 * w * chain[..., None, None]))
    states = np.indices([3] * 4).reshape(4, -1).T
    counts = np.random.default_rng(0).multinomial(4000, joint.p.ravel())
    found = mf.fit(states, weights=counts, sparse=True)
    assert (np.any(found.model.w, axis=(2, 3)) == chain).all()

    # The inverse information of all the indicators, in the zero-sum gauge.
    one = np.eye(3)[states] - 1 / 3
    pairs = [np.einsum("sa,sb->sab", one[:, i], one[:, i + 1]) for i in range(3)]
    features = np.hstack([x.reshape(81, -1) for x in (one, *pairs)])
    own = oracles.Joint(
        [3] * 4, oracles.potts_factors(*map(np.asarray, (found.model.h, found.model.w)))
    )
    information = 4000 * np.cov(features.T, aweights=own.p.ravel(), ddof=0)
    errors = found.standard_errors
    assert_allclose(
        np.append(errors.h, errors.w[[0, 1, 2], [1, 2, 3]]),
        np.linalg.pinv(information, 1e-10).diagonal() ** 0.5,
        rtol=0.01,
    )


@pytest.mark.parametrize("missing", [0, 0.1])
@pytest.mark.parametrize("stage", ["exact", "pseudolikelihood"])
def test_errors_are_those_of_the_estimating_equation(stage, missing):
    data = with_gaps(oracles.draw(JOINT, 3000), missing)
    rows, counts = np.unique(np.nan_to_num(data), axis=0, return_counts=True)
    found = mf.fit(np.where(rows, rows, np.nan), weights=counts, stage=stage, penalty=0)
    agrees = (rows[:, None] != -SPINS).all(axis=2)

    def objective(theta):
        if stage == "exact":
            return FEATURES @ theta - logsumexp(FEATURES @ theta)
        fields = theta[:6] + SPINS @ oracles.dense(6, np.transpose(PAIRS), theta[6:])
        return -np.logaddexp(0, -2 * SPINS * fields).sum(axis=1)

    def scores(theta):
        posterior = agrees * np.exp(FEATURES @ theta)
        return posterior / posterior.sum(axis=1, keepdims=True) @ jacobian(objective, theta)

    theta = flat(found.model).astype(float)
    bread = np.linalg.inv(-jacobian(lambda theta: counts @ scores(theta), theta))
    meat = scores(theta).T * counts @ scores(theta)
    expected = bread if stage == "exact" else bread @ meat @ bread.T
    assert_allclose(flat(found.standard_errors), expected.diagonal() ** 0.5, rtol=0.01)


def test_errors_from_chains_agree_with_those_from_enumeration(monkeypatch):
    first, second = (mf.fit(oracles.draw(JOINT, 3000), sparse=True) for _ in range(2))
    expected = flat(first.standard_errors)
    monkeypatch.setattr("mfjax.learning.uncertainty.MAX_LISTED", 2)
    assert_allclose(flat(second.standard_errors), expected, rtol=0.04)


def test_edges_carry_names_and_codings():
    frame = pd.DataFrame(oracles.draw(JOINT, 3000) > 0, columns=list("abcdef")).assign(g=True)
    found = mf.fit(frame, sparse=True)
    edges, graph = found.edges(), found.to_networkx("0/1")
    assert edges.iloc[0].tolist() == ["c", "d", found.model.w[2, 3], found.standard_errors.w[2, 3]]
    assert list(graph) == list("abcdefg") and graph.number_of_edges() == len(edges) == 6
    assert np.isinf(found.standard_errors.h[6])
    # A 0/1 weight is the log-odds ratio of the pair, given the others.
    logs = np.log(oracles.ising(found.model.h[:6], found.model.w[:6, :6]).p).reshape((2,) * 6)
    ratio = np.diff(np.diff(logs[0, 0, :, :, 0, 0]), axis=0).item()
    assert_allclose(list(graph["c"]["d"].values()), [ratio, 4 * edges.error[0]], rtol=1e-5)


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (0, 1), (1, 2), ("no", "yes")])
def test_imputation_keeps_the_coding_and_matches_columns_by_name(low, high):
    data = with_gaps(oracles.draw(JOINT, 30), 0.3)
    expected = [oracles.ising(H, W, row).mean > 0 for row in data]
    frame = pd.DataFrame(data, columns=list("abcdef")).apply(lambda x: x.map({-1: low, 1: high}))
    model = mf.Ising(H, W, names=list("abcdef"))
    assert (mf.impute(model, frame.to_numpy()) == np.where(expected, high, low)).all()
    filled = mf.impute(model, frame.iloc[:, ::-1]).iloc[:, ::-1]
    assert (filled.to_numpy() == np.where(expected, high, low)).all()
    assert frame.isna().any().any()


def test_imputation_of_categories_and_by_chains():
    w = 3 * np.eye(3) * (1 - np.eye(2))[..., None, None]
    model = mf.Potts(np.zeros((2, 3)), w, labels=[["x", "y", "z"], ["10", "20", "30"]])
    filled = mf.impute(model, pd.DataFrame([["z", np.nan], [None, 20]]))
    assert filled.to_numpy().tolist() == [["z", 30], ["y", 20]]
    twins = mf.Ising(np.zeros(60), 2 * np.kron(np.eye(30), 1 - np.eye(2)))
    data = np.random.default_rng(0).integers(2, size=(4, 30)).repeat(2, axis=1)
    assert (mf.impute(twins, np.where(np.arange(60) % 2, np.nan, data)) == data).all()


def test_refusals():
    data = oracles.draw(JOINT, 3000)
    with pytest.raises(ValueError, match="Leave out l1"):
        mf.fit(data, sparse=True, l1=True)
    with pytest.raises(ValueError, match="another stage"):
        mf.fit(data, stage="mean-field", penalty=0.1).edges()
    with pytest.raises(ValueError, match=r"\(rows, 6\)"):
        mf.impute(mf.Ising(H, W), data[:, :5])
