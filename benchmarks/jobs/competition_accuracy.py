"""Errors on the competition models in float64, beside the peers' recorded ones."""

import csv
import warnings

import jax
import numpy as np

import mfjax as mf


def rows(settings):
    if not settings.data:
        return
    folder = settings.data / "uai"
    with (folder / "peers.csv").open() as file:
        peers = {(run["model"], run["solver"]): run for run in csv.DictReader(file)}
    for path in sorted(folder.glob("*.uai")):
        with (
            jax.enable_x64(),
            warnings.catch_warnings(action="ignore", category=mf.ConvergenceWarning),
        ):
            cells = measure(path)
        for solver, name in (("libDAI_BP", "libDAI"), ("PGMax_BP", "PGMax")):
            run = peers[path.stem, solver]
            cells[name] = marked(
                f"{float(run['mean_abs_marginal_error']):.4f}", run["converged"] == "True"
            )
        yield {"Model": path.stem, **cells}


def measure(path):
    model = mf.load(path)
    evidence = mf.load_evidence(f"{path}.evid", model)
    log_z = np.log(10) * float(path.with_suffix(".uai.PR").read_text().split()[-1])
    methods = [mf.Naive(), mf.TreeReweighted(), mf.Bethe()]
    cells = {}
    for method in methods:
        cells[f"ln Z by {method.name}"] = "–"
        if method != mf.TreeReweighted() or model.arity <= 2:
            result = mf.infer(model, method, evidence)
            cells[f"ln Z by {method.name}"] = marked(
                f"{result.log_z - log_z:+.3f}", result.converged
            )

    numbers = iter(path.with_suffix(".uai.MAR").read_text().split()[2:])
    exact = [[float(next(numbers)) for _ in range(int(count))] for count in numbers]
    errors = [
        np.abs(ours[: len(p)] - p).mean() for ours, p in zip(np.asarray(result.marginals), exact)
    ]
    # Like the peers' figures, the mean leaves out the observed variables.
    return cells | {
        "Bethe": marked(f"{np.mean(errors, where=np.isnan(evidence)):.4f}", result.converged)
    }


def marked(text, converged):
    return text if converged else f"({text})"
