"""Orders in which to sum out variables, so that the tables on the way stay small."""

import heapq
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import reverse_cuthill_mckee

from mfjax.structure.base import extended
from mfjax.structure.tensors import TensorNetwork
from mfjax.tuning import LEVEL_TERMS, ORDERING_WORK, TERM_WORK

THIN_BITS = 16  # of the largest table that rounds of elimination may make
MAX_GREEDY = 5000  # variables that are ordered one at a time
FILLS, FILL_GAIN = 6, 2**14  # attempts at the least fill, and the most that they save
UNNOTICED = 2**23  # work, beside a compilation

Graph = dict[int, set[int]]
Priority = Callable[[Graph, int], tuple[float, float]]


class Ordering(NamedTuple):
    """Variables in their order. What comes of each goes to the first of its neighbours."""

    terms: float
    variables: Int[np.ndarray, " done"]
    bits: Float[np.ndarray, " done"]  # of the size of the table that each is summed from
    owners: Int[np.ndarray, " pairs"]
    neighbours: Int[np.ndarray, " pairs"]

    @classmethod
    def of(cls, variables: np.ndarray, bits: np.ndarray, *pairs: np.ndarray) -> Self:
        return cls(np.exp2(np.minimum(bits, 400)).sum(), variables, bits, *pairs)

    @classmethod
    def joined(cls, *parts: "Ordering") -> Self:
        terms, *columns = zip((0, *np.zeros((4, 0), np.int32)), *parts)
        return cls(sum(terms), *map(np.concatenate, columns))


class Core(NamedTuple):
    """The variables that are left, and their graph."""

    variables: Int[np.ndarray, " left"]
    adjacency: "csr_array"


def find_ordering(network: TensorNetwork, most: float) -> Ordering:
    """Try the orders that take only passes over arrays, then greedy ones while that may pay."""
    bits, counts = network.bits, network.counts.tolist()
    whole = Core(np.arange(len(counts), dtype=np.int32), network.adjacency())
    # To sum out what has at most two neighbours widens nothing, and leaves no tree.
    peeled, core = _in_rounds(whole, bits, lambda degrees, _: degrees <= 2, math.inf)
    if not len(core.variables):
        return peeled
    sweeps = _sweeps(core, bits)
    best = Ordering.joined(peeled, min(sweeps, key=_terms))
    # Rounds make larger tables than a sweep, but ones that need not wait for each other.
    thinned, rest = _in_rounds(core, bits, lambda _, sizes: sizes <= THIN_BITS, best.terms)
    if not len(rest.variables):
        best = min(best, Ordering.joined(peeled, thinned), key=_terms)

    orders = [sweep.variables for sweep in sweeps]
    if len(core.variables) > MAX_GREEDY:
        peeled, core, orders = Ordering.joined(peeled, thinned), rest, []
    if 0 < len(core.variables) <= MAX_GREEDY:
        best = _best_greedy(peeled, _as_graph(core), counts, orders, best, most)
    return best


def _best_greedy(
    done: Ordering, graph: Graph, counts: list[int], sweeps: list, best: Ordering, most: float
) -> Ordering:
    quick: list[Priority] = [partial(_size, counts), *map(_sparse_first, sweeps)]
    for attempt, priority in enumerate([*quick, *(_fill(counts, s) for s in range(FILLS))], 1):
        is_fill = attempt > len(quick)
        if attempt * ORDERING_WORK * len(graph) > 4 * TERM_WORK * best.terms + UNNOTICED:
            break
        if is_fill and best.terms > most * (FILL_GAIN if attempt <= len(quick) + 2 else 1):
            break
        if found := _greedy(graph, counts, priority, min(most * FILL_GAIN, best.terms), is_fill):
            best = min(best, Ordering.joined(done, found), key=_terms)
    return best


def _terms(ordering: Ordering) -> float:
    return ordering.terms


def _in_rounds(
    core: Core, bits: Float[np.ndarray, " n"], is_cheap: Callable[..., np.ndarray], most: float
) -> tuple[Ordering, Core]:
    """Sum out at once the cheap variables that have no cheaper neighbour, while there are many."""
    (variables, adjacency), rng = core, np.random.default_rng(0)
    rounds: list[Ordering] = []
    while len(variables) and sum(map(_terms, rounds)) <= most:
        degrees, sizes = np.diff(adjacency.indptr) - 1, adjacency @ bits[variables]
        cheap = is_cheap(degrees, sizes)
        if cheap.sum() <= len(cheap) // 128:
            break
        rank = np.where(cheap, sizes + rng.random(len(sizes)) / 2, np.inf)
        # The last index stands for the neighbours of variables that have none.
        around = np.minimum.reduceat(extended(rank[adjacency.indices], np.inf), adjacency.indptr)
        chosen = cheap & ((degrees < 0) | (rank == around[:-1]))
        kept = np.flatnonzero(~chosen)
        links = adjacency[np.flatnonzero(chosen)][:, kept]
        done, variables = variables[chosen], variables[kept]
        owners = np.repeat(done, np.diff(links.indptr))
        rounds.append(Ordering.of(done, sizes[chosen], owners, variables[links.indices]))
        adjacency = adjacency[kept][:, kept] + links.T.tocsr() @ links
    return Ordering.joined(*rounds), Core(variables, adjacency)


def _sweeps(core: Core, bits: Float[np.ndarray, " n"]) -> list[Ordering]:
    """Carry one table through the variables, along a band or as they are numbered."""
    (variables, adjacency), count = core, len(core.variables)

    def sweep(order: Int[np.ndarray, " left"]) -> Ordering:
        rank, own = np.empty_like(order), bits[variables]
        rank[order] = np.arange(count)
        enters = np.minimum.reduceat(rank[adjacency.indices], adjacency.indptr[:-1])
        front = np.cumsum(np.bincount(enters, own, count) - own[order]) + own[order]
        done = variables[order]
        ordering = Ordering.of(done, front, done[:-1], done[1:])
        return ordering._replace(terms=ordering.terms + LEVEL_TERMS * max(0, count - MAX_GREEDY))

    return [sweep(reverse_cuthill_mckee(adjacency, symmetric_mode=True)), sweep(np.arange(count))]


def _as_graph(core: Core) -> Graph:
    variables, ends = core.variables.tolist(), core.adjacency.indptr.tolist()
    neighbours = core.variables[core.adjacency.indices].tolist()
    return {v: set(neighbours[a:b]) - {v} for v, a, b in zip(variables, ends, ends[1:])}


def _size(counts: Sequence[int], graph: Graph, variable: int) -> tuple[float, float]:
    return math.prod(counts[other] for other in graph[variable]), variable


def _sparse_first(order: Int[np.ndarray, " left"]) -> Priority:
    """Sweep, but first take what has few neighbours: on a grid, every other variable."""
    rank = {variable: place for place, variable in enumerate(order.tolist())}
    return lambda graph, variable: (len(graph[variable]) > 4, rank[variable])


def _fill(counts: Sequence[int], seed: int) -> Priority:
    """Prefer the variable whose neighbours lack the fewest links: in all, or on average."""
    rng = random.Random(seed)

    def priority(graph: Graph, variable: int) -> tuple[float, float]:
        around = graph[variable]
        missing = sum(counts[v] * (len(around - graph[v]) - 1) for v in around)
        return missing / (1 + len(around) * (seed % 2)), rng.random()

    return priority


def _greedy(
    graph: Graph, counts: Sequence[int], priority: Priority, most: float, looks_further: bool
) -> Ordering | None:
    """Always take the variable of least priority, which may look at its neighbours' neighbours."""
    graph = {variable: set(neighbours) for variable, neighbours in graph.items()}
    current = {variable: priority(graph, variable) for variable in graph}
    queue = sorted((key, variable) for variable, key in current.items())
    order, sizes, degrees, terms = [], [], [], 0
    neighbours: list[int] = []
    while queue:
        key, variable = heapq.heappop(queue)
        if variable not in graph or key != current[variable]:
            continue
        around = graph.pop(variable)
        sizes.append(counts[variable] * math.prod(counts[other] for other in around))
        if (terms := terms + sizes[-1]) > most:
            return None
        order.append(variable)
        degrees.append(len(around))
        neighbours += around
        changed = set(around)
        for other in around:
            graph[other].remove(variable)
            if joined := around - graph[other] - {other}:
                if looks_further:
                    changed.update(*(graph[other] & graph[new] for new in joined))
                graph[other] |= joined
        for other in changed - {variable}:
            if (key := priority(graph, other)) != current[other]:
                current[other] = key
                heapq.heappush(queue, (key, other))
    done = np.array(order, np.int32)
    return Ordering.of(
        done,
        np.log2(np.array(sizes, float)),
        np.repeat(done, degrees),
        np.array(neighbours, np.int32),
    )
