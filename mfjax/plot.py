"""Pictures, on Matplotlib."""

from collections.abc import Sequence

import numpy as np

from mfjax.methods.base import Result
from mfjax.methods.exact.method import Exact

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise ImportError("Plots need Matplotlib. Install it with `pip install matplotlib`.") from None


def marginals_against(axes: Axes, results: Sequence[Result], reference: Result) -> None:
    """Draw each result's marginals against those of `reference`."""
    axes.plot([0, 1], [0, 1], color="0.8", zorder=0)
    for result in results:
        x, y = np.ravel(reference.marginals), np.ravel(result.marginals)
        axes.scatter(x, y, s=14, alpha=0.7, label=_label(result))
    axes.set(xlabel=f"marginal by {reference.method.name}", ylabel="marginal by each method")
    axes.legend(frameon=False)


def log_z_by_method(axes: Axes, results: Sequence[Result]) -> None:
    axes.plot([float(result.log_z) for result in results], list(map(_label, results)), "o")
    axes.invert_yaxis()
    axes.grid(axis="y", color="0.9")
    axes.set(xlabel="ln Z")


def comparison_figure(results: Sequence[Result]) -> Figure:
    """Draw what `mfjax compare` found, against `Exact`, or else against belief propagation."""
    reference = max(results, key=lambda r: (r.method == Exact(), r.method.name == "bethe"))
    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    log_z_by_method(left, results)
    marginals_against(right, [result for result in results if result is not reference], reference)
    return figure


def _label(result: Result) -> str:
    return result.method.name + ("" if result.converged else " (not converged)")
