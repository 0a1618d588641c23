"""What a user waits for before any work: the imports, and each command on a small file."""

import tempfile
from pathlib import Path

import numpy as np

import mfjax as mf
from benchmarks.measure import command, glass, process, warm

EXAMPLES = Path(__file__).parents[2] / "examples"
IMPORT = "import jax, time; t = time.perf_counter(); {}; print(time.perf_counter() - t)"


def rows(settings):
    if settings.quick:
        return
    model = mf.Ising(*(array[0] for array in glass(1, 16, 0.7)))
    for name, method in ("TAP", mf.TAP()), ("the default", None):
        (time,) = warm(lambda method=method: mf.infer(model, method))
        yield {"Job": f"A plain call on 16 spins, by {name}", "Again, s": f"{time:.6f}"}
    for statement in "import mfjax", "from mfjax import infer":
        times = [float(process("-c", IMPORT.format(statement)).output) for _ in range(5)]
        yield {"Job": f"`{statement}`, after JAX", "Again, s": f"{np.median(times):.3f}"}
    with tempfile.TemporaryDirectory() as folder:
        for arguments in [
            ["--help"],
            ["infer", EXAMPLES / "triangle.uai"],
            ["infer", EXAMPLES / "triangle.uai", "--method", "bethe"],
            ["compare", EXAMPLES / "triangle.uai"],
            ["fit", EXAMPLES / "symptoms.csv", "-o", Path(folder, "m.npz")],
            ["contacts", EXAMPLES / "family.fasta", "-o", Path(folder, "s.csv")],
        ]:
            cold = command(*arguments)
            again = min(command(*arguments, cache=folder).seconds for _ in range(3))
            words = " ".join(getattr(word, "name", word) for word in arguments)
            yield {
                "Job": f"`mfjax {words}`",
                "Again, s": f"{again:.2f}",
                "First, s": f"{cold.seconds:.2f}",
                "Peak MB": f"{cold.megabytes:.0f}",
            }
