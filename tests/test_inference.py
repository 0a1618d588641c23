import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles

H, W = oracles.glass(6, 0.5)
with jax.enable_x64():
    MODEL = mf.Ising(H, W)
EVIDENCE = np.array([1, np.nan, np.nan, -1, np.nan, np.nan])


@pytest.mark.float64
@pytest.mark.parametrize("method", [mf.Naive(), mf.Plefka(4), mf.Exact()])
def test_evidence_is_the_model_of_the_other_spins(method):
    free, seen = np.isnan(EVIDENCE), np.nan_to_num(EVIDENCE)
    rest = mf.Ising((H + W @ seen)[free], W[free][:, free], H @ seen + seen @ W @ seen / 2)
    result, expected = mf.infer(MODEL, method, EVIDENCE), mf.infer(rest, method)
    assert_allclose(result.log_z, expected.log_z)
    assert_allclose(result.mean[free], expected.mean, atol=1e-9)
    assert result.marginals[~free].tolist() == [[0, 1], [1, 0]]
    covariance = mf.covariance(MODEL, method, EVIDENCE)
    assert_allclose(covariance[free][:, free], mf.covariance(rest, method), atol=1e-9)
    assert_allclose(covariance[~free], 0, atol=1e-14)


@pytest.mark.float64
def test_evidence_is_a_batch_axis():
    states = oracles.all_spins(6)
    assert_allclose(mf.infer(MODEL, mf.TAP(), states).log_z, states @ H + oracles.pair_energy(W))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"evidence": [1, 0, 1, 1, 1, 1]}, r"evidence\[1\] is 0.*NaN"),
        ({"evidence": [1, 1]}, "6 variables"),
        ({"evidence": {0, 1}}, "one number for each variable"),
        ({"evidence": np.ones((2, 6)), "init": np.zeros((3, 6))}, "do not broadcast"),
        ({"init": np.zeros(5)}, r"must end in \(6,\)"),
        ({"init": np.full(6, 2)}, "between -1 and 1"),
        ({"tol": -1}, "tol must be"),
        ({"max_steps": 2.5}, "max_steps must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        mf.infer(MODEL, mf.TAP(), **arguments)


def test_things_that_are_not_methods():
    with pytest.raises(TypeError, match=r"mf.TAP\(\)"):
        mf.infer(MODEL, "tap")
    with pytest.raises(ValueError, match="means alone"):
        mf.free_energy(MODEL, mf.Exact(), H)


def test_traced_bad_evidence_does_not_converge():
    solve = jax.jit(lambda evidence: mf.infer(MODEL, mf.TAP(), evidence))
    result = solve(np.stack([EVIDENCE, np.zeros(6)]))
    assert result.converged.tolist() == [True, False]
    assert np.isnan(result.log_z[1])


def test_running_out_of_steps_is_reported():
    with pytest.warns(mf.ConvergenceWarning, match="1 of 1"):
        result = mf.infer(MODEL, mf.TAP(), max_steps=2)
    assert (result.converged, result.steps) == (False, 2)
    assert result.residual > 1e-10
    with pytest.warns(mf.ConvergenceWarning):
        assert np.isnan(mf.covariance(MODEL, mf.TAP(), max_steps=2)).all()
    with pytest.warns(mf.ConvergenceWarning):
        jax.grad(lambda model: mf.infer(model, mf.TAP(), max_steps=2).log_z)(MODEL)


def test_new_values_do_not_recompile():
    traces = []

    class Counted(mf.MeanField):
        def interaction(self, system, mean):
            traces.append(mean)
            return system.couplings.energy(mean)

    def solve(seed):
        h, w = np.random.default_rng(seed).normal(0, 0.3, (2, 6))
        mf.infer(mf.SparseIsing(h, oracles.grid_edges(1, 6), w[:5]), Counted(), EVIDENCE)
        return len(traces)

    assert solve(1) == solve(2) > 0


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("method", [mf.Plefka(4), mf.Exact()])
def test_export_keeps_full_precision(platform, method):
    def loss(model):
        result = mf.infer(model, method)
        return (result.log_z + result.mean[:, 0] + mf.covariance(model, method)[:, 0, 1]).sum()

    model = mf.Ising(*oracles.glass(6, 0.5, (4,), dtype=np.float32))
    function = jax.jit(lambda h, w: jax.value_and_grad(lambda *p: loss(mf.Ising(*p)), (0, 1))(h, w))
    text = jax.export.export(function, platforms=[platform])(model.h, model.w).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_default_settings_are_untouched_and_enough():
    program = """
import jax
before = dict(jax.config.values)
import mfjax as mf
result = mf.infer(mf.Ising([0.1, 0.2], [[0, 0.5], [0.5, 0]]), mf.TAP())
assert result.converged and result.mean.dtype == "float32"
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_solution_with_negative_entropy_is_reported():
    with pytest.warns(mf.ConvergenceWarning, match="outside its range on 1 of 2"):
        h, w = oracles.glass(40, 1.0)
        result = mf.infer(mf.Ising(h, np.stack([w / 2, 4 * w])), mf.TAP())
    assert result.converged.all() and result.in_range.tolist() == [True, False]
