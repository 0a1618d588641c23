import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

import mfjax as mf
from mfjax.solve import matrices, process, streaming
from tests import oracles

SECOND = {"a/cpu.max": "100000 100000", "a/memory.max": "2000000000", "a/b/memory.max": "max"}
FIRST = {
    "cpu,cpuacct/a/b/cpu.cfs_quota_us": "50000",
    "cpu,cpuacct/a/b/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "memory/memory.limit_in_bytes": "2000000000",
}


@pytest.mark.parametrize(
    ("membership", "files"), [("0::/a/b", SECOND), ("4:memory:/a/b\n1:cpu,cpuacct:/a/b", FIRST)]
)
def test_the_limits_of_a_container(tmp_path, monkeypatch, membership, files):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(process, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(process, "GROUPS", tmp_path)
    monkeypatch.setattr(process, "_cpu_quota", process._cpu_quota.__wrapped__)
    assert (process.core_count(), process.host_bytes.__wrapped__()) == (1, 2 * 10**9)


def test_calls_from_several_threads_leave_blas_as_it_was():
    model = mf.Ising(*oracles.glass(16, 0.7, (2000,)))
    mf.infer(model, mf.TAP())
    before = threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: mf.infer(model, mf.TAP()).converged.all(), range(40)))
    assert threadpool_info() == before


def test_worker_threads_have_the_contexts_of_their_caller():
    seen = {}

    def record(piece):
        seen[threading.get_ident()] = jax.config.values
        return piece

    with jax.enable_x64(), jax.default_matmul_precision("highest"), jax.debug_infs():
        streaming.stream(record, np.zeros(8), 0, pieces=4, threads=2)
        assert len(seen) > 1 and all(values == jax.config.values for values in seen.values())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="LAPACK serves the CPU")
@pytest.mark.parametrize("size", [48, 200, 600])
def test_a_definite_inverse_needs_no_lapack_and_so_none_of_its_threads(size):
    root = np.random.default_rng(0).normal(size=(size, 2 * size))
    matrix, invert = root @ root.T / size, jax.jit(matrices.positive_inverse)
    inverse, log_det = invert(matrix)
    assert_allclose(inverse, np.linalg.inv(matrix), atol=2e-5)
    assert_allclose(log_det, np.linalg.slogdet(matrix)[1], rtol=1e-5)
    assert "lapack" not in invert.lower(matrix).as_text()


def test_calls_that_work_outside_jit_leave_strict_promotion_alone():
    rows, machine = np.random.default_rng(0).integers(3, size=(20, 4)), mf.RBM(*oracles.rbm(4, 2))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = (
            mf.contacts(rows),
            mf.estimate_error(machine, mf.Naive()),
            machine.hidden_odds(rows),
        )
    usual = mf.contacts(rows), mf.estimate_error(machine, mf.Naive()), machine.hidden_odds(rows)
    assert all(map(np.allclose, strict, usual))
