"""Enumerate the states of spins."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mfjax.arrays import einsum, finite_part, inner, matmul, take
from mfjax.interactions.base import ExactEngine
from mfjax.interactions.system import System
from mfjax.solve.blocks import Block, ExactAnswer, Tally, choose_in_blocks, spin_states, sum_blocks
from mfjax.solve.choice import Choice, Chooser
from mfjax.tuning import BLOCK_ENTRIES

BLOCK_SPINS = BLOCK_ENTRIES.bit_length() - 1  # the states of the others are scanned
MAX_MARGINAL = 12  # spins in a term, past which no table is made of its joint states


def engine(size: int) -> ExactEngine:
    return ExactEngine(size, 4 * 2 ** min(size, BLOCK_SPINS), solve, choose)


def solve(system: System) -> ExactAnswer:
    narrow = system.couplings.arity <= MAX_MARGINAL
    scopes = (
        np.arange(len(system.h))[:, None],
        *map(np.asarray, system.couplings.scopes if narrow else ()),
    )
    log_z, energy, (marginals, *joints) = sum_blocks(*_blocks(system, scopes))
    stacks = [joint.reshape(len(s), *[2] * s.shape[1]) for joint, s in zip(joints, scopes[1:])]
    if narrow:  # which saves a pass over all the states
        tables = system.variables.log_table(system.h), *system.couplings.log_tables()
        energy = sum(
            map(inner, (marginals, *stacks), map(finite_part, tables)), jnp.zeros_like(log_z)
        )
    return ExactAnswer(
        log_z, energy, marginals, system.couplings.arranged(marginals, stacks) if narrow else None
    )


def choose(system: System, chooser: Chooser) -> Choice:
    total, chosen = choose_in_blocks(*_blocks(system, ()), chooser)
    n, (number, place) = len(system.h), chosen.T
    split, rows = _block_shape(n)
    codes = (place // rows, split), (number * rows + place % rows, n - split)
    return Choice(total, jnp.hstack([spin_states(*half, np.dtype("int32")) > 0 for half in codes]))


def _block_shape(size: int) -> tuple[int, int]:
    """Return the spins on the left, and how many states of the others a block has."""
    inside = min(size, BLOCK_SPINS)
    return inside // 2, 2 ** (inside - inside // 2)


def _blocks(system: System, scopes: tuple[np.ndarray, ...]) -> tuple[Block, int]:
    """Split the spins in two, so that a block of states is a matrix and costs a product."""
    n, dtype, evidence = len(system.h), system.h.dtype, system.variables.evidence  # type: ignore[attr-defined]
    split, rows = _block_shape(n)

    def own_energy(spins: Array, part: slice) -> Array:
        energy = einsum("si,i->s", spins, system.h[part])
        if evidence is None:
            return energy
        return jnp.where((spins == -evidence[part]).any(axis=1), -jnp.inf, energy)

    def block(number: Array) -> tuple[Array, Tally]:
        codes = jnp.arange(2**split, dtype="int32"), number * rows + jnp.arange(rows, dtype="int32")
        left, right = spin_states(codes[0], split, dtype), spin_states(codes[1], n - split, dtype)
        energy = system.couplings.cross_energy(left, right)
        energy += own_energy(left, slice(split))[:, None] + own_energy(right, slice(split, None))
        return energy, lambda weights: _tally(scopes, split, *codes, weights)

    return block, 2 ** (n - split) // rows


def _tally(
    scopes: tuple[Int[np.ndarray, "t k"], ...],
    split: int,
    left: Int[Array, " a"],
    right: Int[Array, " b"],
    weights: Float[Array, "a b"],
) -> list[Float[Array, "t joint"]]:
    """Add up the weights of the states that agree with each joint state of each scope."""
    cells = []  # which bits of a state's code must have which values
    for sets in scopes:
        bits, ups = 1 << sets.astype(np.int64), np.indices((2,) * sets.shape[1])
        values = bits @ ups.reshape(sets.shape[1], -1)
        cells.append(np.stack(np.broadcast_arrays(values[:, -1:], values), axis=-1))
    flat = np.concatenate([cell.reshape(-1, 2) for cell in cells])
    halves = flat % 2**split, flat >> split
    kinds = (halves[0][:, 0] > 0) + 2 * (halves[1][:, 0] > 0)  # on the left, the right, or both

    def agreeing(codes: Array, wanted: np.ndarray) -> Float[Array, "states cells"]:
        masks, values = wanted.T.astype(np.int32)
        return (codes[:, None] & masks == values).astype(weights.dtype)

    (lefts, row), (rights, column) = (
        np.unique(half[kinds == 3], axis=0, return_inverse=True) for half in halves
    )
    across = einsum("ai,ab,bj->ij", agreeing(left, lefts), weights, agreeing(right, rights))
    sums = [
        matmul(weights.sum(axis=1), agreeing(left, halves[0][kinds == 1])),
        matmul(weights.sum(axis=0), agreeing(right, halves[1][kinds == 2])),
        take(across.ravel(), row.ravel() * len(rights) + column.ravel()),
    ]
    places = np.argsort(np.argsort(kinds, kind="stable"))
    parts = np.split(places, np.cumsum([cell[..., 0].size for cell in cells])[:-1])
    return [take(jnp.concatenate(sums), p.reshape(c.shape[:2])) for p, c in zip(parts, cells)]
