"""Choose the tree, the joins that are matrix products, and the variables to slice.

A plan depends on the structure alone, and its search on no clock, so it is the same everywhere.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from mfjax.methods.contraction.annealing import annealed, movable
from mfjax.methods.contraction.ordering import Ordering, find_ordering
from mfjax.methods.contraction.tree import Tree
from mfjax.structure.tensors import TensorNetwork
from mfjax.structure.wiring import Wiring
from mfjax.tuning import (
    ENTRY_WORK,
    MAX_PLUS_WORK,
    PRODUCT_WORK,
    ROTATION_WORK,
    ROUND_WORK,
    TERM_WORK,
    UNROLLING_WORK,
)

HOPELESS = 2**50  # terms, from which no search brings a tree within reach
MAX_UNROLLED = 128  # joins that are compiled one by one
SLICE_ENTRIES = 2**26  # that the large joins may hold at once

# The rounds of each annealing, and by how much it and the later ones may yet lower the work.
SEARCHES = (2500, 2**13), (10_000, 2**4), (40_000, 2**2), (120_000, 2**1)


class Plan(NamedTuple):
    tree: Tree
    large: Bool[np.ndarray, " nodes"]  # with all their ancestors
    sliced: tuple[int, ...]  # the tree is summed once for each joint state of these
    work: float
    promise: float  # the work if any number of joins could be large, which guides the search

    @property
    def entries(self) -> int:
        """Estimate the numbers that are held at once."""
        small = self.tree.terms[~self.large].sum() + len(self.tree.network.owner)
        return int(2 * small + 1.5 * self.tree.entries[self.large].sum())


def find_plan(wiring: Wiring, observed: frozenset[int], maximise: bool, most: float) -> Plan | None:
    best = whole_plan(wiring, observed, maximise, most)
    return _sliced(best, maximise) if best and best.work <= most else best


def whole_plan(
    wiring: Wiring, observed: frozenset[int], maximise: bool, most: float
) -> Plan | None:
    """Search for as long as that may pay, and while the work may still come down to `most`."""
    if (plan := _searched(wiring, observed, maximise, 0)) is None:
        return None
    best, gain = plan, math.inf
    for stage, (rounds, hope) in enumerate(SEARCHES, 1):
        worth = min(most, best.work * (4 if gain > 1.3 else 1))
        if plan.promise > hope * most or rounds * ROUND_WORK > worth:
            break
        joins = movable(plan.tree).sum()
        if not joins or rounds * (ROUND_WORK + ROTATION_WORK * joins * (1 + joins / 1000)) > worth:
            break
        old, plan = plan, _searched(wiring, observed, maximise, stage)
        assert plan is not None
        best, gain = min(best, plan, key=lambda plan: plan.work), old.promise / plan.promise
    return best


@lru_cache(8)
def first_ordering(wiring: Wiring, observed: frozenset[int]) -> tuple[TensorNetwork, Ordering]:
    network = TensorNetwork.of(wiring).without(observed)
    return network, find_ordering(network, HOPELESS)


@lru_cache(16)
def _searched(wiring: Wiring, observed: frozenset[int], maximise: bool, stage: int) -> Plan | None:
    if not stage:
        network, ordering = first_ordering(wiring, observed)
        return planned(Tree.of(network, ordering), maximise) if ordering.terms <= HOPELESS else None
    plan = _searched(wiring, observed, maximise, stage - 1)
    assert plan is not None
    tree = annealed(plan.tree, SEARCHES[stage - 1][0], ENTRY_WORK / _term_work(maximise))
    return min(plan, planned(tree, maximise), key=lambda plan: plan.promise)


def planned(tree: Tree, maximise: bool, sliced: tuple[int, ...] = ()) -> Plan:
    """Take the joins above some size for large: the size that costs least, with compilation."""
    slices = math.prod(tree.network.counts[list(sliced)].tolist())
    as_large = ENTRY_WORK * tree.entries + _term_work(maximise) * tree.terms
    promise = float(np.minimum(TERM_WORK * tree.terms, as_large + UNROLLING_WORK).sum())

    def plan_with(large: Bool[np.ndarray, " nodes"]) -> Plan:
        work = TERM_WORK * tree.terms[~large].sum() + as_large[large].sum()
        return Plan(tree, large, sliced, slices * float(work), promise)

    marks = (tree.terms > 2**bits for bits in range(14, 26))
    closed = [tree.with_ancestors(large) for large in marks if 0 < large.sum() <= MAX_UNROLLED]
    options = [np.zeros(len(tree.parent), bool), *(c for c in closed if c.sum() <= MAX_UNROLLED)]
    return min(map(plan_with, options), key=lambda p: p.work + UNROLLING_WORK * p.large.sum())


def _sliced(plan: Plan, maximise: bool) -> Plan:
    """Fix the variable that the most entries depend on, until the rest fit."""
    while (total := plan.tree.entries[plan.large].sum()) > SLICE_ENTRIES:
        tree, (nodes, variables) = plan.tree, plan.tree.kept
        shares = np.bincount(variables, tree.entries[nodes] * plan.large[nodes]) / total
        if shares.max() < 0.1:
            break
        network = tree.network.without([variable := int(shares.argmax())])
        plan = planned(Tree(network, tree.children), maximise, (*plan.sliced, variable))
    return plan


def _term_work(maximise: bool) -> float:
    return MAX_PLUS_WORK if maximise else PRODUCT_WORK
