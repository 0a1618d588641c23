"""A fitted model as a network: the pairs that it couples."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mfjax.errors import optional
from mfjax.models.ising import Ising
from mfjax.models.potts import Potts

CODINGS = {"-1/1": 1, "0/1": 4}  # and what each multiplies a coupling by


class Edges(NamedTuple):
    """Strongest first. The weight of a pair of categories is the norm of its table."""

    names: list[str] | list[int]  # of all the variables
    source: Int[np.ndarray, " edges"]
    target: Int[np.ndarray, " edges"]
    weight: Float[np.ndarray, " edges"]
    error: Float[np.ndarray, " edges"] | None

    @classmethod
    def of(cls, model: Ising | Potts, errors: Any = None, coding: str = "-1/1") -> "Edges":
        """`errors` is shaped like `model.w`."""
        scale = scale_of(coding, isinstance(model, Potts))
        w = strengths(model.w)
        i, j = np.nonzero(np.triu(w, 1))
        order = np.argsort(-abs(w[i, j]), kind="stable")
        i, j, names = i[order], j[order], model.names or range(model.size)
        error = None if errors is None else scale * strengths(errors)[i, j]
        return cls(list(names), i, j, scale * w[i, j], error)  # type: ignore[arg-type]

    def columns(self) -> dict[str, list[Any]]:
        ends = {"source": self.source, "target": self.target}
        columns = {name: [self.names[i] for i in end] for name, end in ends.items()}
        numbers = {"weight": self.weight, "error": self.error}
        return columns | {name: x.tolist() for name, x in numbers.items() if x is not None}

    def to_frame(self) -> Any:
        return optional("pandas", "A data frame").DataFrame(self.columns())

    def to_networkx(self) -> Any:
        if len(set(self.names)) < len(self.names):
            raise ValueError("Two columns have one name, and would be one node. Rename one.")
        graph, columns = optional("networkx", "A graph").Graph(), self.columns()
        graph.add_nodes_from(self.names)
        for source, target, *values in zip(*columns.values()):
            graph.add_edge(source, target, **dict(zip(("weight", "error"), values)))
        return graph


def strengths(w: Any) -> Float[np.ndarray, "n n"]:
    w = np.asarray(w)
    return w if w.ndim == 2 else np.linalg.norm(w, axis=(2, 3))


def scale_of(coding: str, is_categorical: bool) -> int:
    if coding not in CODINGS:
        raise ValueError(f"There is no coding {coding!r}. Use '-1/1' or '0/1'.")
    if is_categorical and CODINGS[coding] != 1:
        raise ValueError("A coding is for binary data. Leave it out for categories.")
    return CODINGS[coding]
