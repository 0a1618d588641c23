"""What the text formats share: factors as tables of potentials, not of their logarithms."""

import numpy as np

from mfjax.models.base import Model
from mfjax.models.factor_graph import FactorGraph

MOST_AXES = 32  # of one table

Factor = tuple[list[int], np.ndarray]


def with_logs(cardinalities: list[int], factors: list[Factor]) -> FactorGraph:
    with np.errstate(divide="ignore"):
        return FactorGraph(cardinalities, [(scope, np.log(table)) for scope, table in factors])


def without_repeats(scope: list[int], table: np.ndarray) -> Factor:
    """A variable named twice takes the same state on both axes."""
    distinct = list(dict.fromkeys(scope))
    if len(distinct) == len(scope):
        return scope, table
    return distinct, np.einsum(table, [distinct.index(v) for v in scope], range(len(distinct)))


def potentials_of(model: Model) -> tuple[list[int], list[Factor]]:
    """Return the cardinalities and the factors, with the offset spread over the tables."""
    if model.batch_shape:
        raise ValueError(
            f"this format holds one model, not a batch {model.batch_shape}. "
            "Save the batch as .npz, or each member on its own."
        )
    graph = model.to_factor_graph()
    stacks = [np.asarray(stack, np.float64) for stack in graph.stacked_tables]
    logs = [
        (graph.wiring.stacks[stack][row].tolist(), stacks[stack][row])
        for stack, first, count in graph.wiring.entries.tolist()
        for row in range(first, first + abs(count))
    ]
    # A variable in no factor gets a flat one, since .fg has no other way to name it.
    unused = set(range(graph.size)).difference(*(scope for scope, _ in logs))
    logs += [([variable], np.zeros(graph.cardinalities[variable])) for variable in sorted(unused)]
    share = float(graph.offset) / len(logs)
    if not all(((abs(table + share) < 708) | (table == -np.inf)).all() for _, table in logs):
        raise ValueError(
            "this format holds exp of each parameter, and one is NaN or beyond ±708, "
            "so that would be lost. Check the parameters, or save as .npz."
        )
    return graph.cardinalities.tolist(), [(scope, np.exp(table + share)) for scope, table in logs]


def line(*numbers: object) -> str:
    return " ".join(map(str, numbers)) + "\n"
