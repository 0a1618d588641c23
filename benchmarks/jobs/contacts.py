"""Contacts of real families: precision, and time against NumPy and through the command."""

import tempfile
from pathlib import Path

import numpy as np

import mfjax as mf
from benchmarks.measure import command, ms, require_close, warm
from benchmarks.peers import dca

STANDARD = {"identity": 0.8, "pseudocount": 0.5, "with_gaps": True}


def rows(settings):
    if not settings.data:
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in sorted(settings.data.glob("alignments/*.gz")):
            yield measure(path, command("contacts", path, "-o", Path(folder, "scores.csv")))
        letters = np.random.default_rng(0).choice(list(b"ACDEFGHIKLMNPQRSTVWY"), (100_000, 300))
        Path(folder, "deep").write_bytes(b"\n".join(map(bytes, letters.astype(np.uint8))))
        run = command("contacts", Path(folder, "deep"), "-o", Path(folder, "scores.csv"))
        yield {"Family": "Random, 100,000 × 300", **cost(run)}


def measure(path, run):
    alignment, stem = mf.load_alignment(path), path.with_name(path.name.split(".")[0])
    standard = np.asarray(mf.contacts(alignment, **STANDARD))
    peer = alignment.states, len(alignment.alphabet)
    require_close(stem.name, standard, dca.scores(*peer), 2e-3)
    ours, theirs = warm(lambda: mf.contacts(alignment), lambda: dca.scores(*peer))
    separation = 4 if alignment.kind == "RNA" else 6
    return {
        "Family": "{}, {:,} × {}".format(stem.name, *alignment.states.shape),
        "Precision": precision(stem, np.asarray(mf.contacts(alignment)), separation),
        "By pseudolikelihood": precision(
            stem, np.asarray(mf.contacts(alignment, stage="pseudolikelihood")), separation
        ),
        "Standard recipe": precision(stem, standard, separation),
        "By chance": precision(stem, standard, separation, of_all=True),
        "mfjax, ms": ms(ours),
        "NumPy, ms": ms(theirs),
        "Speed-up": f"{theirs / ours:.1f}×",
        **cost(run),
    }


def cost(run):
    return {"Command, s": f"{run.seconds:.1f}", "Peak MB": f"{run.megabytes:,.0f}"}


def precision(stem, scores, separation, of_all=False):
    known = set(map(tuple, np.loadtxt(f"{stem}.contacts", int, usecols=(0, 1)).tolist()))
    columns = np.loadtxt(f"{stem}.resolved", int).tolist()
    pairs = [(i, j) for i in columns for j in columns if j - i >= separation]
    pairs.sort(key=lambda pair: -scores[pair[0] - 1, pair[1] - 1])
    best = pairs if of_all else pairs[: len(columns)]
    return f"{np.mean([pair in known for pair in best]):.3f}"
