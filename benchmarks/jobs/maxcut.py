"""Maximum cuts of Gset graphs, against the simulated annealing of `dwave-samplers`."""

import importlib.util

import numpy as np

import mfjax as mf
from benchmarks.measure import ms, seconds, warm

BEST_KNOWN = {"G1": 11_624, "G11": 564, "G14": 3064, "G22": 13_359, "G43": 6660}
READS, SEEDS = 8, 5


def rows(settings):
    for name, best in BEST_KNOWN.items() if settings.data else ():
        table = np.loadtxt(settings.data / f"maxcut/{name}.txt.gz", np.int32, skiprows=1)
        edges, weights = table[:, :2] - 1, table[:, 2]

        def ours(edges=edges, weights=weights):
            model = mf.SparseIsing(np.zeros(edges.max() + 1), edges, -weights / 2)
            state = np.asarray(mf.mode(model).state)
            return weights @ (state[edges].prod(axis=1) < 0)

        first, calls = seconds(ours), [ours, *peers(edges, weights)]
        times = warm(*calls)
        row = {"Graph": name, "Best known": f"{best:,}", "Cut": f"{ours():,}"}
        row |= {"mfjax, ms": ms(times[0]), "First call, s": f"{first:.1f}"}
        if len(calls) > 1:
            cuts = [calls[1](seed) for seed in range(SEEDS)]
            row |= {"Its cuts": f"{min(cuts):,} to {max(cuts):,}", "Its ms": ms(times[1])}
            row["Speed-up"] = f"{times[1] / times[0]:.1f}×"
        yield row


def peers(edges, weights):
    if not importlib.util.find_spec("dwave"):
        return []
    from dimod import BQM
    from dwave.samplers import SimulatedAnnealingSampler

    model = BQM.from_ising({}, dict(zip(map(tuple, edges.tolist()), weights.tolist())))

    def cut(seed=0):
        found = SimulatedAnnealingSampler().sample(model, num_reads=READS, seed=seed)
        return round((weights.sum() - found.first.energy) / 2)

    return [cut]
