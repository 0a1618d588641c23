"""Every feature at three sizes, through each interface, against its fastest baseline."""

from functools import cache, partial
from itertools import product
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import CASES
from benchmarks.measure import added_megabytes, in_turns, ms, require_close, seconds, warm
from benchmarks.peers.handwritten import full_precision

SIZES = ("Small", "Large", "Ten times")
BUDGET = 0.3 if jax.default_backend() == "cpu" else 0.05  # seconds, for each timing


def rows(settings):
    cases = [case for case in CASES if settings.only in case.name]
    if settings.quick:
        for case in cases:
            work = case.build(case.sizes[0], np.float32)
            yield {"Job": case.name, "Difference": agreement(case, work, work.baselines[0])}
    elif jax.default_backend() == "gpu":
        yield from in_turns(prepared, [case.name for case in cases])
    else:
        for case in cases:
            yield prepared(case.name)()
            jax.clear_caches()


def prepared(name):
    """Compile all that a row needs, and return what times it."""
    (case,) = (case for case in CASES if case.name == name)
    small, large = case.sizes
    timers = [prepared_size(case, size) for size in (small, large, 10 * large)]
    with jax.enable_x64():
        work = case.build(large, np.float64)
        seconds(precise := partial(work.ours, *work.arguments))

    def row():
        runs = [timer() for timer in timers]
        with jax.enable_x64():
            (runs[1]["float64"],) = warm(precise, budget=BUDGET)
        return cells(case, runs)

    return row


def agreement(case, work, baseline):
    with full_precision():
        gaps = np.abs(np.asarray(work.ours(*work.arguments)) - baseline())
    # A rare glass has two minima, and each solver may find its own.
    return require_close(case.name, np.quantile(gaps, 0.999), 0, work.tolerance)


def prepared_size(case, size):
    work, is_largest = case.build(size, np.float32), size > case.sizes[1]
    calls = {"plain": partial(work.ours, *work.arguments)}
    run = {"size": size, "cold": seconds(calls["plain"])}
    # What is slowest on a large batch is not tried on one ten times larger.
    candidates = work.baselines[: 2 if is_largest else None]
    if work.traceable:
        with full_precision():
            list(map(seconds, candidates))
        if not is_largest:
            calls["jit"] = partial(jax.jit(work.ours), *work.arguments)
            seconds(calls["jit"])
    agreement(case, work, candidates[0])

    def timed(call, threads, budget=0):
        with full_precision(), threadpool_limits(threads):
            return warm(call, budget=budget)[0] if budget else min(seconds(call), seconds(call))

    def timer():
        options = list(product(candidates, [None] if work.traceable else [None, 1]))
        best = options[0] if len(options) == 1 else min(options, key=lambda o: timed(*o))
        run["baseline"] = timed(*best, BUDGET)
        run.update((key, warm(call, budget=BUDGET)[0]) for key, call in calls.items())
        run["megabytes"] = added_megabytes(calls["plain"])
        if work.least:
            run["limit"] = max(np.divide(work.least(), hardware_rates()))
        return run

    return timer


@cache
def hardware_rates():
    """Return the bytes that are read in a second, and the operations of a matrix product."""
    values, matrix = jnp.ones((2**14, 2**13)), jnp.ones((2048, 2048))
    with full_precision():
        reading, multiplying = warm(
            lambda: values @ values[0], lambda: matrix @ matrix, budget=BUDGET
        )
    return values.nbytes / reading, 2 * 2048**3 / multiplying


def cells(case, runs):
    def timing(run, key="plain"):
        return f"{ms(run[key])} ({run['baseline'] / run[key]:.1f}×)" if key in run else "–"

    small, large, larger = runs
    megabytes = f"{large['megabytes']:,.0f}, {larger['megabytes']:,.0f}"
    return {
        "Job": case.name,
        "Baseline": case.baseline,
        "Sizes": "{:,} and {:,} ".format(*case.sizes) + case.unit,
        **dict(zip(SIZES, map(timing, runs))),
        "Small, `jit`": timing(small, "jit"),
        "Large, `jit`": timing(large, "jit"),
        "Large, float64": ms(large["float64"]),
        "First call, s": f"{small['cold']:.1f}",
        **({"MB, large and ten times": megabytes} if jax.default_backend() == "cpu" else {}),
        "Limit, large": ms(large["limit"]) if "limit" in large else "–",
        "_runs": runs,
    }


def draw(rows, path: Path):
    from mfjax.plot import Figure

    figure = Figure(figsize=(8, 0.24 * len(rows) + 1), layout="constrained")
    axes, names = figure.subplots(), [row["Job"].replace("`", "") for row in rows]
    for place, label in enumerate(SIZES):
        ratios = [row["_runs"][place]["baseline"] / row["_runs"][place]["plain"] for row in rows]
        axes.semilogx(ratios, names, "o^s"[place], ms=5, label=label)
    axes.axvline(1, color="black", lw=1)
    axes.axvline(2, color="0.6", lw=1, ls="--")
    axes.set(xlabel="speed-up of the plain call over the baseline", ylim=(len(rows), -1))
    axes.grid(axis="y", color="0.92")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)
