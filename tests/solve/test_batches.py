import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import mfjax as mf
from mfjax.solve import batch, loop
from tests import oracles
from tests.solve.test_implicit import BRIEF


def assert_solves_tap(h, w, result):
    assert result.converged.all()
    assert_allclose(oracles.tap_map(h, w, np.asarray(result.mean)), result.mean, atol=1e-9)


@pytest.mark.float64
@pytest.mark.parametrize(
    ("fields", "matrices"),
    [
        ((700,), (700,)),
        ((3000,), ()),
        ((), (5,)),
        ((90, 1), (7,)),
        ((2, 3, 50), (3, 1)),
        ((0,), ()),
    ],
)
def test_batch_axes_broadcast(fields, matrices):
    h, w = oracles.glass(16, 0.7, fields)[0], oracles.glass(16, 0.7, matrices)[1]
    result = mf.infer(mf.Ising(h, w), mf.TAP())
    assert result.log_z.shape == np.broadcast_shapes(fields, matrices)
    assert_solves_tap(h, w, result)


@pytest.mark.float64
def test_vmap_is_the_same_as_batch_axes():
    h, w = oracles.glass(16, 0.7, (3, 200))
    mapped = jax.vmap(lambda model: mf.infer(model, mf.TAP()))(mf.Ising(h, w))
    assert_allclose(mapped.mean, mf.infer(mf.Ising(h, w), mf.TAP()).mean, atol=1e-8)


@pytest.mark.float64
def test_the_schedule_for_accelerators(monkeypatch):
    monkeypatch.setattr(loop._Batch, "in_chunks", loop._Batch.whole)
    monkeypatch.setattr(loop, "LAUNCH_BYTES", 2**12)
    monkeypatch.setattr(loop, "REGROUP_SHARE", 2**15 / loop.memory.device_bytes())
    h, w = oracles.glass(11, 0.9, (3, 150))
    assert_solves_tap(h, w[0], mf.infer(mf.Ising(h, w[0]), mf.TAP()))


@pytest.mark.float64
def test_a_batch_in_pieces(monkeypatch):
    monkeypatch.setattr(batch, "piece_bytes", lambda: 2**14)
    h, w = oracles.glass(13, 0.5, (23,))
    assert_solves_tap(h, w, mf.infer(mf.Ising(h, w), mf.TAP()))
    gradient = jax.grad(lambda h: mf.infer(mf.Ising(h, w), mf.TAP()).log_z.sum())(h)
    assert_allclose(oracles.tap_map(h, w, np.asarray(gradient)), gradient, atol=1e-9)


@pytest.mark.parametrize("method", [mf.TAP(), mf.Exact()])
def test_second_derivatives_survive_a_scan(method):
    h, edges, w = oracles.glass(20, 0.5)[0], oracles.grid_edges(1, 20), np.full(19, 0.3)

    def loss(t):
        return (mf.infer(mf.SparseIsing(t * h, edges, w), method).mean ** 2).sum()

    def scanned(t):
        return jax.lax.map(loss, t[None])[0]

    slope = jax.jit(jax.grad(loss))
    assert_allclose(jax.grad(jax.grad(scanned))(1.0), oracles.slope(slope, 1.0, 1, 1e-2), rtol=2e-3)


def test_a_shared_matrix_is_never_repeated():
    h, w = jax.ShapeDtypeStruct((2000, 256), "float32"), jax.ShapeDtypeStruct((256, 256), "float32")

    def loss(h, w):
        result = mf.infer(mf.Ising(h, w), mf.TAP(), evidence=np.nan * h)
        return result.log_z.sum() + result.mean.sum()

    text = jax.jit(jax.grad(loss, (0, 1))).lower(h, w).as_text()
    shapes = {tuple(map(int, s.split("x")[:-1])) for s in re.findall(r"tensor<((?:\d+x)+)", text)}
    assert max(map(np.prod, shapes)) <= 2 * 2000 * 256


@pytest.mark.parametrize("name", ["h", "w"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_member_changes_no_other(name, poison):
    arrays = dict(zip("hw", oracles.glass(8, 0.7, (5000,), dtype=np.float32)))
    clean = mf.infer(mf.Ising(**arrays), mf.TAP())
    arrays[name][77] = poison
    with pytest.warns(mf.ConvergenceWarning, match="1 of 5,000.*max_steps") as caught:
        result = mf.infer(mf.Ising(**arrays), mf.TAP())
    assert len(caught) == 1
    assert np.flatnonzero(~result.converged).tolist() == [77]
    assert np.isnan(result.mean[77]).all()
    assert_allclose(np.delete(result.mean, 77, 0), np.delete(clean.mean, 77, 0), atol=2e-4)


@pytest.mark.float64
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_derivatives_of_sharded_batches(axis_type):
    h, w = oracles.glass(16, 0.7, (40,))
    mesh = jax.make_mesh((2,), ("models",), (axis_type,), devices=jax.devices("cpu"))
    model = jax.device_put(mf.Ising(h, w), NamedSharding(mesh, PartitionSpec("models")))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda model: mf.infer(model, mf.TAP()).mean.sum()))(model)
    assert_allclose(
        gradient.h, np.sum(mf.covariance(model, mf.TAP()), axis=1), rtol=1e-6, atol=1e-8
    )


@pytest.mark.float64
@pytest.mark.parametrize("method", [mf.TAP(), mf.Bethe(), mf.Exact()])
def test_inside_shard_map(method):
    h, w = oracles.glass(8, 0.7, (1600,))
    mesh = jax.make_mesh((2,), ("models",), (AxisType.Auto,), devices=jax.devices("cpu"))
    split = PartitionSpec("models")

    def local(h):
        return jax.grad(lambda h: mf.infer(mf.Ising(h, w[0]), method, max_steps=BRIEF).mean.sum())(
            h
        )

    sharded = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=split, out_specs=split))(h)
    last = jax.jit(
        lambda h: mf.infer(mf.Ising(h, w[0]), method, tol=1e-13, max_steps=BRIEF).mean.sum()
    )
    assert_allclose(sharded[-1].sum(), oracles.slope(last, h[-1], 1), rtol=1e-6)
