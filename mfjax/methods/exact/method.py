"""Exact inference as a method."""

import dataclasses
import math
from functools import lru_cache

import jax.numpy as jnp
import numpy as np

from mfjax.arrays import or_nan
from mfjax.errors import TooLargeError, UnsupportedError
from mfjax.interactions.base import ExactEngine
from mfjax.methods.base import Method, Result, Start
from mfjax.methods.contraction.engine import Contraction
from mfjax.methods.contraction.plan import HOPELESS, find_plan
from mfjax.methods.exact import spins
from mfjax.models.base import Model, Outline
from mfjax.models.problem import Evidence, Problem
from mfjax.solve.implicit import Root
from mfjax.solve.solvers import Solver
from mfjax.structure.wiring import Wiring
from mfjax.tuning import COMPILATION_WORK, SLIGHT_WORK
from mfjax.variables.spins import Spins

MAX_WORK = 2**34  # in enumerated states
MAX_TABLES = 2**30  # entries, past which no contraction is planned
MAX_DENSE = 30  # unobserved variables that all interact


class Exact(Method):
    """Sum over all states: by variable elimination, as in a junction tree, or by enumeration.

    The cost is exponential in the treewidth. A model past its reach raises `TooLargeError`.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(mf.infer(model, mf.Exact()).log_z), 3)
        1.526
    """

    FINDS_FACTOR_MARGINALS = True
    ITERATES = False

    observed: frozenset[int] = dataclasses.field(default=frozenset(), init=False)
    maximise: bool = dataclasses.field(default=False, init=False)  # for the mode
    is_hopeful: bool = dataclasses.field(default=False, init=False)

    def specialised(self, outline: Outline, evidence: Evidence) -> "Exact":
        if not isinstance(evidence, np.ndarray):
            return self
        rows = evidence.reshape(-1, outline.size)
        always = np.flatnonzero(~np.isnan(rows).any(axis=0))
        if not len(always) or self.fits(outline, COMPILATION_WORK / max(1, len(rows))):
            return self
        return self.replace(observed=frozenset(always.tolist()))

    def fits(self, outline: Outline, work: float) -> bool:
        """Say whether one member takes at most this work, without a search that cannot help."""
        most = min(MAX_WORK, 2 ** math.ceil(math.log2(max(work, 1))))
        return _engine(outline, self.observed, self.maximise, most).log2_work <= math.log2(
            max(work, 1)
        )

    def engine(self, outline: Outline) -> ExactEngine:
        engine = _engine(outline, self.observed, self.maximise, MAX_WORK)
        return self.is_hopeful and engine.hopeful or engine

    def hopeful(self, model: Model) -> "Exact | None":
        return self.replace(is_hopeful=True) if self.engine(model.outline).hopeful else None

    def check(self, outline: Outline) -> None:
        if (work := self.engine(outline).log2_work) > math.log2(MAX_WORK):
            amount = f"about 2^{work:.0f}" if math.isfinite(work) else "far too many"
            raise TooLargeError(
                f"Exact would add up {amount} terms on this {outline.name} of {outline.size:,} "
                f"variables, and stops at 2^{math.log2(MAX_WORK):.0f}. Name no method, or one such "
                "as Bethe() or TAP()."
            )

    def work(self, model: Model) -> float:
        return 2 ** min(self.engine(model.outline).log2_work, 64)

    def entries(self, outline: Outline) -> int:
        return self.engine(outline).entries

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        system = problem.without_nan().system()
        answer = self.engine(problem.model.outline).solve(system)
        log_z, residual = or_nan(~problem.has_nan(), (answer.log_z, jnp.zeros_like(answer.log_z)))
        return Result.at(
            Root(answer.marginals, log_z, jnp.isfinite(log_z), jnp.int32(0), residual),
            system.variables.expected_value(answer.marginals),
            answer.marginals,
            factor_marginals=answer.factor_marginals,
            entropy=jnp.maximum(answer.log_z - answer.energy, 0),
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def wiring_of(outline: Outline) -> Wiring:
    return outline.evaluate(lambda system: system.couplings.tabulated()).couplings.wiring  # type: ignore[attr-defined]


@lru_cache(32)
def _engine(outline: Outline, observed: frozenset[int], maximise: bool, most: int) -> ExactEngine:
    couplings, size = outline.couplings, outline.size
    if engine := couplings.exact_engine(maximise):
        return engine
    has_spins = isinstance(outline.variables, Spins)
    best = spins.engine(size)._replace(log2_work=size if has_spins else math.inf)
    # Among dense spins, a contraction saves little over enumeration, and is slow to compile.
    if couplings.IS_COMPLETE and (size - len(observed) > MAX_DENSE or has_spins and not observed):
        return best
    if best.log2_work <= math.log2(SLIGHT_WORK) or couplings.table_entries > MAX_TABLES:
        return best
    if (couplings.least_width - len(observed)) * math.log2(
        outline.variables.state_counts.min()
    ) > math.log2(HOPELESS):
        return best
    try:
        wiring = wiring_of(outline)
    except UnsupportedError:
        return best
    plan = find_plan(wiring, observed, maximise, most)
    if plan is None or math.log2(plan.work) >= best.log2_work:
        return best

    def engine_of(hopeful: bool) -> ExactEngine:
        run = Contraction(wiring, observed, plan, hopeful)
        return ExactEngine(math.log2(plan.work), plan.entries, run.solve, run.choose)

    may_hope = plan.large.any() and not maximise
    return engine_of(False)._replace(hopeful=engine_of(True) if may_hope else None)
