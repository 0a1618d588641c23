"""The diagrams of the Plefka expansion: connected multigraphs with no loop and no bridge."""

import itertools
import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

Adjacency = tuple[tuple[int, ...], ...]  # the number of edges between each pair of vertices


class Diagram(NamedTuple):
    """The term weight * Σ_indices Π_edges w * Π_vertices V(m), summed without restriction."""

    weight: Fraction
    edges: dict[tuple[int, int], int]  # from a pair of vertices to its power of w
    degrees: tuple[tuple[int, ...], ...]  # each vertex's degree in each block that it lies in
    orbits: dict[int, int]  # one vertex of each set that the symmetries mix, and the set's size


@cache
def diagrams(order: int) -> tuple[Diagram, ...]:
    """Return the diagrams whose sum is the term T_order."""
    if order == 1:
        return (_diagram(((0, 1), (1, 0))),)
    return tuple(map(_diagram, _multigraphs(order)))


@cache
def _multigraphs(edge_count: int) -> tuple[Adjacency, ...]:
    """A multigraph has no bridge exactly if it can be grown from a point by adding ears."""
    if edge_count == 0:
        return (((0,),),)
    found = set()
    for length in range(1, edge_count + 1):
        for graph in _multigraphs(edge_count - length):
            for start, end in itertools.combinations_with_replacement(range(len(graph)), 2):
                if start != end or length > 1:
                    grown = _with_ear(graph, start, end, length)
                    order = _best_orders(grown)[0]
                    found.add(tuple(tuple(grown[a][b] for b in order) for a in order))
    return tuple(sorted(found, key=lambda graph: (len(graph), graph)))


def _with_ear(graph: Adjacency, start: int, end: int, length: int) -> Adjacency:
    size = len(graph) + length - 1
    rows = [[*row, *[0] * (length - 1)] for row in graph] + [[0] * size for _ in range(length - 1)]
    for a, b in itertools.pairwise([start, *range(len(graph), size), end]):
        rows[a][b] += 1
        rows[b][a] += 1
    return tuple(map(tuple, rows))


def _best_orders(graph: Adjacency) -> list[tuple[int, ...]]:
    """Return the orders of the vertices that give the canonical form: one for each symmetry."""
    kinds = [sorted(row, reverse=True) for row in graph]
    orders: list[tuple[int, ...]] = [()]
    for _ in graph:
        scored = [
            (([graph[new][old] for old in order], kinds[new]), (*order, new))
            for order in orders
            for new in range(len(graph))
            if new not in order
        ]
        best = max(score for score, _ in scored)
        orders = [order for score, order in scored if score == best]
    return orders


def _diagram(graph: Adjacency) -> Diagram:
    vertices = range(len(graph))
    edges = {(a, b): graph[a][b] for a, b in itertools.combinations(vertices, 2) if graph[a][b]}
    orders = _best_orders(graph)
    symmetries = len(orders) * math.prod(map(math.factorial, edges.values()))
    orbits = {min(images): len(set(images)) for images in zip(*orders)}
    degrees = tuple(_block_degrees(graph, vertex) for vertex in vertices)
    return Diagram(Fraction(1, symmetries), edges, degrees, orbits)


def _block_degrees(graph: Adjacency, vertex: int) -> tuple[int, ...]:
    """The blocks at a vertex are the pieces into which the graph falls without it."""
    unseen, degrees = set(range(len(graph))) - {vertex}, []
    while unseen:
        piece = [unseen.pop()]
        for member in piece:
            reached = {other for other in unseen if graph[member][other]}
            unseen -= reached
            piece.extend(reached)
        degrees.append(sum(graph[vertex][member] for member in piece))
    return tuple(sorted(degrees))
