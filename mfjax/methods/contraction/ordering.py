"""Orders in which to sum out variables, so that the tables on the way stay small."""

import heapq
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from mfjax.methods.contraction.network import Network

if TYPE_CHECKING:
    from scipy.sparse import csr_array

THIN_BITS = 16  # of the largest table that rounds of elimination may make
FILLS, MAX_FILLED = 6, 5000  # attempts at the least fill, and the variables that they are made on

Graph = dict[int, set[int]]
Priority = Callable[[Graph, int], tuple[float, float]]


class Ordering(NamedTuple):
    """Variables in their order, each with the neighbours that it has when its turn comes."""

    terms: float
    variables: Int[np.ndarray, " done"]
    owners: Int[np.ndarray, " pairs"]
    neighbours: Int[np.ndarray, " pairs"]

    @classmethod
    def joined(cls, *parts: "Ordering") -> Self:
        terms, *columns = zip(EMPTY, *parts)
        return cls(sum(terms), *(np.concatenate(column) for column in columns))


class Core(NamedTuple):
    """The variables that are left, and their graph."""

    variables: Int[np.ndarray, " left"]
    adjacency: "csr_array"


EMPTY = Ordering(0, *np.zeros((3, 0), np.int32))


def orderings(network: Network, most: float) -> Iterator[tuple[Ordering | None, int]]:
    """Yield orders, the quickest to find first, each with the variables that the next will visit.

    An attempt that passes `most` terms, or is far behind another, gives None.
    """
    bits, counts = network.bits, network.counts.tolist()
    whole = Core(np.arange(len(counts), dtype=np.int32), network.adjacency())
    # To sum out what has at most two neighbours widens nothing, and leaves no tree or ladder.
    peeled, core = _in_rounds(whole, bits, lambda degrees, _: degrees <= 2)
    # A thin graph of any size goes in a few more rounds, which are also summed in parallel.
    thinned, rest = _in_rounds(core, bits, lambda _, sizes: sizes <= THIN_BITS)
    yield None if len(rest.variables) else Ordering.joined(peeled, thinned), len(core.variables)
    if not len(core.variables):
        return

    def attempts(done: Ordering, core: Core, priorities: list[Priority], far: bool) -> Iterator:
        nonlocal most
        graph = _as_graph(core) if priorities else {}
        for priority in priorities:
            found = _greedy(graph, counts, priority, most, far)
            most = most if found is None else min(most, 8 * found.terms)
            yield found and Ordering.joined(done, found), len(graph)

    yield from attempts(peeled, core, list(_sweeps(core, bits, most)), False)
    if len(core.variables) > MAX_FILLED:
        peeled, core = Ordering.joined(peeled, thinned), rest
    if 0 < len(core.variables) <= MAX_FILLED:
        yield from attempts(peeled, core, [_fill(counts, seed) for seed in range(FILLS)], True)


def _in_rounds(
    core: Core, bits: Float[np.ndarray, " n"], is_cheap: Callable[..., np.ndarray]
) -> tuple[Ordering, Core]:
    """Sum out at once the cheap variables that have no cheaper neighbour, while there are many."""
    (variables, adjacency), rng = core, np.random.default_rng(0)
    rounds, patience = [], 64 * adjacency.nnz + 2**16
    while len(variables) and (patience := patience - adjacency.nnz - 2**8) > 0:
        degrees, sizes = np.diff(adjacency.indptr) - 1, adjacency @ bits[variables]
        cheap = is_cheap(degrees, sizes)
        if not cheap.any():
            break
        rank = np.where(cheap, sizes + rng.random(len(sizes)) / 2, np.inf)
        # The last index stands for the neighbours of variables that have none.
        around = np.minimum.reduceat(np.append(rank[adjacency.indices], np.inf), adjacency.indptr)
        chosen = cheap & ((degrees < 0) | (rank == around[:-1]))
        kept, links = np.flatnonzero(~chosen), adjacency[np.flatnonzero(chosen)]
        links = links[:, kept]
        done, variables = variables[chosen], variables[kept]
        owners = np.repeat(done, np.diff(links.indptr))
        rounds.append(
            Ordering(np.exp2(sizes[chosen]).sum(), done, owners, variables[links.indices])
        )
        adjacency = adjacency[kept][:, kept] + links.T.tocsr() @ links
    return Ordering.joined(*rounds), Core(variables, adjacency)


def _as_graph(core: Core) -> Graph:
    variables, ends = core.variables.tolist(), core.adjacency.indptr.tolist()
    neighbours = core.variables[core.adjacency.indices].tolist()
    return {v: set(neighbours[a:b]) - {v} for v, a, b in zip(variables, ends, ends[1:])}


def _sweeps(core: Core, bits: Float[np.ndarray, " n"], most: float) -> Iterator[Priority]:
    """Go through the variables in a band, or as they are numbered, if the front stays short."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    variables, adjacency = core
    for order in reverse_cuthill_mckee(adjacency, symmetric_mode=True), np.arange(len(variables)):
        rank, own = np.argsort(order), bits[variables]
        enters = np.minimum.reduceat(rank[adjacency.indices], adjacency.indptr[:-1])
        front = np.cumsum(np.bincount(enters, own, len(rank)) - own[order])
        if front.max() <= math.log2(most):
            ranks = dict(zip(variables.tolist(), rank.tolist()))
            yield from (partial(_sweep, ranks, few) for few in (2, 4))


def _sweep(rank: dict[int, int], few: int, graph: Graph, variable: int) -> tuple[float, float]:
    return len(graph[variable]) > few, rank[variable]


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
    order, degrees, neighbours, terms = [], [], [], 0
    while queue:
        key, variable = heapq.heappop(queue)
        if variable not in graph or key != current[variable]:
            continue
        around = graph.pop(variable)
        terms += counts[variable] * math.prod(counts[other] for other in around)
        if terms > most:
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
    return Ordering(terms, done, np.repeat(done, degrees), np.array(neighbours, np.int32))
