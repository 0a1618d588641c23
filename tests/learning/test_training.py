import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles
from tests.test_sampling import CASES

H, W = oracles.glass(5, 0.3)
EXACT = oracles.ising(H, W)
with jax.enable_x64():
    BLANK = mf.Ising(0 * H, 0 * W)


@pytest.mark.float64
@pytest.mark.parametrize(
    ("method", "atol"),
    [
        (mf.Exact(), 1e-5),
        (mf.Naive(), 0.04),
        (mf.Plefka(3), 2e-3),
        (mf.Bethe(), 0.06),
        (mf.Gibbs(), 0.02),
    ],
)
def test_a_known_model_is_recovered(method, atol):
    model = mf.train(BLANK, EXACT.spins, method, weights=EXACT.p).model
    assert_allclose(model.w, W, atol=atol)
    assert_allclose(model.h, H, atol=atol)
    assert model.offset == 0


def test_moments_are_those_of_linear_response():
    edges = oracles.grid_edges(1, 5)
    start = mf.SparseIsing(0 * H, edges, np.zeros(4))
    model = mf.train(start, EXACT.spins, mf.TAP(), weights=EXACT.p).model
    assert_allclose(mf.infer(model, mf.TAP()).mean, EXACT.mean, atol=1e-5)
    assert_allclose(mf.covariance(model, mf.TAP())[*edges.T], EXACT.covariance[*edges.T], atol=1e-5)


@pytest.mark.parametrize(
    ("case", "method"),
    [
        ("sets", mf.TAP()),
        ("tables", mf.Bethe()),
        ("tables", mf.Gibbs()),
        ("rbm", mf.Gibbs()),
        ("rbm", mf.Plefka(3)),
    ],
)
def test_every_kind_of_model_learns(case, method):
    truth = CASES[case][0]
    data = mf.sample(jax.random.key(0), truth, 2000)[:, : truth.visible_size]
    start = jax.tree.map(lambda leaf: 0.01 * leaf, truth)
    trained = mf.train(start, data, method, steps=400).model
    before, after, best = (
        mf.log_likelihood(m, data, mf.Exact()).mean() for m in (start, trained, truth)
    )
    assert best - after < 0.1 * (best - before)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (np.isinf(a) == np.isinf(b)).all(), trained, truth)
    )


def test_hidden_spins():
    rng = np.random.default_rng(0)
    cause = rng.choice([-1, 1], (500, 1))
    data = np.hstack(
        [cause * rng.choice([-1, 1], (500, 4), p=[0.15, 0.85]), np.full((500, 1), np.nan)]
    )
    star = mf.SparseIsing(np.zeros(5), [[i, 4] for i in range(4)], np.full(4, 0.2))
    model = mf.train(star, data, mf.Bethe(), steps=150, batch_size=100).model
    assert_allclose(model.w, np.arctanh(0.7), atol=0.2)


@pytest.mark.float64
def test_a_run_resumes_exactly():
    data, optimizer = oracles.draw(EXACT, 200), optax.adam(0.02)
    whole = mf.train(BLANK, data, mf.TAP(), optimizer, 70, batch_size=20)
    first = mf.train(BLANK, data, mf.TAP(), optimizer, 30, batch_size=20)
    second = mf.train(BLANK, data, mf.TAP(), optimizer, 40, batch_size=20, state=first.state)
    assert_allclose(second.model.w, whole.model.w, atol=1e-12)
    assert_allclose(np.append(first.history["loss"], second.history["loss"]), whole.history["loss"])


@pytest.mark.float64
def test_an_optimizer_with_a_line_search():
    model = mf.train(BLANK, EXACT.spins, mf.Exact(), optax.lbfgs(), 25, weights=EXACT.p).model
    assert_allclose(model.w, W, atol=1e-6)


@pytest.mark.float64
def test_early_stopping_returns_the_best_model():
    data, held_out = oracles.draw(EXACT, 15), oracles.draw(EXACT, 500, seed=1)
    run = mf.train(BLANK, data, mf.Exact(), optax.sgd(0.005), 5000, validation=held_out, patience=2)
    assert len(run.history["loss"]) < 1000
    loss = -mf.log_likelihood(run.model, held_out, mf.Exact()).mean()
    assert_allclose(loss, run.history["validation_loss"].min())
    assert loss < run.history["validation_loss"][-1]


@pytest.mark.float64
def test_a_failing_member_is_left_alone_and_harms_no_other():
    data = np.stack([oracles.draw(EXACT, 100, seed) for seed in range(2)])
    broken = np.stack([0 * H, [np.nan, 1, 1, 1, 1]])
    with pytest.warns(mf.ConvergenceWarning, match="60 of 120"):
        run = mf.train(mf.Ising(broken, np.zeros((2, 5, 5))), data, mf.TAP(), steps=60)
    assert_allclose(run.model.h[1], broken[1])
    assert_allclose(run.model.w[0], mf.train(BLANK, data[0], mf.TAP(), steps=60).model.w, atol=1e-7)


@pytest.mark.parametrize("kind", ["spins", "matchings"])
def test_any_optimizer_leaves_a_model_that_loads(kind, tmp_path):
    start, data = mf.Ising(0 * H, 0 * W), oracles.draw(EXACT, 50)
    if kind == "matchings":
        start, data = mf.Matchings([[1.0, 0], [1, 1]], perfect=False), [[1, 0, 0, 0], [0, 0, 0, 1]]
    model = mf.train(start, data, mf.Exact(), optax.noisy_sgd(0.5, 1.0, key=0), 30).model
    mf.save(model, tmp_path / "m.npz")
    assert jax.tree.all(jax.tree.map(np.array_equal, mf.load(tmp_path / "m.npz"), model))
    assert kind == "spins" or model.weights[0, 1] == 0


def test_weights_are_repeats():
    rows, counts = EXACT.spins[::4], np.array([30, 0, 10, 70, 20, 5, 0, 40])
    start, repeated = mf.Ising(0 * H, 0 * W), np.repeat(rows, counts, axis=0)
    runs = [
        mf.train(start, d, mf.Gibbs(), steps=50, weights=c)
        for d, c in [(rows, counts), (repeated, None)]
    ]
    assert_allclose(runs[0].model.w, runs[1].model.w, atol=1e-6)


def test_chains_give_distant_modes_their_weights():
    data = 2.0 * oracles.two_modes(1000, 14, 0.3, 0.02) - 1
    model = mf.train(mf.Ising(np.zeros(14), np.zeros((14, 14))), data, mf.Gibbs(chains=100)).model
    assert_allclose(mf.infer(model).mean, data.mean(axis=0), atol=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "moments"}, "mean field method"),
        ({"steps": 0}, "1 or more"),
        ({"weights": [1]}, "each of 32 rows"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        mf.train(BLANK, EXACT.spins, mf.Exact(), **arguments)
