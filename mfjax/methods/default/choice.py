"""Choose the default's stages from a model's structure and the budget of one member.

Work is counted in the unit of `Exact`, an enumerated state, by costs that were measured on a CPU.
"""

import math
import numbers
from functools import lru_cache

from mfjax.arrays import is_traced
from mfjax.methods.adaptive_tap import AdaptiveTAP
from mfjax.methods.base import Method
from mfjax.methods.bethe import Bethe
from mfjax.methods.compatibility import is_compatible
from mfjax.methods.default.method import Default
from mfjax.methods.default.stages import Mixed, Regions, Sampled, Single, Stage, Summed
from mfjax.methods.edge_deletion import STEP_WORK, EdgeDeletion
from mfjax.methods.exact.method import MAX_WORK, Exact
from mfjax.methods.gibbs.method import FEWEST_SWEEPS, Gibbs
from mfjax.methods.mixtures.phases import Phases
from mfjax.methods.mixtures.restarted import Restarted
from mfjax.methods.mixtures.starts import phase_count
from mfjax.methods.plefka.method import TAP, Naive
from mfjax.models.base import Outline
from mfjax.models.problem import Evidence
from mfjax.tuning import INVERSE_WORK, MESSAGE_WORK, SPIN_WORK, WORK_A_SECOND
from mfjax.variables.spins import Spins

BUDGET = 10.0  # seconds
QUICK_WORK = 2**26  # of a dense model, past which a tested approximation is tried before the sum
FIRST_STEPS, MOST_STEPS, FEWEST_STEPS, USUAL_STEPS = 200, 2000, 50, 15
RANDOM_STARTS = 10
GOAL, SECOND_GOAL, SECOND_SEED = 0.003, 2e-4, 0x9E3779B9


def default_method(
    outline: Outline, budget: float | None = None, solves: float = 1, restarts: int = 0
) -> Method:
    """Return `Exact` where `solves` of it fit the budget, and otherwise the stages to try."""
    _work(budget)  # which checks it, before it is hashed
    return _default(outline, budget, solves, restarts)


@lru_cache(64)
def _default(outline: Outline, budget: float | None, solves: float, restarts: int) -> Method:
    work, reach, couplings = _work(budget), exact_reach(outline, budget, solves), outline.couplings
    if Exact().fits(outline, QUICK_WORK if budget is None and couplings.is_dense else reach):
        return Exact()
    if not couplings.HAS_MEAN_FIELD or couplings.is_forest:
        return Bethe()
    if not couplings.is_listed:
        return Restarted(Naive(), restarts) if restarts else Naive()
    cheapest, cost = _approximation(outline, work / solves / 50)
    single = Single(cheapest, FIRST_STEPS, int(cost))
    mixed = _mixed(outline, work / solves, restarts)
    summed = [Summed(Exact(), reach=int(reach))] * (reach >= 1)
    # Chains that move one variable at a time can be stopped by the zeros of tables.
    regions = _regions(outline, work) if couplings.may_forbid else []
    cheap = [*mixed, *summed] if couplings.is_dense else [*summed, *mixed]
    return Default((single, *cheap, *_sampled(outline, work, 0, GOAL), *regions))


@lru_cache(64)
def second_opinion(outline: Outline, budget: float | None) -> Method:
    """Return stages that owe nothing to the answer that they judge, with the sampler first."""
    if Exact().fits(outline, exact_reach(outline, budget)):
        return Exact()
    if not isinstance(default := default_method(outline, budget), Default):
        return default
    work = max(_work(budget), QUICK_WORK)  # with less there would be no second opinion
    sampled = [s.replace(judges=True) for s in _sampled(outline, work, SECOND_SEED, SECOND_GOAL)]
    others = [*_regions(outline, work / 2), *_mixed(outline, work, 1)]
    return Default((*(sampled or default.stages[:1]), *others))


def exact_reach(outline: Outline, budget: float | None, solves: float = 1) -> float:
    """Approximations are far less dependable on sparse models, so exactness is worth more there."""
    if budget is None and not outline.couplings.is_dense:
        return MAX_WORK
    return min(MAX_WORK, _work(budget) / solves)


def exact_if_affordable(exact: Exact, outline: Outline, evidence: Evidence) -> Exact | None:
    """Choose for draws and modes, by what one member costs."""
    work = WORK_A_SECOND if outline.couplings.IS_COMPLETE else MAX_WORK
    return exact if exact.specialised(outline, evidence).fits(outline, work) else None


def affordable_chains(outline: Outline, sweeps: int) -> int:
    return _chains(_work(None) / 4 / sweeps / outline.couplings.sweep_work)


def _work(budget: float | None) -> float:
    if budget is None:
        return WORK_A_SECOND * BUDGET
    if is_traced(budget) or not isinstance(budget, numbers.Real) or not 0 <= budget < math.inf:
        raise ValueError(f"budget must be a plain number of seconds, such as 10.0, not {budget!r}.")
    return WORK_A_SECOND * float(budget)


def _chains(count: float) -> int:
    return 2 ** int(min(9, max(4, math.log2(1 + count))))


def _approximation(outline: Outline, work: float) -> tuple[Method, float]:
    """Return the best one that takes at most this work, or else the cheapest; and its cost."""
    n, couplings = outline.size, outline.couplings
    best: Method = Bethe()
    cost = MESSAGE_WORK * couplings.message_count + 10 * couplings.message_entries
    if couplings.is_dense and isinstance(outline.variables, Spins):
        best, cost = AdaptiveTAP(), INVERSE_WORK[0] * n**2 + INVERSE_WORK[1] * n**3
    if not couplings.is_dense or cost <= work and is_compatible(outline, best):
        return best, cost
    cost = SPIN_WORK * len(outline.variables.owner) + couplings.series_entries(2)
    return TAP(), cost + USUAL_STEPS * couplings.sweep_work


def _mixed(outline: Outline, work: float, restarts: int) -> list[Stage]:
    runs = 1 + phase_count(outline) + RANDOM_STARTS + restarts
    method, cost = _approximation(outline, work / 20 / runs)
    steps = int(min(MOST_STEPS, work / 4 / runs / cost * USUAL_STEPS))
    phases = Phases(method, RANDOM_STARTS + restarts, anneal=False)
    if restarts or steps >= FEWEST_STEPS:
        return [Mixed(phases, max(steps, FEWEST_STEPS))]
    return []


def _regions(outline: Outline, work: float) -> list[Stage]:
    step = int(min(STEP_WORK, work / 3 / FEWEST_STEPS))
    if outline.couplings.is_dense or step < 1000 * outline.couplings.table_entries:
        return []
    return [Regions(EdgeDeletion().replace(step_work=step), FEWEST_STEPS)]


def _sampled(outline: Outline, work: float, seed: int, goal: float) -> list[Stage]:
    total = 0.8 * work / outline.couplings.sweep_work
    chains = _chains((total / 8) ** 0.5)
    if (sweeps := int(min(2**24, total / chains / 2))) < FEWEST_SWEEPS:
        return []
    return [Sampled(Gibbs(seed, chains, sweeps).replace(goal=goal))]
