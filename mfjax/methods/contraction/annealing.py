"""Improve a tree by simulated annealing over rotations (Kalachev, Panteleev and Yung, 2021).

A rotation swaps a join's child with a child of its other child, which changes only two joins. Sets
of variables are bits, and each round tries many rotations that do not touch each other.
"""

from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int, UInt64

from mfjax.methods.contraction.tree import Tree
from mfjax.structure.base import extended

WARMEST, COLDEST = 0.9, 5.0  # β, on the base-2 logarithm of the two joins' cost
SHIFTS = 4096

Sets = UInt64[np.ndarray, "nodes words"]


def movable(tree: Tree) -> Bool[np.ndarray, " nodes"]:
    """Mark the joins from the first that make a table larger. Those below only absorb."""
    grows = tree.entries[tree.leaves :] > tree.entries[tree.children].max(axis=1)
    return tree.with_ancestors(np.append(np.zeros(tree.leaves, bool), grows))


def annealed(tree: Tree, rounds: int, entry_cost: float) -> Tree:
    """Rearrange the movable joins, to lower their terms + `entry_cost` × their entries."""
    joins = np.flatnonzero(movable(tree))
    nodes = np.append(joins, np.setdiff1d(tree.children[joins - tree.leaves], joins))
    number = np.full(len(tree.parent), -1)
    number[nodes] = np.arange(len(nodes))
    children, count = number[tree.children[joins - tree.leaves]], len(joins)
    sets, bits = _as_sets(tree, number)
    rng, parents, of = np.random.default_rng(rounds), np.arange(count), partial(sets.take, axis=0)

    def size(sets: Sets) -> Float[np.ndarray, "..."]:
        return np.exp2(np.minimum(np.bitwise_count(sets) @ bits, 400))

    terms, entries = size(of(children[:, 0]) | of(children[:, 1])), size(sets)
    best, coins = (np.inf, children), rng.integers(2, size=count + SHIFTS)
    for beta, shifts in zip(
        np.geomspace(WARMEST, COLDEST, rounds), rng.integers(SHIFTS, size=(rounds, 3)).tolist()
    ):
        # Each join is either the upper or the lower one of a rotation, and a leaf is neither.
        is_upper, side, inner = (coins[shift : shift + count] for shift in shifts)
        side = side ^ (children[parents, side] >= count)
        lower = children[parents, side]
        (upper,) = np.nonzero(is_upper > extended(is_upper, 1).take(lower, mode="clip"))
        lower, side, inner = lower[upper], side[upper], inner[upper]
        sinks, rises = children[upper, 1 - side], children[lower, inner]
        below, above = of(sinks) | of(children[lower, 1 - inner]), of(rises)
        kept = below & (above | of(upper))
        new = size(np.stack([below, kept | above, kept]))
        old = terms[lower] + terms[upper] + entry_cost * entries[lower]
        ratio = (new[0] + new[1] + entry_cost * new[2]) / old
        (taken,) = np.nonzero(beta * np.log2(ratio) <= rng.standard_exponential(len(ratio)))
        upper, lower = upper[taken], lower[taken]
        children[upper, 1 - side[taken]], children[lower, inner[taken]] = rises[taken], sinks[taken]
        terms[lower], terms[upper], entries[lower] = new[:, taken]
        sets[lower] = kept[taken]
        if (total := terms.sum() + entry_cost * entries[:count].sum()) < best[0]:
            best = total, children.copy()

    all_children = tree.children.copy()
    all_children[joins - tree.leaves] = nodes[best[1]]
    return Tree(tree.network, all_children)


def _as_sets(tree: Tree, number: Int[np.ndarray, " nodes"]) -> tuple[Sets, np.ndarray]:
    """Each word holds variables with one number of states, whose logarithm is also returned."""
    used = number[tree.kept.node] >= 0
    variables, which = np.unique(tree.kept.variable[used], return_inverse=True)
    place = np.zeros(len(variables), np.int64)
    bits: list[float] = []
    for states in np.unique(counts := tree.network.counts[variables]):
        alike = np.flatnonzero(counts == states)
        place[alike] = 64 * len(bits) + np.arange(len(alike))
        bits += [np.log2(states)] * -(-len(alike) // 64)
    sets = np.zeros((number.max() + 1, len(bits)), np.uint64)
    word, bit = np.divmod(place[which], 64)
    np.bitwise_or.at(sets, (number[tree.kept.node[used]], word), 1 << bit.astype(np.uint64))
    return sets, np.array(bits)
