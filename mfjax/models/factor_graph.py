"""Discrete variables with any number of states, joined by tables."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from mfjax.arrays import is_traced
from mfjax.errors import TooLargeError
from mfjax.interactions.marginals import FactorTables, Joints
from mfjax.interactions.shared_table import SharedTable
from mfjax.interactions.sums import Sum
from mfjax.interactions.system import System
from mfjax.interactions.tables import wired
from mfjax.models.base import Model
from mfjax.models.checks import (
    as_labels,
    as_names,
    as_real,
    common_dtype,
    derived,
    on_device,
)
from mfjax.naming import Labels
from mfjax.structure.base import as_indices, check_scopes
from mfjax.structure.hypergraph import Hypergraph
from mfjax.structure.listing import Listing
from mfjax.structure.wiring import Wiring
from mfjax.variables.base import Marginals
from mfjax.variables.categorical import Categorical

MAX_STATES = 10**8  # of all the variables together


class FactorStructure(NamedTuple):
    """The stacks of the listing are those of the wiring, and then those that share a table."""

    listing: Listing
    wiring: Wiring
    names: tuple[str, ...] | None = None
    labels: Labels | None = None

    def labelled(self, names: Iterable | None, labels: Iterable | None) -> Self:
        counts = self.wiring.layout.cardinalities
        names = as_names(names, len(counts), "variables")
        return self._replace(names=names, labels=as_labels(labels, counts))  # type: ignore[arg-type]


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class FactorGraph(Model):
    """Any discrete model, as a product of tables.

    States x_i from 0 to K_i - 1 have p(x) ∝ exp(Σ_C log_table_C(x_C) + offset). Leading axes of the
    tables are batch axes, and broadcast.

    Args:
        cardinalities: The K_i, (N,).
        factors: A list of pairs. Each is a scope (k,) and its log-table (..., K_1, ..., K_k), or a
            group of F scopes (F, k) and their log-tables (..., F, K_1, ..., K_k). With 1 in place
            of F, the group shares one table, which is never copied. -inf forbids a joint state.
        offset: A constant that is added to ln Z, (...).
        names: One for each variable.
        labels: For each variable, the names of its states.

    Examples:
        >>> import numpy as np
        >>> import mfjax as mf
        >>> prior, given = np.log([0.8, 0.2]), np.log([[0.9, 0.1], [0.3, 0.7]])
        >>> mf.FactorGraph([2, 2], [((0,), prior), ((0, 1), given)], names=["rain", "wet"])
        FactorGraph(2 variables, 2 factors, float32)
    """

    RANKS = {"_tables": 1, "offset": 0}
    MAY_FORBID = ("_tables", "offset")

    cardinalities: Int[np.ndarray, " n"] = derived(lambda self: self.state_counts)
    factors: list[tuple[np.ndarray, Array]] = derived(
        lambda self: self.listing.unstacked(self.stacked_tables)
    )
    offset: Float[Array, " *batch"]
    names: tuple[str, ...] | None = derived(lambda self: self.structure.names)
    labels: Labels | None = derived(lambda self: self.structure.labels)

    def __init__(
        self,
        cardinalities: ArrayLike,
        factors: Iterable,
        offset: ArrayLike = 0,
        names: Iterable | None = None,
        labels: Iterable | None = None,
    ) -> None:
        cardinalities = _as_cardinalities(cardinalities)
        factors = list(factors)
        if not all(isinstance(factor, tuple | list) and len(factor) == 2 for factor in factors):
            raise ValueError(
                "factors must be a list of pairs (scope, log_table), "
                "such as [((0, 1), np.log([[1, 2], [3, 4]]))]."
            )
        dtype = common_dtype(*(table for _, table in factors))
        entries, stacks, tables = _stack_by_shape(cardinalities, factors)
        size = len(cardinalities)
        own = [s for s, table in zip(stacks, tables) if not _is_shared(s, table)]
        listing, wiring = Listing.of(size, entries, *stacks), Wiring.of(size, cardinalities, *own)
        tables = [on_device(table, dtype) for table in tables]
        self.store(offset, FactorStructure(listing, wiring).labelled(names, labels), _tables=tables)

    def labelled(self, names: Iterable | None = None, labels: Iterable | None = None) -> Self:
        """Like `replace`, without checking the factors again."""
        return self.unchecked(structure=self.structure.labelled(names, labels))

    @classmethod
    def from_networkx(cls, graph: Any, table: str = "log_table", states: int | None = None) -> Self:
        """Build a pairwise model from a graph, with the order and the names of `graph.nodes`.

        Args:
            graph: A networkx graph. An undirected edge's table has its rows for the earlier node.
            table: The attribute of the nodes and edges that holds their log-tables.
            states: The number of states of a node that no table covers.
        """
        number = {node: place for place, node in enumerate(graph.nodes)}
        factors = [((number[n],), t) for n, t in graph.nodes(data=table) if t is not None]
        for a, b, values in graph.edges(data=table):
            if values is None:
                raise ValueError(
                    f"The edge {(a, b)} has no attribute {table!r}. Give every edge a log-table, "
                    "or name the attribute that holds it with `table=`."
                )
            pair = number[a], number[b]
            factors.append((pair if graph.is_directed() else sorted(pair), values))  # type: ignore[arg-type]
        counts: dict[int, int] = {}
        for scope, values in reversed(factors):
            counts.update(zip(scope, np.shape(values)[-len(scope) :]))
        if states is None and (unknown := [n for n in number if number[n] not in counts]):
            raise ValueError(
                f"No table says how many states the node {unknown[0]!r} has. Pass `states=`."
            )
        return cls(
            [counts.get(place, states or 0) for place in number.values()], factors, names=number
        )

    @property
    def listing(self) -> Listing:
        return self.structure.listing

    @property
    def stacked_tables(self) -> list[Float[Array, "..."]]:
        """The log-tables as they are stored: one array for each of `listing.stacks`."""
        return vars(self)["_tables"]

    @property
    def ranks(self) -> Self:
        ranks = [1 + scopes.shape[1] for scopes in self.listing.stacks]
        return jax.tree.unflatten(jax.tree.structure(self), [*ranks, 0])

    @property
    def variables(self) -> Categorical:
        return Categorical(self.structure.wiring.layout)

    def lower(self) -> System:
        (listing, wiring, *_), tables = self.structure, self.stacked_tables
        system, count = wired(wiring, tables, self.dtype), len(wiring.stacks)
        shared = [
            SharedTable(self.variables, [table], Hypergraph.of(self.size, scopes))
            for scopes, table in zip(listing.stacks[count:], tables[count:])
        ]
        couplings = Factors([system.couplings, *shared], listing)
        return system.replace(couplings=couplings, constant=system.constant + self.offset)

    def to_factor_graph(self) -> Self:
        return self

    def _describe(self) -> str:
        return f"{self.size:,} variables, {sum(map(len, self.listing.stacks)):,} factors"


class Factors(Sum):
    """The tables, whose edge probabilities and marginals are in the order of the user's list."""

    listing: Listing

    def edge_probs(self, given: Array | None) -> Array:
        probs = super().edge_probs(given)
        return probs if given is None or not given.ndim else probs[self.listing.order]

    def arranged(self, marginals: Marginals, joints: Joints) -> FactorTables:
        return FactorTables(joints, self.listing)


def _is_shared(scopes: np.ndarray, table: Array) -> bool:
    """A table that joins nothing, or has an idle axis, is no larger than its messages would be."""
    count, *shape = table.shape[-1 - scopes.shape[1] :]
    return count < len(scopes) and len(shape) > 1 and min(shape) > 1


def _as_cardinalities(cardinalities: ArrayLike) -> Int[np.ndarray, " n"]:
    counts = as_indices("cardinalities", cardinalities)
    if counts.ndim != 1 or not len(counts) or (counts < 1).any():
        raise ValueError(
            "cardinalities must list the number of states of each variable, each 1 or more, "
            "such as [2, 2, 3]."
        )
    if (total := counts.sum(dtype=np.int64)) > MAX_STATES:
        raise TooLargeError(
            f"The variables have {total:,} states in all, and the limit is {MAX_STATES:,}. "
            "Check the cardinalities, or split the model."
        )
    return counts


def _stack_by_shape(
    cardinalities: np.ndarray, factors: list
) -> tuple[np.ndarray, list[np.ndarray], list[Any]]:
    """Check the factors, and stack those with equal batch axes and shape."""
    stacks: dict[tuple, list[tuple[int, np.ndarray, Any]]] = {}
    entries = np.zeros((len(factors), 3), np.int32)
    for place, (scope, table) in enumerate(factors):
        scopes = as_indices(f"The scope of factors[{place}]", scope)
        table = as_real(f"The table of factors[{place}]", table)
        single, arity = scopes.ndim < 2, scopes.shape[-1] if scopes.ndim else 1
        if scopes.ndim > 2 or table.ndim < arity + (not single):
            raise _wrong_shape(place, scopes, table)
        if single:
            scopes, table = scopes.reshape(1, arity), table[..., None, *[slice(None)] * arity]
        axis = table.ndim - arity - 1
        if table.shape[axis] not in (1, len(scopes)):
            raise _wrong_shape(place, scopes, table)
        entries[place, 2] = -1 if single else len(scopes)
        if not len(scopes):
            table = table[..., :0, *[slice(None)] * arity]
        alone = place if table.shape[axis] < len(scopes) else None
        key = (_is_shared(scopes, table), table.shape[:axis], table.shape[axis + 1 :], alone)
        stacks.setdefault(key, []).append((place, scopes, table))

    all_scopes, all_tables = [], []
    shared_last = sorted(stacks.items(), key=lambda item: item[0][0])
    for stack, ((_, batch, shape, _), members) in enumerate(shared_last):
        places, parts, tables = zip(*members)
        lengths = np.array([len(part) for part in parts])
        entries[list(places), 0], entries[list(places), 1] = stack, np.cumsum(lengths) - lengths
        all_scopes.append(np.concatenate(parts))
        _check_stack(cardinalities, all_scopes[-1], shape, np.repeat(places, lengths))
        concatenate: Any = jnp.concatenate if is_traced(tables) else np.concatenate
        all_tables.append(tables[0] if len(tables) == 1 else concatenate(tables, axis=len(batch)))
    return entries, all_scopes, all_tables


def _check_stack(
    cardinalities: np.ndarray, scopes: np.ndarray, shape: tuple[int, ...], places: np.ndarray
) -> None:
    check_scopes(lambda row: f"A scope of factors[{places[row]}]", scopes, len(cardinalities))
    wrong = (cardinalities[scopes] != shape).any(axis=1)
    if wrong.any():
        row = wrong.argmax()
        raise ValueError(
            f"The table of factors[{places[row]}] ends in the shape {shape}, but the variables "
            f"{scopes[row].tolist()} have {cardinalities[scopes[row]].tolist()} states. "
            "Give it one axis for each variable, in the order of the scope."
        )


def _wrong_shape(place: int, scopes: np.ndarray, table: Any) -> ValueError:
    return ValueError(
        f"factors[{place}] has a scope of shape {scopes.shape} and a table of shape {table.shape}. "
        "Give a scope (k,) a table (..., K_1, ..., K_k), and scopes (F, k) tables "
        "(..., F, K_1, ..., K_k), with 1 for F to share one; reshape a flat table."
    )
