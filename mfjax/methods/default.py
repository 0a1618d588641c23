"""The default method, chosen from a model's structure and the size of its batch.

Costs are in the unit of `Exact`, an enumerated state, and were measured on a CPU.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from mfjax.methods.adaptive_tap import AdaptiveTAP
from mfjax.methods.base import Method
from mfjax.methods.bethe.method import Bethe
from mfjax.methods.exact.method import Exact
from mfjax.methods.mixtures.clamped import Clamped
from mfjax.methods.mixtures.phases import Phases
from mfjax.methods.mixtures.starts import phase_count
from mfjax.methods.plefka.method import TAP
from mfjax.models.base import Model, Outline
from mfjax.models.ising import Ising
from mfjax.models.matchings import Matchings
from mfjax.models.potts import Potts
from mfjax.models.rbm import RBM
from mfjax.models.sparse_ising import SparseIsing
from mfjax.solve.memory import device_bytes

# What a whole batch may cost: a second or two for finer answers, and ten against wrong ones.
SHORT, LONG = 2**29, 2**32
MOST_PLANNED = 20_000  # variables, past which planning an elimination is itself not cheap
MOST_CLAMPED = 500  # variables, past which clamping a few changes little
WIDEST_FACTOR = 12

Option = tuple[Method, float, float]  # with its cost for one member, and what the batch may cost


def default_method(model: Model, evidence: Any, solves: float) -> Method:
    """Return the most accurate method that can afford to make this many `solves`."""
    exact = Exact().adapted(model, evidence) if model.size <= MOST_PLANNED else None
    return _choose(model.outline, exact, solves)


@lru_cache(64)
def _choose(outline: Outline, exact: Exact | None, solves: float) -> Method:
    model = outline.model()
    options = list(_approximations(model))
    plain, plain_cost, _ = options[-1]
    if exact is not None:
        work = 2 ** min(exact.log2_work(model), 1000)
        # Approximations are far less dependable on sparse models, so exactness is worth more.
        allowed = SHORT if _is_dense(model) or solves > 64 else LONG
        cheap = work <= LONG and (work * solves <= allowed or work <= 2 * plain_cost)
        if cheap and 4 * exact.workspace(model) <= device_bytes():  # in float64 too, with room
            return exact
    for method, cost, budget in options:
        if cost * solves <= budget or (budget == LONG and solves <= 1):
            return method
    return plain


def _approximations(model: Model) -> Iterator[Option]:
    """Yield them from the most accurate to the plainest."""
    n, runs = model.size, 1 + phase_count(model)
    tap = 150 * int(model.state_counts.sum()) // 2 + 2 * model.message_count()
    tap += model.interaction_entries(2)
    bethe = 30 * model.message_count() + 10 * model.interaction_entries(2)
    if isinstance(model, Matchings) or model.is_forest:
        yield Bethe(), bethe, math.inf
        return
    best: Method
    best, cost = (TAP(), tap) if model.arity > WIDEST_FACTOR else (Bethe(), bethe)
    if _is_dense(model) and not isinstance(model, Potts):
        best, cost = AdaptiveTAP(), 1000 * n**2 + 3 * n**3
    if len(np.setdiff1d(model.state_counts, [1])) > 1:  # the states have no symmetry to break
        yield best, cost, math.inf
        return
    # Wide factors are often constraints, under which some clamped model will not converge.
    for count in (4, 2) if n <= MOST_CLAMPED and model.arity <= 2 else ():
        if (branches := Clamped(best, count).runs(model)) <= 16:
            yield Clamped(Phases(best), count), branches * runs * cost, SHORT
    if _is_dense(model):
        yield Phases(best), runs * cost, 4 * SHORT
        best, cost = TAP(), tap
    yield Phases(best), runs * cost, LONG
    yield best, cost, math.inf


def _is_dense(model: Model) -> bool:
    crowded = isinstance(model, SparseIsing) and 2 * model.message_count() > model.size**2 > 41**2
    return crowded or isinstance(model, Ising | RBM | Potts)
