"""The edges of simulated networks and of a survey, against eLasso."""

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import ms, seconds, warm
from benchmarks.peers import elasso


def network(seed, spins, count, share=0.1, field=0.2):
    """A share of the pairs is coupled, by 0.2 to 0.5 of either sign."""
    rng = np.random.default_rng(seed)
    w = rng.uniform(0.2, 0.5, (spins, spins)) * rng.choice([-1, 1], (spins, spins))
    w = np.triu(w * (rng.random(w.shape) < share), 1)
    model = mf.Ising(rng.normal(0, field, spins), w + w.T)
    starts = rng.choice([-1, 1], (count, spins))
    return model, np.array(mf.sample(jax.random.key(seed), model, count, init=starts, sweeps=300))


def rows(settings):
    shapes = [(30, 1000, 0.1, 10), (30, 250, 0.1, 10), (60, 2000, 0.05, 2)]
    for spins, count, share, repeats in [(21, 500, 0.1, 1)] if settings.quick else shapes:
        counts = []
        for seed in range(repeats):
            model, data = network(seed, spins, count, share)
            truth, found = np.asarray(model.w) != 0, [ours(data), elasso.edges((data + 1) / 2)]
            counts.append([[(x & ~truth).sum(), (truth & ~x).sum()] for x in found])
        false, missed = np.mean(counts, axis=0).T / 2
        yield {
            "Data": f"{count:,} × {spins}",
            "False edges": "{:.1f} / {:.1f}".format(*false),
            "Missed": "{:.1f} / {:.1f}".format(*missed),
            **timed(data),
        }
    if settings.data:
        data = mf.load_table(settings.data / "surveys/epi.csv").values
        data = data[~np.isnan(data).any(axis=1)]
        found = ours(data).sum() // 2, elasso.edges((data + 1) / 2).sum() // 2
        yield {"Data": "EPI's complete rows", "Edges": "{} / {}".format(*found), **timed(data)}


def ours(data):
    return np.asarray(mf.fit(data, sparse=True, progress=False).model.w) != 0


def timed(data):
    theirs = seconds(lambda: elasso.edges((data + 1) / 2))
    (own,) = warm(lambda: ours(data))
    return {"mfjax, ms": ms(own), "eLasso, ms": ms(theirs), "Speed-up": f"{theirs / own:.0f}×"}
