"""Mutation effects of TEM-1 against its measured fitness."""

import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.measure import command


def rows(settings):
    if not settings.data:
        return
    measured = pd.read_csv(settings.data / "mutations/BLAT_ECOLX.csv", index_col="mutant")
    for stage in "mean-field", "pseudolikelihood":
        with tempfile.TemporaryDirectory() as folder:
            alignment, path = settings.data / "mutations/BLAT_ECOLX.a2m.gz", Path(folder, "e.csv")
            run = command("contacts", alignment, "--stage", stage, "--mutations", path)
            found = pd.read_csv(path)
        effects = found.effect.set_axis(found["from"] + found.residue.astype(str) + found["to"])
        yield {
            "Stage": stage,
            "Spearman": f"{effects.corr(measured.fitness, 'spearman'):.3f}",
            "Command, s": f"{run.seconds:.0f}",
            "Peak MB": f"{run.megabytes:,.0f}",
        }
