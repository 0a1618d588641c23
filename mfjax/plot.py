"""Pictures, on Matplotlib. Each function draws onto the axes that it is given."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mfjax import geometry
from mfjax.errors import optional
from mfjax.inference import infer
from mfjax.learning.data import Table
from mfjax.learning.network import Edges, strengths
from mfjax.learning.strays import BINARY_CODINGS
from mfjax.methods.base import Method, Result, marginal_error
from mfjax.methods.exact.method import Exact
from mfjax.methods.plefka.method import Plefka
from mfjax.models.base import Model
from mfjax.models.dbm import DBM
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts
from mfjax.models.rbm import RBM

try:
    from matplotlib.axes import Axes
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure as Figure
    from matplotlib.ticker import MaxNLocator
except ImportError:
    raise ImportError("Plots need Matplotlib. Install it with `pip install matplotlib`.") from None

MAX_NAMES, LONGEST_NAME = 40, 24
AS_TEXT: Any = {"parse_math": False, "fontsize": "small"}  # whatever dollar signs a name holds


def error_by_order(
    axes: Axes, model: Model, orders: Sequence[int] = (1, 2, 3, 4, 5), label: str | None = None
) -> None:
    """Draw the mean error of each Plefka order's marginals.

    Args:
        axes: Where to draw.
        model: One that `Exact` can solve, or a batch, which is averaged over.
        orders: Those to draw.
        label: For the legend.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> plot.error_by_order(axes, model, orders=(1, 2))
    """
    truth = infer(model, Exact()).marginals
    found = (infer(model, Plefka(order)).marginals for order in orders)
    errors = [np.mean(marginal_error(each, truth, model.state_counts)) for each in found]
    axes.semilogy(orders, errors, "o-", label=label)
    axes.set(xlabel="order", ylabel="mean error of the marginals", xticks=orders)
    if label:
        axes.legend(frameon=False)


def against(axes: Axes, results: Sequence[Result], reference: Result) -> None:
    """Draw approximate marginals against reference ones.

    Args:
        axes: Where to draw.
        results: Of `infer`, by several methods.
        reference: Such as the exact result.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> plot.against(axes, [mf.infer(model, mf.TAP())], mf.infer(model))
    """
    axes.plot([0, 1], [0, 1], color="0.8", zorder=0)
    for result in results:
        x, y = np.ravel(reference.marginals), np.ravel(result.marginals)
        axes.scatter(x, y, s=14, alpha=0.7, label=_label(result))
    axes.set(xlabel=f"marginal by {reference.method.name}", ylabel="marginal by each method")
    axes.legend(frameon=False, fontsize="small")


def log_z_by_method(axes: Axes, results: Sequence[Result]) -> None:
    """Draw each result's ln Z.

    Args:
        axes: Where to draw.
        results: Of `infer` on one model, by several methods.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> plot.log_z_by_method(axes, [mf.infer(model, mf.TAP()), mf.infer(model)])
    """
    axes.plot([float(result.log_z) for result in results], list(map(_label, results)), "o")
    axes.invert_yaxis()
    axes.grid(axis="y", color="0.9")
    axes.set(xlabel="ln Z")


def marginals(axes: Axes, result: Result) -> None:
    """Draw the probability of each state of each variable.

    Args:
        axes: Where to draw.
        result: Of `infer`. A batch is averaged over.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> plot.marginals(axes, mf.infer(model))
    """
    values = np.reshape(result.marginals, (-1, *result.marginals.shape[-2:])).mean(axis=0)
    image = axes.imshow(values.T, cmap="Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    axes.figure.colorbar(image, ax=axes, label="probability")
    axes.set(xlabel="variable", ylabel="state", title=_label(result))
    _whole_ticks(axes)
    if result.naming.names and len(values) <= MAX_NAMES:
        axes.set_xticks(range(len(values)), _as_text(result.naming.names), rotation=90, **AS_TEXT)
    if result.naming.labels and len(values) <= MAX_NAMES:
        for place, row in enumerate(result.naming.labels):
            for state, label in enumerate(_as_text(row)):
                colour = "white" if values[place, state] > 0.6 else "black"
                axes.text(
                    place,
                    state,
                    label,
                    color=colour,
                    rotation=90,
                    ha="center",
                    va="center",
                    **AS_TEXT,
                )


def couplings(axes: Axes, model: Ising | Potts) -> None:
    """Draw the matrix of couplings; for a Potts model, the norm of each pair's table.

    Args:
        axes: Where to draw.
        model: One `Ising` or `Potts`.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> plot.couplings(axes, model)
    """
    if not isinstance(model, Ising | Potts) or model.batch_shape:
        raise ValueError(f"Couplings are drawn for one Ising or Potts model, not {model!r}.")
    w = np.asarray(model.w)
    values = strengths(w) * (1 - np.eye(len(w)))
    top = np.abs(values).max() or 1
    colours, bottom = ("RdBu_r", -top) if w.ndim == 2 else ("Reds", 0)
    image = axes.imshow(values, cmap=colours, vmin=bottom, vmax=top)
    axes.figure.colorbar(image, ax=axes, label="coupling" if w.ndim == 2 else "norm of the table")
    _whole_ticks(axes)
    if model.names and model.size <= MAX_NAMES:
        axes.set_xticks(range(len(w)), _as_text(model.names), rotation=90, **AS_TEXT)
        axes.set_yticks(range(len(w)), _as_text(model.names), **AS_TEXT)


def network(axes: Axes, model: Ising | Potts, positions: ArrayLike | None = None) -> None:
    """Draw the coupled pairs: solid red if positive, dashed blue if negative, wider if stronger.

    Args:
        axes: Where to draw.
        model: One `Ising` or `Potts`.
        positions: Of the variables, (N, 2). By default, coupled ones lie close together.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> plot.network(axes, model.replace(names=["a", "b"]))
    """
    if not isinstance(model, Ising | Potts) or model.batch_shape:
        raise ValueError(f"A network is drawn for one Ising or Potts model, not {model!r}.")
    edges = Edges.of(model)
    points = _spread(edges) if positions is None else np.asarray(positions, float)
    if points.shape != (model.size, 2):
        raise ValueError(f"positions has shape {points.shape}. Give it ({model.size}, 2).")
    ends = points[np.column_stack([edges.source, edges.target])]
    size = abs(edges.weight) / abs(edges.weight).max(initial=1e-30)
    kinds = {"positive": (1, "#b2182b", "solid"), "negative": (-1, "#2166ac", (0, (2, 1)))}
    if isinstance(model, Potts):
        kinds = {"norm of the table": (1, "0.3", "solid")}
    for label, (sign, colour, style) in kinds.items():
        if (own := sign * edges.weight > 0).any():
            looks: Any = {"color": colour, "linestyle": style, "alpha": 0.15 + 0.85 * size[own]}
            lines = LineCollection(ends[own], linewidths=0.3 + 3 * size[own], label=label, **looks)
            axes.add_collection(lines)
    axes.scatter(points[:, 0], points[:, 1], s=12, color="0.2", zorder=3)
    if model.size <= 3 * MAX_NAMES:
        box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "0.6"}
        for (x, y), name in zip(points, _as_text(list(map(str, edges.names)))):
            axes.text(x, y, name, ha="center", va="center", bbox=box, zorder=4, **AS_TEXT)
    if len(size):
        axes.legend(frameon=False, fontsize="small", ncols=2, loc=(0, -0.05))
    axes.margins(0.08)
    axes.autoscale_view()  # now, or a layout would make room for names outside the old limits
    axes.set_axis_off()


def _spread(edges: Edges) -> np.ndarray:
    """Kamada and Kawai's layout, with the parts that are not joined kept close by."""
    graph = edges._replace(names=list(range(len(edges.names)))).to_networkx()
    networkx, top = optional("networkx", "A layout"), abs(edges.weight).max(initial=0)
    paths = networkx.all_pairs_dijkstra_path_length(
        graph, weight=lambda i, j, edge: (top / abs(edge["weight"])) ** 0.5
    )
    near = dict(paths)
    far = 1 + max(max(row.values()) for row in near.values())
    distances = {i: dict.fromkeys(graph, far) | row for i, row in near.items()}
    return np.array(list(networkx.kamada_kawai_layout(graph, distances).values()))


def moments(axes: Axes, data: ArrayLike, samples: ArrayLike) -> None:
    """Draw the means and covariances of a model's samples against those of the data.

    Args:
        axes: Where to draw.
        data: (rows, N). Binary values are drawn in its coding.
        samples: (count, N), in any coding. Hidden units after the first N are left out.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> plot.moments(axes, data, data[::3])
    """
    x = np.asarray(data.values if isinstance(data, Table) else data, float)
    y = np.asarray(samples, float)[:, : x.shape[1]]
    if (coding := _coding(x)) and (own := _coding(y)):
        y = np.interp(y, own, coding)
    x, y = np.ma.masked_invalid(x), np.ma.masked_invalid(y)
    pairs = np.triu_indices(x.shape[1], 1)
    axes.scatter(np.ma.cov(x.T)[pairs], np.ma.cov(y.T)[pairs], s=8, alpha=0.6, label="covariances")
    axes.scatter(x.mean(axis=0), y.mean(axis=0), s=16, label="means")
    axes.axline((0, 0), slope=1, color="0.8", zorder=0)
    axes.set(xlabel="data", ylabel="model")
    axes.legend(frameon=False)


def learning_curve(axes: Axes, history: Mapping[str, np.ndarray]) -> None:
    """Draw the losses of a run of `train`.

    Args:
        axes: Where to draw.
        history: That of its `Training`.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> plot.learning_curve(axes, mf.train(model, data, mf.Exact(), steps=200).history)
    """
    loss = history["loss"]
    axes.plot(np.arange(1, len(loss) + 1), loss.reshape(len(loss), -1), lw=1, label="training")
    if "validation_loss" in history:
        steps, held_out = history["validation_step"], history["validation_loss"]
        axes.plot(steps, held_out.reshape(len(steps), -1), "o-", label="held out")
        axes.legend(frameon=False)
    axes.set(xlabel="step", ylabel="loss")


def filters(axes: Axes, model: RBM | DBM, shape: tuple[int, int]) -> None:
    """Draw the first hidden layer's weights as pictures, each on a scale of its own.

    Args:
        axes: Where to draw.
        model: One `RBM` or `DBM`.
        shape: The rows and columns of the visible units.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> plot.filters(axes, mf.RBM.start([[0, 1, 1, 0]], hidden=2), (2, 2))
    """
    if math.prod(shape) != model.visible_size:
        raise ValueError(f"A shape of {shape} does not hold {model.visible_size} visible units.")
    tiles = np.asarray(model.w[0] if isinstance(model, DBM) else model.w).T.reshape(-1, *shape)
    tiles = tiles / np.maximum(np.abs(tiles).max(axis=(1, 2), keepdims=True), 1e-30)
    columns = math.ceil((2 * len(tiles)) ** 0.5)
    tiles = np.pad(tiles, ((0, -len(tiles) % columns), (0, 1), (0, 1)), constant_values=np.nan)
    sheet = np.vstack([np.hstack(row) for row in tiles.reshape(-1, columns, *tiles.shape[1:])])
    axes.imshow(sheet, cmap="RdBu_r", vmin=-1, vmax=1)
    axes.set_axis_off()


def contact_map(axes: Axes, scores: ArrayLike, known: Any = None, separation: int = 4) -> None:
    """Draw the best L pairs of columns.

    Args:
        axes: Where to draw.
        scores: Those of `contacts`, (L, L).
        known: The true contacts, (L, L), to draw beneath.
        separation: The least distance along the chain.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> sequences = [[0, 0, 1], [1, 1, 1], [0, 0, 0], [1, 1, 0]]
        >>> plot.contact_map(axes, mf.contacts(sequences), separation=1)
    """
    scores = np.asarray(scores)
    i, j = np.triu_indices(len(scores), min(separation, len(scores) - 1))
    best = np.argsort(-scores[i, j])[: len(scores)][::-1]
    size = min(60, 12_000 / len(scores) ** 1.6)
    if known is not None:
        x, y = np.nonzero(known)
        axes.scatter(x + 1, y + 1, s=2 * size, color="0.8", marker="s", lw=0)
    x, y = np.append(i[best], j[best]), np.append(j[best], i[best])
    dots = axes.scatter(x + 1, y + 1, s=size, c=scores[x, y], cmap="viridis_r", lw=0)
    axes.figure.colorbar(dots, ax=axes, label="score")
    ends = 0.5, len(scores) + 0.5
    axes.set(xlim=ends, ylim=ends[::-1], xlabel="column", ylabel="column", aspect="equal")
    _whole_ticks(axes)


def leaves(axes: Axes, mean: Sequence[float], methods: Sequence[Method], w: Any = (-1, 1)) -> None:
    """Draw where each method puts the leaf A(mean) of two spins.

    The coordinates are the true ⟨s₁⟩ and ⟨s₁s₂⟩, so the exact leaf is a vertical line.

    Args:
        axes: Where to draw.
        mean: Of the two spins.
        methods: Orders, such as `TAP()`.
        w: The least and the greatest coupling.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import plot
        >>> axes = plot.Figure().subplots()
        >>> plot.leaves(axes, [0.5, 0.5], [mf.TAP()])
    """
    matrices = np.linspace(w[0], w[1], 201)[:, None, None] * (1 - np.eye(2))
    for method in (Exact(), *methods):
        found = geometry.to_expectation(geometry.leaf_a(mean, matrices, method))
        style: Any = {"color": "black"} if method == Exact() else {}
        axes.plot(found.mean[:, 0], found.moments[:, 0, 1], label=method.name, **style)
    axes.set(xlabel="⟨s₁⟩", ylabel="⟨s₁s₂⟩")
    axes.legend(frameon=False)


def _as_text(names: Sequence[str]) -> list[str]:
    return ["".join(filter(str.isprintable, name))[:LONGEST_NAME] for name in names]


def _coding(rows: np.ndarray) -> list[int] | None:
    values = set(np.unique(rows[~np.isnan(rows)]).tolist())
    return next((sorted(coding) for coding in BINARY_CODINGS if values <= coding), None)


def _label(result: Result) -> str:
    return result.method.name + ("" if np.all(result.converged) else " (not converged)")


def _whole_ticks(axes: Axes) -> None:
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))
