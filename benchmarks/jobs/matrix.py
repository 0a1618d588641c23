"""Every feature at three sizes, through each interface, against its fastest baseline."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import CASES
from benchmarks.measure import added_megabytes, ms, require_close, seconds, warm
from benchmarks.peers.handwritten import full_precision

SIZES = ("Small", "Large", "Ten times")


def rows(settings):
    rates = None if settings.quick else hardware_rates()
    for case in (case for case in CASES if settings.only in case.name):
        small, large = case.sizes
        if settings.quick:
            work = case.build(small, np.float32)
            yield {"Job": case.name, "Difference": agreement(case, work, work.baselines[0])}
            continue
        runs = [measure(case, size, rates) for size in (small, large, 10 * large)]
        with jax.enable_x64():
            work = case.build(large, np.float64)
            runs[1]["float64"] = warm(lambda work=work: work.ours(*work.arguments), budget=0.2)[0]
        jax.clear_caches()
        yield cells(case, runs)


def agreement(case, work, baseline):
    with full_precision():
        gaps = np.abs(np.asarray(work.ours(*work.arguments)) - baseline())
    # A rare glass has two minima, and each solver may find its own.
    return require_close(case.name, np.quantile(gaps, 0.999), 0, work.tolerance)


def measure(case, size, rates):
    work = case.build(size, np.float32)

    def plain():
        return work.ours(*work.arguments)

    run = {"size": size, "cold": seconds(plain), "megabytes": added_megabytes(plain)}
    # What is slowest on a large batch is not tried on one ten times larger.
    candidates = work.baselines[: 2 if size > case.sizes[1] else None]
    with full_precision():
        options = [(min(seconds(call), seconds(call)), call, None) for call in candidates]
        if not work.traceable:
            with threadpool_limits(1):
                options += [(seconds(call), call, 1) for call in candidates]
    _, baseline, threads = min(options, key=lambda option: option[0])
    agreement(case, work, baseline)
    with full_precision(), threadpool_limits(threads):
        (run["baseline"],) = warm(baseline, budget=0.3)
    (run["plain"],) = warm(plain, budget=0.3)
    if work.traceable:
        compiled = jax.jit(work.ours)
        (run["jit"],) = warm(lambda: compiled(*work.arguments), budget=0.3)
    if work.least:
        run["limit"] = max(np.divide(work.least(), rates))
    return run


def hardware_rates():
    """Return the bytes that are read in a second, and the operations of a matrix product."""
    values, matrix = jnp.ones((2**14, 2**13)), jnp.ones((2048, 2048))
    with full_precision():
        reading, product = warm(lambda: values @ values[0], lambda: matrix @ matrix)
    return values.nbytes / reading, 2 * 2048**3 / product


def cells(case, runs):
    def timing(run, key="plain"):
        return f"{ms(run[key])} ({run['baseline'] / run[key]:.1f}×)" if key in run else "–"

    small, large, larger = runs
    return {
        "Job": case.name,
        "Baseline": case.baseline,
        "Sizes": "{:,} and {:,} ".format(*case.sizes) + case.unit,
        **dict(zip(SIZES, map(timing, runs))),
        "Small, `jit`": timing(small, "jit"),
        "Large, `jit`": timing(large, "jit"),
        "Large, float64": ms(large["float64"]),
        "First call, s": f"{small['cold']:.1f}",
        "MB, large and ten times": f"{large['megabytes']:,.0f}, {larger['megabytes']:,.0f}",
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
