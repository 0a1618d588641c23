"""Belief propagation against PGMax, on the competition models where PGMax converges."""

import csv

import numpy as np

import mfjax as mf
from benchmarks.jobs.bethe import compare


def rows(settings):
    if not (settings.data and settings.pgmax):
        return
    folder, ratios = settings.data / "uai", []
    with (folder / "peers.csv").open() as file:
        runs = [run for run in csv.DictReader(file) if run["solver"] == "PGMax_BP"]
    for name in (run["model"] for run in runs if run["converged"] == "True"):
        model = mf.load(folder / f"{name}.uai")
        cells, ratio = compare(
            settings, model, mf.load_evidence(folder / f"{name}.uai.evid", model)
        )
        ratios += [ratio] if ratio else []
        yield {"Model": name, **cells}
    yield {"Model": "Geometric mean", "Speed-up": f"{np.exp(np.mean(np.log(ratios))):.1f}×"}
