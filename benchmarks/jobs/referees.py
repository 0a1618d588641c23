"""`EdgeDeletion` and `Gibbs` on competition models that belief propagation gets wrong."""

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import seconds
from benchmarks.problems import competition

CASES = [(f"uai-hard/linkage_{number}", mf.EdgeDeletion()) for number in (12, 13, 17, 23)]
CASES += [("uai-hard/linkage_17", mf.EdgeDeletion(2**14)), ("uai/DBN_11", mf.Gibbs())]


def rows(settings):
    for name, method in CASES if settings.data else ():
        model, evidence, log_z, error_of = competition(settings.data / f"{name}.uai")
        result = mf.infer(model, method, evidence)
        time = seconds(lambda: mf.infer(model, method, evidence))  # noqa: B023
        yield {
            "Model": name.partition("/")[2],
            "Method": f"`{method}`",
            "Mean error": f"{error_of(np.asarray(result.marginals)):.1e}",
            "Error of ln Z": f"{float(result.log_z) - log_z:+.3f}",
            "Steps": int(result.steps) if result.converged else "failed",
            "Warm, s": f"{time:.1f}",
        }
        jax.clear_caches()
