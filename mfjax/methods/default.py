"""The default method, chosen from a model's structure and the size of its batch.

Costs are in the unit of `Exact`, an enumerated state, and were measured on a CPU.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from mfjax.methods.adaptive_tap import AdaptiveTAP
from mfjax.methods.base import Method
from mfjax.methods.bethe import Bethe
from mfjax.methods.exact.method import Exact
from mfjax.methods.mixtures.clamped import Clamped
from mfjax.methods.mixtures.phases import Phases
from mfjax.methods.mixtures.starts import phase_count
from mfjax.methods.plefka.method import TAP
from mfjax.models.base import Outline
from mfjax.models.problem import Evidence
from mfjax.solve.memory import device_bytes
from mfjax.tuning import (
    EXACT_BUDGET,
    INVERSE_WORK,
    LONG_BUDGET,
    MESSAGE_WORK,
    SHORT_BUDGET,
    SPIN_WORK,
)
from mfjax.variables.spins import Spins

MAX_CLAMPED = 500  # variables, past which clamping a few changes little

Option = tuple[Method, float, float]  # with its cost for one member, and what the batch may cost


def default_method(outline: Outline, evidence: Evidence, solves: float) -> Method:
    """Return the most accurate method that can afford to make this many `solves`."""
    return _choose(outline, Exact().specialised(outline, evidence), solves)


@lru_cache(64)
def _choose(outline: Outline, exact: Exact, solves: float) -> Method:
    options = list(_approximations(outline))
    plain, plain_cost, _ = options[-1]
    # Approximations are far less dependable on sparse models, so exactness is worth more.
    allowed = SHORT_BUDGET if outline.couplings.is_dense or solves > 64 else EXACT_BUDGET
    if is_affordable(
        exact, outline, min(EXACT_BUDGET, max(allowed / max(solves, 1), 2 * plain_cost))
    ):
        return Exact()
    for method, cost, budget in options:
        if cost * solves <= budget or (budget == LONG_BUDGET and solves <= 1):
            return method
    return plain


def exact_if_affordable(exact: Exact, outline: Outline, evidence: Evidence) -> Exact | None:
    """Choose for draws and modes, by what one member costs."""
    work = SHORT_BUDGET if outline.couplings.IS_COMPLETE else EXACT_BUDGET
    return exact if is_affordable(exact.specialised(outline, evidence), outline, work) else None


def is_affordable(exact: Exact, outline: Outline, work: float) -> bool:
    # The memory must do in float64 too, with room.
    return exact.fits(outline, work) and 16 * exact.entries(outline) <= device_bytes()


def _approximations(outline: Outline) -> Iterator[Option]:
    """Yield them from the most accurate to the plainest."""
    couplings, counts = outline.couplings, outline.variables.state_counts
    n, runs, messages = outline.size, 1 + phase_count(outline), couplings.message_count
    best: Method = Bethe()
    cost = MESSAGE_WORK * messages + 10 * couplings.message_entries
    if not couplings.HAS_MEAN_FIELD or couplings.is_forest:
        yield best, cost, math.inf
        return
    if couplings.is_dense and isinstance(outline.variables, Spins):
        best, cost = AdaptiveTAP(), INVERSE_WORK[0] * n**2 + INVERSE_WORK[1] * n**3
    if len(np.setdiff1d(counts, [1])) > 1:  # the states have no symmetry to break
        yield best, cost, math.inf
        return
    # Wide factors are often constraints, under which some clamped model will not converge.
    for count in (4, 2) if n <= MAX_CLAMPED and couplings.arity <= 2 else ():
        if (branches := Clamped(best, count).runs(outline)) <= 16:
            yield Clamped(Phases(best), count), branches * runs * cost, SHORT_BUDGET
    if couplings.is_dense:
        yield Phases(best), runs * cost, 4 * SHORT_BUDGET
        best = TAP()
        cost = SPIN_WORK * int(counts.sum()) // 2 + 2 * messages + couplings.series_entries(2)
    yield Phases(best), runs * cost, LONG_BUDGET
    yield best, cost, math.inf
