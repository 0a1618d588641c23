"""From arrays to the first answer in a new process, with compilation, and the peak memory."""

import json
import subprocess
import sys

import jax
import numpy as np

import mfjax as mf
from benchmarks.jobs.bethe import reference
from benchmarks.measure import grid, peak_megabytes, seconds
from benchmarks.peers.pgmax_client import time_pgmax


def bethe():
    arrays = grid(256)
    return lambda: mf.infer(mf.SparseIsing(*arrays), mf.Bethe())


def tap_gradient():
    arrays = grid(1000)
    gradient = jax.value_and_grad(lambda model: mf.infer(model, mf.TAP()).log_z)
    return lambda: gradient(mf.SparseIsing(*arrays))


def permanent():
    weights = np.random.default_rng(0).random((1000, 1000), np.float32)
    return lambda: mf.infer(mf.Matchings(weights), mf.Bethe())


CASES = {
    "Bethe, 256 × 256 grid": bethe,
    "TAP and the gradient of ln Z, 1,000 × 1,000 grid": tap_gradient,
    "Bethe permanent, 1,000 × 1,000": permanent,
}


def rows(settings):
    if settings.quick:
        return
    for case in CASES:
        done = subprocess.run(
            [sys.executable, "-m", __name__, case], stdout=subprocess.PIPE, check=True
        )
        yield row(case, json.loads(done.stdout))
        if settings.pgmax and CASES[case] is bethe:
            model = mf.SparseIsing(*grid(256))
            job = settings.pgmax, model, None, reference(model), 1e-5
            best = time_pgmax(*job)
            yield row("The same in PGMax", time_pgmax(*job, best["iterations"], best["damping"]))


def row(case, figures):
    return {
        "Job": case,
        "Seconds": f"{figures['seconds']:.1f}",
        "Peak MB": f"{figures['megabytes']:,.0f}",
    }


if __name__ == "__main__":
    print(json.dumps({"seconds": seconds(CASES[sys.argv[1]]()), "megabytes": peak_megabytes()}))
