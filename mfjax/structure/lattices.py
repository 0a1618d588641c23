"""Graphs whose edges join sites a few fixed distances apart, as lattices and chains do."""

import math
import numbers
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mfjax.solve.memory import require_memory

MAX_OFFSETS = 16


def grid_edges(*shape: int, periodic: bool = False) -> Int[np.ndarray, "e 2"]:
    """List the edges of a lattice whose sites are numbered row by row.

    Args:
        *shape: The number of sites along each axis.
        periodic: Whether each axis of three sites or more also joins its last site to its first.

    Returns:
        The pairs (i, j), as (E, 2), where j is one step further along. Those along the last axis
        come first, in the order of i.

    Examples:
        >>> import mfjax as mf
        >>> mf.grid_edges(2, 2).tolist()
        [[0, 1], [2, 3], [0, 2], [1, 3]]
    """
    if not shape or not all(isinstance(n, numbers.Integral) and n > 0 for n in shape):
        raise ValueError(f"Expected lengths from 1 up, not {shape}. Call grid_edges(3, 4).")
    size = math.prod(map(int, shape))
    require_memory(16 * len(shape) * size, f"A lattice of {size:,} sites", "Use fewer.", host=True)
    sites, edges = np.arange(size, dtype=np.int32).reshape(shape), []
    for axis, length in reversed(list(enumerate(shape))):
        starts = np.arange(length if periodic and length > 2 else length - 1)
        ends = [sites.take(places, axis, mode="wrap").ravel() for places in (starts, starts + 1)]
        edges.append(np.stack(ends, axis=1))
    return np.concatenate(edges)


class Diagonals(NamedTuple):
    """For each offset j - i, a place for an edge at every site i."""

    offsets: tuple[int, ...]
    edges: Int[np.ndarray, "offsets n"]  # the edge in each place, or the one past the last
    places: Int[np.ndarray, " e"]

    @classmethod
    def of(cls, edges: Int[np.ndarray, "e 2"], size: int) -> "Diagonals | None":
        offsets, which = np.unique(edges[:, 1] - edges[:, 0], return_inverse=True)
        if not 0 < len(offsets) <= min(MAX_OFFSETS, 3 * len(edges) / size):
            return None
        places = (which * size + edges[:, 0]).astype(np.int32)
        held = np.full(len(offsets) * size, len(edges), np.int32)
        held[places] = np.arange(len(edges))
        return cls(tuple(offsets.tolist()), held.reshape(-1, size), places)

    @property
    def is_chain(self) -> bool:
        return self.offsets == (1,)
