"""The public binary data sets, as 0/1 in float32."""

import numpy as np


def splits(folder, name):
    """Return the training rows and the test rows."""
    if name == "mnist":
        pixels = np.loadtxt(folder / "binary/mnist_5k.csv.gz", np.float32, delimiter=",")[:, :784]
        rows = (pixels > 127).astype(np.float32)[np.random.default_rng(0).permutation(5000)]
        return rows[:3000], rows[4000:]
    paths = (next(folder.glob(f"binary/{name}.{part}.data*")) for part in ("train", "test"))
    return tuple(np.loadtxt(path, np.float32, delimiter=",") for path in paths)
