"""Five steps of a dense CRF with 21 labels on photographs, against pydensecrf."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, zoom
from sklearn.datasets import load_sample_image

import mfjax as mf
from benchmarks.measure import ms, process, seconds, warm

PEER = Path(__file__).parents[1] / "peers/run_densecrf.py"


def rows(settings):
    if not settings.densecrf:
        return
    for name, side in ("china", 256), ("flower", 256), ("china", 1024):
        h, image = problem(name, side)
        model, whole = mf.DenseCRF.from_image(h, image), partial(layer, h, image)
        compiled = jax.jit(lambda h, model=model: steps(model.replace(h=h)))
        cold = seconds(whole)
        times = warm(whole, partial(steps, model), partial(compiled, model.h))
        labels, theirs = pydensecrf(settings.densecrf, h, image)
        run = process("-m", "benchmarks.jobs.dense_crf", name, side)
        yield {
            "Image": f"{name}, {side} × {side}",
            "Same labels": f"{np.mean(whole().argmax(axis=1) == labels):.1%}",
            "With the lattice, ms": f"{ms(times[0])} ({theirs[0] / times[0]:.1f}×)",
            "On a built one, ms": f"{ms(times[1])} ({theirs[1] / times[1]:.1f}×)",
            "The same under `jit`": f"{ms(times[2])} ({theirs[1] / times[2]:.1f}×)",
            "pydensecrf, ms": " and ".join(map(ms, theirs)),
            "First call, s": f"{cold:.1f}",
            "Peak MB with a gradient": f"{run.megabytes:,.0f}",
        }


def problem(name, side):
    """The scores are smooth blobs under noise, like those of a network."""
    image = np.array(Image.fromarray(load_sample_image(f"{name}.jpg")).resize((side, side)))
    rng = np.random.default_rng(0)
    blobs = gaussian_filter(rng.standard_normal((64, 64, 21), np.float32), (3, 3, 0))
    h = 15 * zoom(blobs, (side / 64, side / 64, 1), order=0)
    return h + rng.standard_normal(h.shape, np.float32), image


def steps(model):
    return mf.infer(model, solver=mf.Unrolled(5)).marginals


def layer(*arguments):
    return steps(mf.DenseCRF.from_image(*arguments))


def pydensecrf(python, h, image):
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "job.npz"), Path(folder, "answer.npz")
        np.savez(job, h=h, image=image)
        subprocess.run([python, PEER, job, answer], check=True)
        with np.load(answer) as found:
            return found["labels"], found["times"]


if __name__ == "__main__":
    import sys

    slopes = jax.grad(lambda *arguments: layer(*arguments).var(), (0, 2, 3))
    arguments = *problem(sys.argv[1], int(sys.argv[2])), np.array([3.0, 10.0]), np.eye(21)
    jax.block_until_ready(jax.jit(slopes)(*arguments))
