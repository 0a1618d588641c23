"""The most probable state of the competition's problems, beside toulbar2's recorded one."""

import csv
import json

import jax
import numpy as np

import mfjax as mf
from benchmarks.measure import command, require_close


def rows(settings):
    if not settings.data:
        return
    with (settings.data / "uai-map/best.csv").open() as file:
        known = list(csv.DictReader(file))
    for record in known:
        path = settings.data / f"uai-map/{record['model']}.uai"
        run = command("mode", f"{path}.gz", "--evidence", f"{path}.evid", "--json")
        best = json.loads(run.output)
        require_close(path.stem, best["log_weight"], looked_up(f"{path}.gz", best["state"]), 1e-6)
        yield {
            "Model": path.stem,
            "Log-weight": f"{best['log_weight']:.4f}",
            "Bound": f"{best['bound']:.4f}",
            "Cold, s": f"{run.seconds:.1f}",
            "toulbar2": record["toulbar2"],
            "Best known": record["best_known"],
        }


def looked_up(path, state):
    with jax.enable_x64():
        model = mf.load(path).to_factor_graph()
        state, total = np.maximum(state, 0), float(model.offset)
        for scopes, tables in model.factors:
            rows = [np.arange(len(scopes))] if scopes.ndim == 2 else []
            total += np.asarray(tables)[(*rows, *state[scopes].T)].sum()
    return total
