"""Exact marginals of long, thin models, each in a new process."""

import sys

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import ms, process, seconds

SHAPES = ["star", "1", "2", "4"]


def rows(settings):
    for shape in SHAPES[2:3] if settings.quick else SHAPES:
        for size in [1000] if settings.quick else [20_000, 1_000_000]:
            run = process("-m", __name__, shape, size)
            first, again = map(float, run.output.split())
            yield {
                "Model": "Star" if shape == "star" else f"Strip {shape} wide",
                "Spins": f"{size:,}",
                "First call, s": f"{first:.1f}",
                "Warm, ms": ms(again),
                "Peak GB": f"{run.megabytes / 1000:.1f}",
            }


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)  # as in a program of one's own
    shape, size = sys.argv[1], int(sys.argv[2])
    if shape == "star":
        edges = np.arange(1, size)[:, None] * [0, 1]
    else:
        index = np.arange(size).reshape(-1, int(shape))
        ends = [(index[:, :-1], index[:, 1:]), (index[:-1], index[1:])]
        edges = np.concatenate([np.stack([a.ravel(), b.ravel()], axis=1) for a, b in ends])
    rng = np.random.default_rng(0)
    h, w = rng.normal(0, 0.3, size), rng.normal(0, 1, len(edges))
    model = jax.block_until_ready(mf.SparseIsing(h, edges, w))
    print(*(seconds(lambda: mf.infer(model, mf.Exact())) for _ in range(2)))
