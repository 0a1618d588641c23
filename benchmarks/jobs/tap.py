"""TAP on batches of dense models, against each way to map a damped loop over them."""

import time
from functools import partial

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import glass, ms, require_close, seconds, warm
from benchmarks.peers.handwritten import batched, full_precision, tap

SHAPES = [(16384, 16), (2048, 64), (128, 256), (1, 2048), (1, 16), (5000, 23), (300, 150)]


def rows(settings):
    shapes = SHAPES if jax.default_backend() == "cpu" else [*SHAPES, (65536, 64)]
    for batch, n in [] if settings.quick else shapes:
        yield compare(f"{batch:,} × {n:,}", *glass(batch, n, 0.7), batched(tap))
    batch, n = (64, 16) if settings.quick else (20_000, 256)
    h = 0.3 * np.random.default_rng(1).standard_normal((batch, n), np.float32)
    shared = [
        jax.jit(lambda h, w: batched(lambda h: tap(h, w))[0](h)),
        jax.jit(jax.vmap(tap, (0, None))),
    ]
    yield compare(f"{batch:,} × {n}, one matrix", h, glass(1, n, 0.7)[1][0], shared)


def compare(case, h, w, baselines):
    h, w = jax.device_put((h, w))

    def ours():
        return mf.infer(mf.Ising(h, w), mf.TAP(), tol=1e-5)

    cold = seconds(ours)
    with full_precision():
        loops, theirs = warm(*(partial(call, h, w) for call in baselines)), baselines[0](h, w)
    wall, busy = time.perf_counter(), time.process_time()
    (plain,) = warm(ours)
    cores = (time.process_time() - busy) / (time.perf_counter() - wall)
    # A rare glass has two minima, and each solver may find its own.
    gaps = np.abs(ours().mean - theirs).max(axis=-1)
    return {
        "Batch × spins": case,
        "mfjax, ms": ms(plain),
        "Over the best loop": f"{min(loops) / plain:.1f}×",
        "Over `vmap`": f"{loops[-1] / plain:.1f}×",
        "Cores busy": f"{cores:.1f}",
        "First call, s": f"{cold:.1f}",
        "Difference": require_close(case, np.quantile(gaps, 0.999), 0, 1e-3),
    }
