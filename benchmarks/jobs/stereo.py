"""Disparities of scikit-image's motorcycle at 256 × 256, against PyMaxflow's α-expansion."""

from importlib.util import find_spec

import numpy as np

import mfjax as mf
from benchmarks.measure import added_megabytes, ms, require_close, seconds, warm

# Labels, the cost of one step between neighbours, where it stops growing, and the subsampling.
PROBLEMS = [(16, 5, 4, 4), (16, 10, 2, 2), (16, 20, 1, 3), (16, 3, 8, 2), (64, 5, 4, 1)]


def rows(settings):
    if not settings.quick and find_spec("skimage") and find_spec("maxflow"):
        yield from (compare(*problem) for problem in PROBLEMS)


def compare(labels, step, truncation, subsampling):
    from maxflow.fastmin import aexpansion_grid, energy_of_grid_labeling

    costs, edges, states = (
        matching_costs(labels, subsampling),
        mf.grid_edges(256, 256),
        range(labels),
    )
    table = step * np.minimum(abs(np.subtract.outer(states, states)), truncation).astype(float)

    def ours():
        return mf.mode(
            mf.SparsePotts(-costs.reshape(-1, labels), edges, np.ones(len(edges)), -table)
        )

    cold, times = seconds(ours), warm(ours, lambda: aexpansion_grid(costs, table))
    best, theirs = ours(), energy_of_grid_labeling(costs, table, aexpansion_grid(costs, table))
    energy = energy_of_grid_labeling(costs, table, np.reshape(best.state, (256, 256)).astype(int))
    require_close("stereo", -best.log_weight / energy, 1, 1e-5)
    return {
        "Labels": labels,
        "Table": f"{step} min(d, {truncation})",
        "Energy over its": f"{energy / theirs - 1:+.2%}",
        "Over the bound": f"{energy / -best.bound - 1:+.2%}",
        "mfjax, ms": ms(times[0]),
        "α-expansion, ms": ms(times[1]),
        "Speed-up": f"{times[1] / times[0]:.1f}×",
        "First call, s": f"{cold:.1f}",
        "MB": f"{added_megabytes(ours):,.0f}",
    }


def matching_costs(labels, subsampling):
    """Differences of grey, up to 20. A subsampled image is mirrored to fill the square."""
    from skimage.data import stereo_motorcycle

    left, right = (
        np.pad(image[::subsampling, ::subsampling].mean(axis=2), (0, 256), "reflect")[:256]
        for image in stereo_motorcycle()[:2]
    )
    columns = labels + np.arange(256)[:, None]
    return np.minimum(abs(left[:, columns] - right[:, columns - np.arange(labels)]), 20)
