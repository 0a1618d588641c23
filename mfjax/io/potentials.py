"""What the text formats share: factors as tables of potentials, not of their logarithms."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mfjax.models.base import Model
from mfjax.models.factor_graph import FactorGraph

MAX_AXES = 32  # of one table
MAX_ENTRIES = 2**26  # in all the tables, where a short file can declare them without listing

Factor = tuple[list[int], np.ndarray]


class Group(NamedTuple):
    """The factors of one shape, and their places in the file."""

    places: Int[np.ndarray, " f"]
    scopes: Int[np.ndarray, "f k"]
    tables: Float[np.ndarray, "f ..."]


def grouped(
    cardinalities: list[int], scopes: list[list[int]], entries: Float[np.ndarray, " entries"]
) -> list[Group]:
    """Gather tables that lie end to end, each with its last variable fastest."""
    shapes: dict[tuple[int, ...], list[int]] = {}
    for place, scope in enumerate(scopes):
        shapes.setdefault(tuple([cardinalities[v] for v in scope]), []).append(place)
    sizes = np.zeros(len(scopes), int)
    for shape, places in shapes.items():
        sizes[places] = np.prod(shape)
    starts = np.cumsum(sizes) - sizes
    return [
        Group(
            np.array(places),
            np.array([scopes[place] for place in places], np.int32),
            entries[starts[places, None] + np.arange(sizes[places[0]])].reshape(
                len(places), *shape
            ),
        )
        for shape, places in shapes.items()
    ]


def as_logs(groups: list[Group]) -> list[Group]:
    with np.errstate(divide="ignore"):
        return [group._replace(tables=np.log(group.tables)) for group in groups]


def without_repeats(groups: list[Group]) -> Iterator[Group]:
    """A variable named twice takes the same state on both axes."""
    for group in groups:
        repeats = (np.diff(np.sort(group.scopes)) == 0).any(axis=1)
        if not repeats.all():
            yield Group(*(part[~repeats] for part in group))
        for place, scope, table in zip(*(part[repeats] for part in group)):
            distinct = list(dict.fromkeys(scope))
            table = np.einsum(table, list(map(distinct.index, scope)), range(len(distinct)))
            yield Group(place[None], np.array([distinct]), table[None])


def as_factor_graph(cardinalities: list[int], groups: list[Group]) -> FactorGraph:
    model = FactorGraph(cardinalities, [group[1:] for group in groups])
    places = np.concatenate([np.zeros(0, int), *(group.places for group in groups)])
    return model.unchecked(structure=model.structure._replace(listing=model.listing.singly(places)))


def factors_of(model: Model, keep_logs: bool = False) -> tuple[list[int], list[Factor]]:
    """Return the cardinalities and the factors, with the offset spread over the tables."""
    if model.batch_shape:
        raise ValueError(
            f"this format holds one model, not a batch {model.batch_shape}. "
            "Save the batch as .npz, or each member on its own."
        )
    graph = model.to_factor_graph()
    stacks = [np.asarray(stack, np.float64) for stack in graph.stacked_tables]
    logs = [
        (graph.listing.stacks[stack][row].tolist(), stacks[stack][row % len(stacks[stack])])
        for stack, first, count in graph.listing.entries.tolist()
        for row in range(first, first + abs(count))
    ]
    # A variable in no factor gets a flat one, since .fg has no other way to name it.
    unused = set(range(graph.size)).difference(*(scope for scope, _ in logs))
    logs += [([variable], np.zeros(graph.cardinalities[variable])) for variable in sorted(unused)]
    share = float(graph.offset) / len(logs)
    most = np.inf if keep_logs else 708
    if not all(((abs(table + share) < most) | (table == -np.inf)).all() for _, table in logs):
        raise ValueError(
            "a parameter is NaN or infinite, or is beyond ±708 and this format holds its exp. "
            "Check the parameters, or save as .npz."
        )
    written = (lambda table: table) if keep_logs else np.exp
    return graph.cardinalities.tolist(), [(scope, written(table + share)) for scope, table in logs]


def line(*numbers: object) -> str:
    return " ".join(map(str, numbers)) + "\n"
