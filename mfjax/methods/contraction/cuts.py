"""Make a tree fit by giving variables copies, each of which only a part of the tree sees.

A variable's paths from its tables form a subtree. To cut an unbranched stretch of that takes the
variable out of every table on the stretch, and leaves it a copy on each side.
"""

import math
from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy.sparse import coo_array, csgraph

from mfjax.errors import TooLargeError
from mfjax.methods.contraction.plan import Plan, first_ordering, planned, whole_plan
from mfjax.methods.contraction.tree import Tree
from mfjax.structure.base import extended, ragged
from mfjax.structure.tensors import TensorNetwork
from mfjax.structure.wiring import Wiring

MAX_AXES = 2**23  # of all the tables of the uncut tree
FINE_BITS = 16  # of excess, under which the tree is cut one bit at a time


class Copies:
    """The copies of the variables that were cut. Each is read and written in one of its tables."""

    def __init__(self, whole: TensorNetwork, cut: TensorNetwork) -> None:
        sizes = np.bincount(whole.owner[1:], minlength=len(whole.starts))
        axes = np.lexsort((sizes[whole.table], cut.variable))
        axes = axes[np.diff(cut.variable[axes], prepend=-1) > 0]
        axes = axes[np.bincount(whole.variable[axes])[whole.variable[axes]] > 1]
        self.variables, self.owner = np.unique(whole.variable[axes], return_inverse=True)
        self.shape = len(axes), int(whole.counts[self.variables].max(initial=1))

        hosts, (copy, entry) = whole.table[axes], ragged(sizes[whole.table[axes]])
        first = 1 + np.cumsum(sizes) - sizes
        places = np.argsort(whole.owner, kind="stable")[first[hosts][copy] + entry]
        states = (places - whole.starts[hosts][copy]) // whole.stride[axes][copy]
        # For each entry of a host: where it lies in the buffer, and among the messages.
        self.places = places.astype(np.int32)
        self.cells = copy * self.shape[1] + states % whole.counts[whole.variable[axes]][copy]


@lru_cache(8)
def cut_plan(wiring: Wiring, max_entries: int, search: float, work: float) -> tuple[Plan, Copies]:
    """Cut until no join makes over `max_entries`; and further, until a step takes only `work`."""
    network, ordering = first_ordering(wiring, frozenset())
    if (axes := ordering.bits.sum() * len(network.starts) / wiring.size) > MAX_AXES:
        raise TooLargeError(
            f"EdgeDeletion would plan tables with {axes:,.0f} axes in all, and stops at "
            f"{MAX_AXES:,}. Use Bethe()."
        )
    plan = whole_plan(wiring, frozenset(), False, search)
    tree, goal = plan.tree if plan else Tree.of(network, ordering), math.log2(max_entries) + 1e-9
    allowed = search  # for a tree that is not cut, and so is summed only once
    while (peak := _bits(tree).max()) > 0:
        if peak <= goal and planned(tree, False).work <= allowed:
            break
        allowed = work
        excess = peak - min(goal, math.log2(work))
        tree = _cut(tree, max(0, peak - (excess / 3 if excess > FINE_BITS else 1 - 1e-6)), excess)
    return planned(tree, False), Copies(network, tree.network)


def _bits(tree: Tree) -> Float[np.ndarray, " nodes"]:
    """Return the base-2 logarithm of each join's entries, and 0 for a leaf, which cannot shrink."""
    node, variable = tree.kept
    return np.bincount(node, tree.network.bits[variable] * (node >= tree.leaves), len(tree.parent))


def _cut(tree: Tree, most: float, excess: float) -> Tree:
    """Cut the stretches that save the most entries, until no join has over `most` bits."""
    (node, variable), network, bits = tree.kept, tree.network, _bits(tree)
    keys = node.astype(np.int64) * len(network.counts) + variable
    order = np.argsort(keys)
    node, variable, keys = node[order], variable[order], keys[order]

    def axis(node: np.ndarray, variable: np.ndarray) -> Int[np.ndarray, " axes"]:
        wanted = node.astype(np.int64) * len(network.counts) + variable
        found = np.searchsorted(keys, wanted)
        return np.where(extended(keys, -1)[found] == wanted, found, -1)

    parent = tree.parent[node]
    sibling = tree.children[parent - tree.leaves].sum(axis=1) - node
    links = np.stack([axis(parent, variable), axis(sibling, variable)])
    stretch = _components(links, (links >= 0) & (links[::-1] < 0))

    shares = np.exp2((bits - bits.max()) / max(1, excess / FINE_BITS))
    savings = np.bincount(stretch, shares[node] * (1 - 1 / network.counts[variable]))
    members, ends = np.argsort(stretch, kind="stable"), np.cumsum([0, *np.bincount(stretch)])
    is_cut, sizes = np.zeros(len(savings), bool), network.bits[variable]
    candidates = np.unique(stretch[bits[node] > most])
    for chosen in candidates[np.argsort(-savings[candidates], kind="stable")].tolist():
        own = members[ends[chosen] : ends[chosen + 1]]
        if bits[node[own]].max() > most + 1e-9:
            bits[node[own]] -= sizes[own]
            is_cut[chosen] = True

    whole = extended(~is_cut[stretch], False)
    parts = _components(links, whole[links] & whole[:-1])[axis(network.table, network.variable)]
    _, first, copy = np.unique(parts, return_index=True, return_inverse=True)
    counts = network.counts[network.variable[first]]
    return Tree(network._replace(counts=counts, variable=copy.astype(np.int32)), tree.children)


def _components(links: Int[np.ndarray, "2 axes"], used: Bool[np.ndarray, "2 axes"]) -> np.ndarray:
    pairs, count = (np.nonzero(used)[1], links[used]), links.shape[1]
    graph = coo_array((np.ones(used.sum(), bool), pairs), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]
