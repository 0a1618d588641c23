"""The marginals of Bayesian networks, with a fifth of the variables observed, against pyAgrum."""

import gzip
import importlib.util
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import mfjax as mf
from benchmarks.measure import ms, require_close, seconds

ROWS, SINGLE = 1000, 26


def rows(settings):
    if not settings.data or not importlib.util.find_spec("pyagrum"):
        return
    for path in sorted(settings.data.glob(f"bayesnets/*{settings.only}*.bif.gz")):
        yield compare(path, path.name.partition(".")[0])


def compare(path, name):
    model, count = mf.load(path), ROWS
    states = np.asarray(mf.sample(jax.random.key(0), model, count)).astype(int)
    seen = np.random.default_rng(0).random(states.shape) < 0.2
    cases = [
        {model.names[i]: model.labels[i][row[i]] for i in np.flatnonzero(marks)}
        for row, marks in zip(states, seen)
    ]
    frame, peer, few = pd.DataFrame(cases), pyagrum(path, model), min(count, SINGLE)
    answers = []
    cold, batch = (
        seconds(lambda: _kept(answers, mf.infer(model, evidence=frame))) for _ in range(2)
    )
    found = np.asarray(answers.pop().marginals)
    mf.infer(model, evidence=cases[0])
    ours, theirs, gaps = [], [], []
    for row in range(1, few):
        ours.append(seconds(lambda row=row: mf.infer(model, evidence=cases[row])))
        theirs.append(seconds(lambda row=row: _kept(answers, peer(states[row], seen[row]))))
        tables = (table.toarray() for table in answers.pop())
        gaps += [abs(p - q[: len(p)]).max() for p, q in zip(tables, found[row])]
    return {
        "Network": name,
        "Variables": model.size,
        "Rows": f"{count:,}",
        "Batch, ms a row": ms(batch / count),
        "One query, ms": ms(np.mean(ours)),
        "pyAgrum, ms": ms(np.mean(theirs)),
        "Speed-up, batch": f"{np.mean(theirs) * count / batch:.1f}×",
        "One query": f"{np.mean(theirs) / np.mean(ours):.1f}×",
        "First call, s": f"{cold:.1f}",
        "Difference": require_close(name, gaps, 0, 1e-5),
    }


def _kept(answers, answer):
    answers.append(answer)
    return answer


def pyagrum(path, model):
    """Its own reader, on a copy without the labels that it cannot read, and one engine for all."""
    import pyagrum

    text = gzip.decompress(path.read_bytes()).decode()
    for label in {label for row in model.labels for label in row}:
        if not (label.isidentifier() or label.isdecimal()):
            text = re.sub(
                rf"(?<=[ (]){re.escape(label)}(?=[ ,)])", f"s{label.encode().hex()}", text
            )
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, "network.bif")).write_text(text)
        network = pyagrum.loadBN(str(copy))
    engine, ids = pyagrum.LazyPropagation(network), list(map(network.idFromName, model.names))

    def query(states, seen):
        engine.setEvidence({ids[i]: int(states[i]) for i in np.flatnonzero(seen)})
        engine.makeInference()
        return list(map(engine.posterior, ids))

    return query
