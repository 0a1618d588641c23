"""The order of a sweep over a sparse model: blocks of variables of one colour, and their ends.

An end is where a factor meets a variable. A block takes as many tiles of ends as its busiest
variable needs, so that one program does all, and no variable is looked at out of its turn.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from mfjax.structure.base import ragged
from mfjax.tuning import SWEEP_TILE_COST

WIDTHS, DEPTHS = (1, 4, 16, 32, 64, 128, 256), (2, 4, 6, 8, 12, 16, 24, 32, 64)


class Blocking(NamedTuple):
    """Past the last variable and the last end stands one that fills the gaps."""

    variables: Int[np.ndarray, " places"]
    places: Int[np.ndarray, " n"]
    ends: Int[np.ndarray, "tiles depth width"]
    first: Int[np.ndarray, " tiles"]  # the first place of the tile's block
    is_last: Bool[np.ndarray, " tiles"]  # of its block

    @classmethod
    def of(cls, colours: Int[np.ndarray, " n"], owners: Int[np.ndarray, " ends"]) -> Self:
        degrees, sizes = np.bincount(owners, minlength=len(colours)), np.bincount(colours)
        order, (colour, rank) = np.lexsort((-degrees, colours)), ragged(sizes)
        largest = int(sizes.max())  # which a width should divide

        def tiles(width: int, depth: int) -> Int[np.ndarray, " blocks"]:
            return np.maximum(1, -(-degrees[order[rank % width == 0]] // depth))

        _, width, depth = min(
            (tiles(width, depth).sum() * (width * (depth + 4) + SWEEP_TILE_COST), width, depth)
            for width in {-(-largest // -(-largest // most)) for most in WIDTHS}
            for depth in DEPTHS
        )
        padded, counts = sizes + -sizes % width, tiles(width, depth)
        places = np.empty(len(colours), np.int32)
        places[order] = (np.cumsum(padded) - padded)[colour] + rank
        variables = np.full(padded.sum(), len(colours), np.int32)
        variables[places] = np.arange(len(colours))

        owner, slot = ragged(degrees)
        (block, column), (turn, row) = np.divmod(places[owner], width), np.divmod(slot, depth)
        ends = np.full((counts.sum(), depth, width), len(owners), np.int32)
        ends[(np.cumsum(counts) - counts)[block] + turn, row, column] = owners.argsort(stable=True)
        block, turn = ragged(counts)
        return cls(variables, places, ends, block * width, turn == counts[block] - 1)
