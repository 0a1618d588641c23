"""Draw the README's picture from real data: python -m benchmarks.overview DATA PICTURE."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import mfjax as mf
from benchmarks.measure import glass
from mfjax import plot


def orders(axes):
    for beta in 1, 0.5, 0.25:
        plot.error_by_order(axes, mf.Ising(*glass(30, 16, beta)), label=f"β = {beta}")
    axes.set_title("Plefka orders on glasses of 16 spins")


def contacts(axes, data):
    scores = mf.contacts(data / "alignments/DHFR.a2m.gz")
    i, j = np.loadtxt(data / "alignments/DHFR.contacts", int, usecols=(0, 1)).T - 1
    known = np.zeros(scores.shape, bool)
    known[i, j] = known[j, i] = True
    plot.contact_map(axes, scores, known, separation=6)
    axes.set_title("DHFR's contacts, on the true ones (grey)")


def mutations(axes, data):
    measured = pd.read_csv(data / "mutations/BLAT_ECOLX.csv")
    family = mf.fit_family(data / "mutations/BLAT_ECOLX.a2m.gz")
    measured = measured[measured.mutant.str[:-1].isin(family.model.names)]
    axes.scatter(family.mutation_effects(list(measured.mutant)), measured.fitness, s=2, alpha=0.3)
    axes.set(xlabel="predicted effect", ylabel="measured fitness", xticks=[-10, -5, 0])
    axes.set_title(f"{len(measured):,} mutants of TEM-1")


if __name__ == "__main__":
    folder, picture = map(Path, sys.argv[1:])
    figure = plot.Figure(figsize=(12.5, 3.8), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    orders(left)
    contacts(middle, folder)
    mutations(right, folder)
    figure.savefig(picture)
