"""The permutohedral lattice of Adams, Baek and Davis (2010), made symmetric and hollow.

Each point spreads its row over the corners of its simplex. The corners are blurred along the
lattice's d + 1 directions, and read back. Only corners that some point touches exist, so the blurs
do not commute, and both orders are averaged. What a point sends to itself is taken out exactly.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from mfjax.arrays import added, einsum, fusion_barrier, scatter_sum, take, transposed
from mfjax.interactions.filters.base import Features, Filter, Rows, kernel
from mfjax.interactions.filters.hashing import HashTable, Keys
from mfjax.solve.scatter import scattered
from mfjax.tuning import LATTICE_GROWTH, SMALLEST_LATTICE

PROBES = 32  # points whose exact sums set the scale


class Permutohedral(Filter):
    """Vertex 0 stands for all those that do not exist, and holds 0."""

    corners: Int[Array, "n d+1"]
    shares: Float[Array, "n d+1"]
    neighbours: Int[Array, "d+1 vertices"]  # along each direction
    count: Int[Array, ""]  # of the vertices
    own: Float[Array, " n"]
    scale: Float[Array, ""]

    @classmethod
    def of(cls, features: Features) -> Self:
        fixed = lax.stop_gradient(features)
        origin, turns, shares = _simplices(fixed)
        corners, count, (neighbours, paths) = _vertices(origin, turns)
        own = _own_weights(corners, turns, shares, paths)
        unit = jnp.ones_like(own[0])
        raw = cls(fixed, transposed(corners), transposed(shares), neighbours, count, own, unit)
        return raw.replace(features=features, scale=raw._calibration())

    def _calibration(self) -> Float[Array, ""]:
        """How much of the blur is lost to missing vertices depends on the data."""
        size, d = self.features.shape
        probes = np.random.default_rng(0).integers(size, size=PROBES)
        exact = kernel(self.features[probes], self.features).sum(axis=1)
        found = self.sums(jnp.ones_like(self.own)[:, None])[probes, 0]
        # In case the probes stand alone, add one from a lattice with nothing missing.
        full = (4 * math.pi / 3) ** (d / 2) * math.sqrt(d + 1) / 2 ** (d + 1)
        return (jnp.sum(1 - 1 / exact) + 1) / (jnp.sum(found / exact) + 1 / full)

    def sums(self, rows: Rows) -> Rows:
        def through(size: int) -> Rows:
            values = scattered(size, self.corners, self.shares, rows)
            values = _blurred(values, self.neighbours[..., :size])
            ends = zip(self.shares.T, self.corners.T)
            read = added(share[:, None] * take(values, corner) for share, corner in ends)
            return self.scale * (read - self.own[:, None] * rows)

        return _with_room(self.count, self.neighbours.shape[-1], through)


def _with_room(count: Array, most: int, function: Callable[[int], PyTree]) -> PyTree:
    """Call `function` with a size that holds `count` vertices: an image has a few % of `most`."""
    sizes = [most]
    while sizes[0] >= LATTICE_GROWTH * SMALLEST_LATTICE:
        sizes.insert(0, sizes[0] // LATTICE_GROWTH)
    return lax.switch(jnp.sum(count > np.array(sizes)), [partial(function, s) for s in sizes])


def _simplices(features: Features) -> tuple[Array, Array, Array]:
    """Return each simplex's first corner, the turn of each direction on the way round it, and the
    point's barycentric coordinates. All are (d + 1, n).
    """
    d = features.shape[1]
    basis = np.triu(np.ones((d + 1, d))) - np.eye(d + 1, d, -1) * np.arange(1, d + 1)
    basis *= np.sqrt(2 / 3) / np.linalg.norm(basis, axis=0)
    point = einsum("ad,nd->an", basis.astype(features.dtype), features)
    origin = jnp.round(point)
    rest, earlier = fusion_barrier(point - origin), np.tri(d + 1, k=-1, dtype=bool)
    ranks = added(
        jnp.where(earlier[:, [j]], rest[j] >= rest, rest[j] > rest).astype(np.int32)
        for j in range(d + 1)
    )
    # The coordinates of a vertex add up to 0, so those that were rounded furthest give way.
    origin = origin.astype(np.int32)
    ranks = fusion_barrier(ranks + added(origin))
    carried = (ranks > d).astype(np.int32) - (ranks < 0)
    turns, rest = fusion_barrier((d - ranks + (d + 1) * carried, rest + carried))
    ordered = added(
        jnp.where(turns[j] == np.arange(d + 1)[:, None], rest[j], 0) for j in range(d + 1)
    )
    shares = jnp.diff(ordered, axis=0, prepend=ordered[-1:] - 1)
    return origin - carried, turns, shares


def _vertices(origin: Array, turns: Array) -> tuple[Array, Array, tuple[Array, Array]]:
    """Number the corners, and find their neighbours. Keys are linear in a vertex's coordinates."""
    sides, most = len(origin), origin.size + 1
    codes = np.random.default_rng(0).integers(2**32, size=(2, sides, 1), dtype=np.uint32) | 1
    steps = codes.sum(axis=1, keepdims=True, dtype=np.uint32) - sides * codes
    passed = np.arange(sides)[:, None]
    keys: Keys = added(
        sides * codes[:, [j]] * origin[j].astype(np.uint32)
        + jnp.where(turns[j] < passed, steps[:, [j]], 0)
        for j in range(sides)
    )
    table, places = HashTable.of(fusion_barrier(keys).reshape(2, -1))
    is_first = places == jnp.arange(len(places))
    numbers = jnp.cumsum(is_first, dtype=np.int32)

    def linked(size: int) -> tuple[Array, Array]:
        vertices = jnp.arange(size, dtype=np.int32)
        firsts = scatter_sum(is_first * jnp.arange(len(places), dtype=np.int32), numbers, size)
        found = table.find(table.keys[:, None, firsts] + steps)
        exists = (found >= 0) & (vertices > 0) & (vertices <= numbers[-1])
        ahead = jnp.where(exists, numbers[found], 0)
        paths = jnp.stack([_paths(ahead), _paths(_reversed(ahead))])
        return _widened(ahead, most), _widened(paths, most)

    count = numbers[-1] + 1
    return take(numbers, places).reshape(sides, -1), count, _with_room(count, most, linked)


def _widened(values: Int[Array, "_ vertices ..."], most: int) -> Int[Array, "_ most ..."]:
    margins = [(0, 0), (0, most - values.shape[1]), (0, 0)]
    return jnp.pad(fusion_barrier(values), margins[: values.ndim])


def _reversed(links: Int[Array, "d+1 vertices"]) -> Int[Array, "d+1 vertices"]:
    directions, vertices = jnp.indices(links.shape, np.int32, sparse=True)
    return jnp.zeros_like(links).at[directions, links].max((links > 0) * vertices)


def _own_weights(corners: Array, turns: Array, shares: Array, paths: Array) -> Array:
    """Add up the blur from each corner to each other, both ways round the simplex."""
    sides, own = len(corners), added(shares**2)
    (_, most, words), paths = paths.shape, paths.ravel()
    places = np.arange(sides, dtype=np.int32)[:, None]
    bits = fusion_barrier(
        added((turn == places) << (sides - 1 - j) for j, turn in enumerate(turns))
    )
    for (way, sign), first in product(enumerate((1, -1)), range(sides)):
        taken = jnp.zeros_like(bits[0])
        for length in range(1, sides + 1):
            taken += bits[(first + sign * (length - 1) - way) % sides]
            word = take(paths, (way * most + corners[first]) * words + (taken >> 5))
            weight = shares[first] * shares[(first + sign * length) % sides] / 2**length
            own += weight * (word >> (taken & 31) & 1)
    return own


def _paths(links: Int[Array, "d+1 vertices"]) -> Int[Array, "vertices words"]:
    """Set a bit for each set of directions that, taken in order, meets only vertices that exist."""
    paths = (jnp.arange(links.shape[1]) > 0).astype(np.int32)[:, None]
    for done, link in enumerate(links[::-1]):
        further = take(paths, link)
        paths = fusion_barrier(
            paths | further << 2**done if done < 5 else jnp.hstack([paths, further])
        )
    return paths


def _blurred(values: Array, neighbours: Array) -> Array:
    def along(links: tuple[Array, Array], values: Array) -> Array:
        return fusion_barrier(values + (take(values, links[0]) + take(values, links[1])) / 2)

    forwards = backwards = values
    both = list(zip(neighbours, _reversed(neighbours)))
    for first, last in zip(both, both[::-1]):
        forwards, backwards = along(first, forwards), along(last, backwards)
    return fusion_barrier((forwards + backwards) / 2)
