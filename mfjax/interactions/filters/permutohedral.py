"""The permutohedral lattice of Adams, Baek and Davis (2010), made symmetric and hollow.

Each point spreads its row over the corners of its simplex. The corners are blurred along the
lattice's d + 1 directions, and read back. Only corners that some point touches exist, so the blurs
do not commute, and both orders are averaged. What a point sends to itself is taken out exactly.
"""

from collections.abc import Callable
from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from mfjax.arrays import einsum, fusion_barrier, scatter_sum, take, varying_alike
from mfjax.interactions.filters.base import Features, Filter, Rows, kernel
from mfjax.interactions.filters.hashing import HashTable, Keys
from mfjax.tuning import LATTICE_GROWTH, MAX_SPLATTED, SMALLEST_LATTICE

PROBES = 32  # points whose exact sums set the scale


class Permutohedral(Filter):
    """Vertex 0 stands for all those that do not exist, and holds 0."""

    corners: Int[Array, "d+1 n"]
    shares: Float[Array, "d+1 n"]
    neighbours: Int[Array, "d+1 2 vertices"]  # forwards and back along each direction
    count: Int[Array, ""]  # of the vertices
    own: Float[Array, " n"]
    scale: Float[Array, ""]

    @classmethod
    def of(cls, features: Features) -> Self:
        fixed = lax.stop_gradient(features)
        origin, turns, shares = _simplices(fixed)
        corners, neighbours, count = _vertices(origin, turns)
        own = _own_weights(corners, turns, shares, neighbours)
        raw = cls(fixed, corners, shares, neighbours, count, own, jnp.ones_like(own[0]))
        # How much of the blur is lost to missing vertices depends on the data.
        probes = np.random.default_rng(0).integers(len(fixed), size=PROBES)
        exact = kernel(fixed[probes], fixed).sum(axis=1)
        found = jnp.sum(raw.sums(jnp.ones_like(fixed[:, :1]))[probes, 0] / exact)
        # One more point, as on a lattice with nothing missing, for when the probes stand alone.
        d = fixed.shape[1]
        full = float((4 * np.pi / 3) ** (d / 2) * np.sqrt(d + 1) / 2 ** (d + 1))
        return raw.replace(
            features=features, scale=(jnp.sum(1 - 1 / exact) + 1) / (found + 1 / full)
        )

    def sums(self, rows: Rows) -> Rows:
        def through(size: int) -> Rows:
            values = lax.platform_dependent(
                self.corners,
                self.shares,
                rows,
                cpu=partial(_splat_in_turn, size),
                default=partial(_splat, size),
            )
            values = _blurred(values, self.neighbours[..., :size])
            read = sum(s[:, None] * take(values, c) for s, c in zip(self.shares, self.corners))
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
    ranks = sum(
        jnp.where(earlier[:, [j]], rest[j] >= rest, rest[j] > rest).astype(np.int32)
        for j in range(d + 1)
    )
    # The coordinates of a vertex add up to 0, so those that were rounded furthest give way.
    origin = origin.astype(np.int32)
    carried, ranks = jnp.divmod(ranks + origin.sum(axis=0, dtype=np.int32), d + 1)
    turns, rest = fusion_barrier(d - ranks), rest + carried.astype(rest.dtype)
    ordered = sum(
        jnp.where(turns[j] == np.arange(d + 1)[:, None], rest[j], 0) for j in range(d + 1)
    )
    shares = jnp.diff(ordered, axis=0, prepend=ordered[-1:] - 1)
    return origin - carried, turns, shares


def _vertices(origin: Array, turns: Array) -> tuple[Array, Array, Array]:
    """Number the corners, and find their neighbours. Keys are linear in a vertex's coordinates."""
    sides, most = len(origin), origin.size + 1
    codes = np.random.default_rng(0).integers(2**32, size=(2, sides, 1), dtype=np.uint32) | 1
    steps = codes.sum(axis=1, keepdims=True, dtype=np.uint32) - sides * codes
    passed = np.arange(sides)[:, None]
    keys: Keys = sum(
        sides * codes[:, [j]] * origin[j].astype(np.uint32)
        + jnp.where(turns[j] < passed, steps[:, [j]], 0)
        for j in range(sides)
    )
    table, places = HashTable.of(fusion_barrier(keys.mT.reshape(2, -1)))
    is_first = places == jnp.arange(len(places))
    numbers = jnp.cumsum(is_first, dtype=np.int32)

    def linked(size: int) -> Array:
        vertices = jnp.arange(size, dtype=np.int32)
        firsts = scatter_sum(is_first * jnp.arange(len(places), dtype=np.int32), numbers, size)
        found = table.find(table.keys[:, None, firsts] + steps)
        exists = (found >= 0) & (vertices > 0) & (vertices <= numbers[-1])
        ahead = jnp.where(exists, numbers[found], 0)
        behind = jnp.zeros_like(ahead).at[passed, ahead].max(exists * vertices)
        return jnp.pad(jnp.stack([ahead, behind], axis=1), ((0, 0), (0, 0), (0, most - size)))

    count = numbers[-1] + 1
    return take(numbers, places).reshape(-1, sides).T, _with_room(count, most, linked), count


def _own_weights(corners: Array, turns: Array, shares: Array, neighbours: Array) -> Array:
    """Follow the blur from each corner to each other, both ways round the simplex."""
    sides = len(corners)
    lead = turns[:, None] - np.arange(sides, dtype=np.int32)[:, None]

    def add_paths(own: Array, length: Array) -> tuple[Array, None]:
        for way, sign in enumerate((1, -1)):
            ends = corners
            for links, wait in zip(neighbours[:, way], (sign * lead - way) % sides):
                ends = jnp.where(wait < length, take(links, ends), ends)
            weights = jnp.where(ends > 0, shares * jnp.roll(shares, -sign * length, axis=0), 0)
            own += jnp.ldexp(sum(fusion_barrier(weights)), -length)
        return own, None

    return lax.scan(add_paths, sum(shares**2), np.arange(1, sides + 1, dtype=np.int32))[0]


def _splat(size: int, corners: Array, shares: Array, rows: Rows) -> Float[Array, "vertices k"]:
    return scatter_sum(shares[..., None] * rows, corners, size)


def _splat_in_turn(size: int, corners: Array, shares: Array, rows: Rows) -> Array:
    """The CPU compiles a loop over short rows as one function, five times faster than a scatter."""
    if rows.shape[1] > MAX_SPLATTED:
        parts = jnp.split(rows, np.arange(MAX_SPLATTED, rows.shape[1], MAX_SPLATTED), axis=1)
        return jnp.hstack([_splat_in_turn(size, corners, shares, part) for part in parts])
    at = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def add(number: Array, values: Array) -> Array:
        corner, row = at(ends, number), at(rows, lax.div(number, np.int32(len(corners))))
        row = at(values, corner) + at(weights, number) * row
        return lax.dynamic_update_index_in_dim(values, row, corner, 0, allow_negative_indices=False)

    ends, weights = corners.T.ravel(), shares.T.ravel()
    values = varying_alike((jnp.zeros((size, rows.shape[1]), rows.dtype), rows, ends))[0]
    return lax.fori_loop(np.int32(0), np.int32(len(ends)), add, values)


def _blurred(values: Array, neighbours: Array) -> Array:
    def along(links: Array, values: Array) -> Array:
        return fusion_barrier(values + (take(values, links[0]) + take(values, links[1])) / 2)

    forwards = backwards = values
    for first, last in zip(neighbours, neighbours[::-1]):
        forwards, backwards = along(first, forwards), along(last, backwards)
    return fusion_barrier((forwards + backwards) / 2)
