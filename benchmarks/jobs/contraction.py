"""The default on the competition models: its worst error, and its time from cold and warm."""

import json

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import command, ms, warm
from benchmarks.problems import published_marginals


def rows(settings):
    if not settings.data:
        return
    paths, colds = [*settings.data.glob("uai/*.uai"), *settings.data.glob("uai-hard/*.uai")], []
    for path in sorted(paths, key=lambda path: path.name):
        run = command("infer", path, "--evidence", f"{path}.evid", "--json")
        answer = json.loads(run.output)
        errors = [
            np.subtract(*pair) for pair in zip(answer["marginals"], published_marginals(path))
        ]
        colds.append(run.seconds)
        row = {
            "Model": path.stem,
            "Chosen": answer["method"],
            "Largest error": f"{max(np.abs(error).max() for error in errors):.0e}",
            "Cold, s": f"{run.seconds:.1f}",
            "Peak GB": f"{run.megabytes / 1000:.1f}",
        }
        with jax.enable_x64():
            model = mf.load(path)
            evidence = mf.load_evidence(f"{path}.evid", model)
            (time,) = warm(lambda m=model, e=evidence: mf.infer(m, evidence=e), budget=0.2)
        yield row | {"Warm, ms": ms(time)}
        jax.clear_caches()
    yield {"Model": "Median", "Cold, s": f"{np.median(colds):.1f}"}
