"""`mfjax compare`."""

import json
import math
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from mfjax.cli.answers import plain
from mfjax.cli.inference import contradiction, read_problem
from mfjax.cli.outputs import check_outputs, picture, write_together
from mfjax.cli.session import DONE, NOT_CONVERGED, complain
from mfjax.errors import TooLargeError
from mfjax.inference import infer
from mfjax.methods.adaptive_tap import AdaptiveTAP
from mfjax.methods.base import Method, Result, marginal_error
from mfjax.methods.compatibility import compatible_methods
from mfjax.methods.default.choice import default_method
from mfjax.methods.default.method import Default
from mfjax.models.base import Model
from mfjax.progress import progress_bar
from mfjax.reliability import errors_of

MAX_INVERTED = 500  # spins, past which adaptive TAP would hold up the table
REPEAT_BELOW = 20  # seconds: a quicker run is repeated, to time it without its compilation


def run(
    path: Path,
    evidence_path: Path | None,
    tol: float | None,
    max_steps: int | None,
    as_json: bool,
    plot: Path | None,
) -> int:
    model, evidence = read_problem(path, evidence_path)
    if model.batch_shape or (evidence is not None and evidence.ndim > 1):
        raise ValueError(
            "compare takes one model and one sample of evidence. Use infer on a batch."
        )
    check_outputs([path, evidence_path], [], plot)

    methods: dict[str, Method | None] = {
        m.name: m for m in compatible_methods(model.outline, evidence)
    }
    if "exact" not in methods and isinstance(default_method(model.outline), Default):
        methods["default"] = None
    if model.size > MAX_INVERTED:
        methods.pop(AdaptiveTAP().name, None)
    results, seconds = {}, {}
    for name, method in methods.items():
        try:
            with progress_bar(name, None, True):
                timed = _timed(lambda m=method: infer(model, m, evidence, None, tol, max_steps))
        except TooLargeError as error:
            complain(f"{name} is left out. {error}")
            continue
        results[name], seconds[name] = timed
        if results[name].contradiction:
            raise contradiction(path, evidence_path)

    found = list(results.values())
    rows = [
        {"method": name} | _row(results[name], seconds[name], error, results.get("exact"), model)
        for name, error in zip(results, errors_of(found, model, evidence))
    ]
    reference = results.get("exact") or found[-1]

    def draw(plot: Any, left: Any, right: Any) -> None:
        plot.log_z_by_method(left, found)
        plot.against(right, [result for result in found if result is not reference], reference)

    write_together(picture(plot, 2, draw))
    if as_json:
        print(json.dumps({"methods": rows, "log_z_interval": _interval(results)}))
    else:
        _print_table(model, rows, _interval(results))
    return DONE if any(result.converged for result in results.values()) else NOT_CONVERGED


def _timed(solve: Any) -> tuple[Result, float]:
    for _ in range(2):
        start = time.perf_counter()
        result = jax.device_get(solve())
        seconds = time.perf_counter() - start
        if seconds > REPEAT_BELOW:
            break
    return result, seconds


def _row(
    result: Result, seconds: float, error: Any, exact: Result | None, model: Model
) -> dict[str, Any]:
    row = {
        "converged": bool(result.converged),
        "log_z": plain(result.log_z),
        "steps": int(result.steps),
        "seconds": seconds,
        "estimated_error": plain(error),
    }
    if exact is not None:
        row |= {
            "log_z_error": plain(result.log_z - exact.log_z),
            "marginal_error": plain(
                marginal_error(result.marginals, exact.marginals, model.state_counts)
            ),
        }
    return row


def _interval(results: dict[str, Result]) -> list[float] | None:
    """The naive bound holds at any point; the tree-reweighted one only at its solution."""
    lower, upper = results.get("naive"), results.get("trw")
    if lower is None or upper is None or not upper.converged or not math.isfinite(lower.log_z):
        return None
    return [float(lower.log_z), float(upper.log_z)]


def _print_table(model: Model, rows: list[dict[str, Any]], interval: list[float] | None) -> None:
    columns: dict[str, tuple[str, Any]] = {
        "converged": ("converged", lambda converged: "yes" if converged else "NO"),
        "log_z": ("ln Z", "{:.6f}".format),
        "steps": ("steps", str),
        "seconds": ("time", lambda seconds: f"{1e3 * seconds:,.1f} ms"),
        "log_z_error": ("ln Z error", "{:+.1e}".format),
        "marginal_error": ("marginal error", "{:.1e}".format),
    }
    if "marginal_error" not in rows[0]:
        columns["estimated_error"] = ("estimated error", "{:.1e}".format)
    shown = [key for key in columns if key in rows[0]]
    table = Table("method", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for key in shown:
        table.add_column(columns[key][0], justify="right")
    for row in rows:
        table.add_row(
            row["method"], *("-" if row[k] is None else columns[k][1](row[k]) for k in shown)
        )
    print(model)
    # At its own width, since a narrow terminal would cut names and numbers short.
    Console(width=1000).print(table)
    if interval:
        # Rounded outwards, so that what is printed still holds.
        low, high = np.floor(interval[0] * 1e6) / 1e6, np.ceil(interval[1] * 1e6) / 1e6
        print(f"ln Z lies in the interval [{low:.6f}, {high:.6f}], by the naive and trw bounds.")
