"""Errors of approximations on the competition models, beside the peers' recorded ones."""

import csv

import jax
import numpy as np

import mfjax as mf
from benchmarks.problems import competition


def rows(settings):
    if not settings.data:
        return
    folder, errors = settings.data / "uai", []
    with (folder / "peers.csv").open() as file:
        peers = {(run["model"], run["solver"]): run for run in csv.DictReader(file)}
    for path in sorted(folder.glob("*.uai")):
        with jax.enable_x64():
            model, evidence, log_z, error_of = competition(path)
            bethe = mf.infer(model, mf.Bethe(), evidence)
            naive = mf.infer(model, mf.Naive(), evidence, restarts=32)
        found = {"Bethe": (error_of(np.asarray(bethe.marginals)), bethe.converged)}
        for solver, name in (("libDAI_BP", "libDAI"), ("PGMax_BP", "PGMax")):
            peer = peers[path.stem, solver]
            found[name] = float(peer["mean_abs_marginal_error"]), peer["converged"] == "True"
        errors.append([error for error, _ in found.values()])
        yield {
            "Model": path.stem,
            **{name: f"{e:.4f}" if sound else f"({e:.4f})" for name, (e, sound) in found.items()},
            "Naive bound": f"{float(naive.log_z) - log_z:+.3f}",
            "libDAI's": f"{float(peers[path.stem, 'libDAI_MF']['log_z_error']):+.3f}",
        }
        jax.clear_caches()
    yield {"Model": "Mean", **{name: f"{e:.4f}" for name, e in zip(found, np.mean(errors, axis=0))}}
