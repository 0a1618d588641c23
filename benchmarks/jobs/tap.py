"""TAP on batches of dense models, against a damped loop under `jit(vmap(...))`."""

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import glass, ms, require_close, seconds, warm
from benchmarks.peers.handwritten import batched_tap, full_precision, shared_matrix_tap

SHAPES = [(16384, 16), (2048, 64), (128, 256), (1, 2048), (1, 16), (5000, 23), (300, 150)]


def rows(settings):
    shapes = SHAPES if jax.default_backend() == "cpu" else [*SHAPES, (65536, 64)]
    for batch, n in [(64, 16)] if settings.quick else shapes:
        yield compare(f"{batch:,} × {n:,}", *glass(batch, n, 0.7), batched_tap)
    batch, n = (64, 16) if settings.quick else (100_000, 256)
    h = 0.3 * np.random.default_rng(1).standard_normal((batch, n), np.float32)
    yield compare(f"{batch:,} × {n}, one matrix", h, glass(1, n, 0.7)[1][0], shared_matrix_tap)


def compare(case, h, w, baseline):
    h, w = jax.device_put((h, w))

    def ours():
        return mf.infer(mf.Ising(h, w), mf.TAP(), tol=1e-5)

    def theirs():
        with full_precision():
            return baseline(h, w)

    cold = seconds(ours)
    plain, loop = warm(ours, theirs)
    # A rare glass has two minima, and each solver may find its own.
    gaps = np.abs(ours().mean - theirs()).max(axis=-1)
    return {
        "Batch × spins": case,
        "mfjax, ms": ms(plain),
        "Damped loop, ms": ms(loop),
        "Speed-up": f"{loop / plain:.1f}×",
        "First call, s": f"{cold:.1f}",
        "Difference": require_close(case, np.quantile(gaps, 0.999), 0, 1e-3),
    }
