"""The kernel against XLA's path: on a GPU if there is one, and otherwise interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfjax as mf
from mfjax.solve.solvers import Implicit
from tests import oracles

XLA = Implicit(1e-5, 5000)


class Own(mf.MeanField):
    """It has a parameter, an outer product, and sums along both axes."""

    weight: float = 0.3

    def interaction(self, system, mean):
        w, variance = system.couplings.entries, 1 - mean**2
        shares = jnp.log1p(w**2 * jnp.outer(variance, variance))
        return mean @ w @ mean / 2 + self.weight * shares.sum(axis=0) @ jax.nn.sigmoid(mean)


def assert_alike(ours, theirs):
    assert_array_equal(ours.converged, theirs.converged)
    assert_allclose(ours.mean, theirs.mean, atol=1e-5)
    for name in "log_z", "entropy":
        assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "size"), [(mf.TAP(), 1), (mf.Naive(), 5), (Own(), 23), (mf.TAP(), 100)], ids=str
)
def test_one_model(method, size):
    model = mf.Ising(*oracles.glass(size, 0.6))
    result = mf.infer(model, method, solver=mf.OnChip())
    assert result.converged
    assert_alike(result, mf.infer(model, method, solver=XLA))


def test_evidence_a_shared_matrix_and_a_nan_member():
    (h, _), (_, w) = oracles.glass(23, 0.6, (2, 1)), oracles.glass(23, 0.6, (2,))
    h[1, 0, 3], evidence = np.nan, np.where(np.arange(23) % 5, np.nan, [[1], [-1]])
    results = []
    for solver in mf.OnChip(), XLA:
        with pytest.warns(mf.ConvergenceWarning, match="2 of 4"):
            results.append(mf.infer(mf.Ising(h, w), mf.TAP(), evidence, solver=solver))
    assert_alike(*results)


@pytest.mark.parametrize(("count", "size"), [(11, 9), (5, 40)])
def test_members_that_share_threads_stop_each_at_its_own_step(count, size):
    h, w = oracles.glass(size, 0.7, (count,))
    model = mf.Ising(h, w * np.linspace(1, 0, count)[:, None, None])
    ours, theirs = (mf.infer(model, mf.TAP(), solver=solver) for solver in (mf.OnChip(), XLA))
    assert_alike(ours, theirs)
    assert_allclose(ours.steps, theirs.steps, atol=2)
    assert np.ptp(ours.steps) > 10


def test_gradients_under_vmap_take_the_symmetric_part():
    h, w = oracles.glass(12, 0.6, (2, 1))
    lopsided = w[0, 0] + np.triu(w[1, 0]) / 2

    def loss(h, w, solver):
        solve = jax.vmap(jax.vmap(lambda h: mf.infer(mf.Ising(h, w), mf.TAP(), solver=solver)))
        return jnp.sum((result := solve(h)).mean ** 2) + result.entropy.sum()

    slopes = jax.jit(jax.grad(loss, (0, 1)))
    for ours, theirs in zip(slopes(h, lopsided, mf.OnChip()), slopes(h, lopsided, XLA)):
        assert_allclose(ours, theirs, atol=1e-5)


def test_it_rests_on_no_saddle_and_keeps_to_its_steps():
    magnet = mf.Ising(np.zeros(16), 0.15 * (1 - np.eye(16)))
    assert (abs(mf.infer(magnet, mf.Naive(), solver=mf.OnChip()).mean) > 0.9).all()
    with pytest.warns(mf.ConvergenceWarning):
        model = mf.Ising(*oracles.glass(16, 1.0))
        assert mf.infer(model, mf.TAP(), max_steps=2, solver=mf.OnChip()).steps == 2


@pytest.mark.parametrize(
    ("model", "method", "message"),
    [
        (mf.Ising(*oracles.glass(6, 0.5)), None, "Name a method"),
        (mf.Ising(*oracles.glass(6, 0.5)), mf.Bethe(), "a mean field method"),
        (mf.Ising(*oracles.glass(6, 0.5)), mf.Plefka(3), r"shape \(6, 6, 6\)"),
        (mf.Ising(*oracles.glass(6, 0.5)), mf.AdaptiveTAP(), "cannot run this method"),
        (mf.Ising(*oracles.glass(129, 0.5)), mf.TAP(), "at most 128"),
        (mf.RBM(*oracles.rbm(4, 2)), mf.TAP(), "an Ising model"),
    ],
)
def test_what_it_cannot_run_is_refused(model, method, message):
    with pytest.raises(ValueError, match=message):
        mf.infer(model, method, solver=mf.OnChip())


def test_arrays_may_be_kept_on_the_cpu_of_a_machine_with_a_gpu(monkeypatch):
    (h, _), (_, w) = oracles.glass(7, 0.6, (3, 1)), oracles.glass(7, 0.6, (2,))
    model = jax.device_put(mf.Ising(h, w), jax.devices("cpu")[0])
    expected = mf.infer(model, mf.TAP(), solver=XLA)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_alike(mf.infer(model, mf.TAP(), solver=mf.OnChip()), expected)
