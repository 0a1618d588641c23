"""What the jobs share: settings, timing and the random models."""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from mfjax.solve.process import core_count
from mfjax.structure.lattices import grid_edges


@dataclass(frozen=True)
class Settings:
    quick: bool = False  # small inputs, to check agreement and not time
    data: Path | None = None
    pgmax: Path | None = None
    densecrf: Path | None = None
    only: str = ""  # the rows of the matrix whose names hold this


def seconds(call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def warm(*calls, budget: float = 1.0) -> list[float]:
    """Return the median time of each call, taken in turns so that noise hits all alike."""
    for call in calls:
        seconds(call)
    rounds = [[seconds(call) for call in calls]]
    while len(rounds) < 3 or (np.sum(rounds) < budget * len(calls) and len(rounds) < 200):
        rounds.append([seconds(call) for call in calls])
    return np.median(rounds, axis=0).tolist()


def in_turns(prepare, items):
    """Yield `prepare(item)()` for each. Processes share the compiling, and then take turns."""
    context, count = multiprocessing.get_context("spawn"), min(len(items), core_count())
    barrier, rows = context.Barrier(count), context.Queue()
    workers = [
        context.Process(
            target=_take_turns, args=(prepare, items, place, barrier, rows), daemon=True
        )
        for place in range(count)
    ]
    for worker in workers:
        worker.start()
    for _ in items:
        while rows.empty():
            if any(worker.exitcode for worker in workers):
                raise SystemExit("A process that was compiling or timing failed.")
            time.sleep(0.1)
        yield rows.get()


def _take_turns(prepare, items, place, barrier, rows):
    timers = {turn: prepare(items[turn]) for turn in range(place, len(items), barrier.parties)}
    for turn in range(len(items)):
        barrier.wait()
        if turn in timers:
            rows.put(timers[turn]())


def require_close(case: str, ours, theirs, tolerance: float) -> str:
    gap = float(np.max(np.abs(np.asarray(ours) - np.asarray(theirs))))
    if not gap <= tolerance:
        raise SystemExit(f"{case}: the answers differ by {gap:.1e}, more than {tolerance:.0e}.")
    return f"{gap:.0e}"


def ms(duration: float) -> str:
    return f"{1e3 * duration:,.0f}" if duration >= 0.1 else f"{1e3 * duration:.3g}"


def glass(batch: int, n: int, beta: float, seed: int = 0):
    """h ~ N(0, 0.3²) and w ~ N(0, β²/N), in float32."""
    rng = np.random.default_rng(seed)
    w = np.triu(rng.standard_normal((batch, n, n), np.float32) * np.float32(beta / n**0.5), 1)
    return 0.3 * rng.standard_normal((batch, n), np.float32), w + w.mT


def grid(side: int, seed: int = 0):
    """h ~ U(±0.25) and w ~ U(±0.5), in float32."""
    rng, edges = np.random.default_rng(seed), grid_edges(side, side)
    h, w = (rng.random(count, np.float32) - 0.5 for count in (side**2, len(edges)))
    return h / 2, edges, w


def peak_megabytes(process="self") -> float:
    """The peak resident memory of a process, on Linux."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def added_megabytes(call) -> float:
    """How far a call raises the resident memory of the host above where it stood."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_megabytes()
    seconds(call)
    return peak_megabytes() - before


class Run(NamedTuple):
    output: str
    seconds: float
    megabytes: float


def process(*arguments, cache=None) -> Run:
    """Run Python anew, with an empty cache of compiled programs unless `cache` names one."""
    with tempfile.TemporaryDirectory() as empty:
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache or empty)}
        start, line = time.perf_counter(), [sys.executable, *map(str, arguments)]
        with subprocess.Popen(line, env=settings, stdout=subprocess.PIPE, text=True) as child:
            output, peak = [], 0.0
            reader = threading.Thread(target=lambda: output.append(child.stdout.read()))
            reader.start()
            while reader.is_alive():
                with contextlib.suppress(OSError, IndexError):  # it has just ended
                    peak = peak_megabytes(child.pid)
                reader.join(0.02)
    if child.returncode not in (0, 1):
        raise SystemExit(f"{' '.join(line)} failed with status {child.returncode}.")
    return Run(output[0], time.perf_counter() - start, peak)


def command(*arguments, cache=None) -> Run:
    return process("-m", "mfjax", *arguments, cache=cache)
