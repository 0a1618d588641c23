"""Every supported pair of model and method, as users run it, against enumeration."""

import subprocess
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import entr

import mfjax as mf
from tests import oracles
from tests.own_model import Windows, windows
from tests.solve.test_implicit import BRIEF

RNG = np.random.default_rng(0)
H, W = oracles.glass(6, 0.3)
EDGES, WEIGHTS = oracles.grid_edges(2, 3), RNG.normal(0, 0.15, 7)
TERMS = [([[0, 1, 2, 3, 5]], [0.2]), ([[4, 1], [4, 0]], [0.15, -0.1])]
LAYERS, POTTS = oracles.rbm(4, 2, strength=0.4), oracles.potts(4, 3, 0.15)
DEEP = oracles.dbm([2, 2, 2], strength=0.4)
COUNTS = [2, 3, 2, 2, 2, 2]
FACTORS = oracles.random_factors(COUNTS, [(0,), (1, 0, 2, 3, 5), (4, 1), (4, 0)], 0.15)
EDGE_WEIGHTS = RNG.uniform(0.5, 1.5, (2, 3))
PATTERNS, LOADS = RNG.normal(size=(2, 6)), np.array([0.08, -0.05])
RING, SHARED = np.array([[0, 1], [1, 2], [2, 3], [3, 0]]), RNG.normal(0, 0.2, (3, 3))


TIES, POINTS = RNG.uniform(0.5, 1.2, 4), RNG.normal(size=(4, 2))
LIKENESS = SHARED + SHARED.T


def products(terms):
    signs = 2 * np.indices((2,) * 6) - 1
    return [(range(6), w * signs[list(scope)].prod(axis=0)) for scope, w in terms]


def spins(terms):
    return [2] * 6, products([*(((i,), h) for i, h in enumerate(H)), *terms])


def matching_table():
    edges = np.indices((2,) * 6).reshape(2, 3, *[2] * 6)
    valid = (edges.sum(axis=0) <= 1).all(axis=0) & (edges.sum(axis=1) <= 1).all(axis=0)
    return np.where(valid, np.tensordot(np.log(EDGE_WEIGHTS), edges, 2), -np.inf)


# Each model with all its log-weights times t; and the same as plain tables, at t = 1.
MODELS = {
    "dense": (
        lambda t, c: mf.Ising(t * H, t * W, c),
        spins((pair, w / 2) for pair, w in np.ndenumerate(W)),
    ),
    "sparse": (
        lambda t, c: mf.SparseIsing(t * H, EDGES, t * WEIGHTS, c),
        spins(zip(EDGES, WEIGHTS)),
    ),
    "sets": (
        lambda t, c: mf.HigherOrderIsing(t * H, [(s, t * np.array(w)) for s, w in TERMS], c),
        spins(term for sets, w in TERMS for term in zip(sets, w)),
    ),
    "rbm": (
        lambda t, c: mf.RBM(*(t * part for part in LAYERS), c),
        ([2] * 6, [(range(6), oracles.rbm_joint(*LAYERS).energy)]),
    ),
    "dbm": (
        lambda t, c: mf.DBM(*([t * x for x in part] for part in DEEP), c),
        ([2] * 6, [(range(6), oracles.dbm_joint(*DEEP).energy)]),
    ),
    "potts": (
        lambda t, c: mf.Potts(t * POTTS[0], t * POTTS[1], c),
        ([3] * 4, oracles.potts_factors(*POTTS)),
    ),
    "tables": (
        lambda t, c: mf.FactorGraph(COUNTS, [(s, t * table) for s, table in FACTORS], c),
        (COUNTS, FACTORS),
    ),
    "low rank": (
        lambda t, c: mf.LowRankIsing(t * H, PATTERNS, t * LOADS, c),
        spins((pair, w / 2) for pair, w in np.ndenumerate(oracles.low_rank(PATTERNS, LOADS))),
    ),
    "shared": (
        lambda t, c: mf.FactorGraph([3] * 4, [(RING, t * SHARED[None]), ((0,), t * SHARED[0])], c),
        ([3] * 4, [*((edge, SHARED) for edge in RING), ((0,), SHARED[0])]),
    ),
    "weighted": (
        lambda t, c: mf.SparsePotts(t * POTTS[0], RING, t * TIES, SHARED, c),
        ([3] * 4, oracles.weighted_factors(POTTS[0], RING, TIES, SHARED)),
    ),
    "kernels": (
        lambda t, c: mf.DenseCRF(t * POTTS[0], [POINTS], t * TIES[:1], LIKENESS, offset=c),
        ([3] * 4, oracles.crf_factors(POTTS[0], [POINTS], TIES[:1], LIKENESS)),
    ),
    "own": (lambda t, c: Windows(t * H, t * WEIGHTS[:4], c), spins(zip(windows(6), WEIGHTS))),
    "matchings": (
        lambda t, c: mf.Matchings(jnp.exp(t * np.log(EDGE_WEIGHTS)), False, c),
        ([2] * 6, [(range(6), matching_table())]),
    ),
}
MOST, PAIRS = set(MODELS) - {"matchings"}, {"dense", "sparse", "rbm", "dbm", "low rank"}
# Where each applies, and how close it comes.
METHODS = {
    mf.Naive(): (MOST, 0.15),
    mf.TAP(): (MOST, 0.03),
    mf.Plefka(3): (PAIRS, 0.01),
    mf.AdaptiveTAP(): (PAIRS, 0.01),
    mf.Bethe(): (set(MODELS), 0.03),
    mf.TreeReweighted(): (PAIRS | {"potts", "shared", "weighted", "kernels"}, 0.3),
    mf.Exact(): (set(MODELS), 1e-5),
    mf.Gibbs(sweeps=50): (MOST, 0.05),
    mf.Clamped(mf.Phases(mf.Naive(), 2), 1): (MOST, 0.15),
}


# These are slow to compile, and add nothing on the other kinds to what `Naive` and samples show.
SAMPLED = {
    mf.Gibbs: {"sparse", "potts", "shared", "own", "kernels", "dbm"},
    mf.Clamped: {"dense", "potts", "rbm"},
}
CASES = [
    (method, kind)
    for method, (kinds, _) in METHODS.items()
    for kind in MODELS
    if kind not in kinds or kind in SAMPLED.get(type(method), kinds)
]
# Derivatives are the same code for all, so these methods show them on fewer kinds.
DIFFERENTIATED = {
    mf.TAP(): {"dense", "sparse", "potts", "low rank"},
    mf.Plefka(3): {"rbm"},
    mf.AdaptiveTAP(): {"dense", "low rank"},
    mf.TreeReweighted(): {"dense", "shared"},
    mf.Gibbs(sweeps=50): {"sparse", "shared"},
}


@pytest.mark.parametrize(("method", "kind"), CASES, ids=str)
def test_float32_evidence_jit_a_gradient_and_a_large_offset(method, kind):
    (build, (counts, factors)), (kinds, atol) = MODELS[kind], METHODS[method]
    evidence = np.array([np.nan] * (len(counts) - 1) + [1])
    if kind not in kinds:
        with pytest.raises(ValueError, match="Use "):
            mf.infer(build(1.0, 0), method)
        return

    @jax.jit
    def answer(t, offset):
        result = mf.infer(build(t, offset), method, evidence, max_steps=BRIEF)
        return result.log_z + result.marginals[0, 1], result

    def exact(t):
        joint = oracles.Joint(counts, [(s, t * table) for s, table in factors], evidence)
        return joint.log_z + joint.marginals[0, 1], joint

    # With `grad` outside, JAX traces the derivative rules after the call has returned.
    has_slope = kind in DIFFERENTIATED.get(method, kinds)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        solve = jax.jit(jax.grad(answer, has_aux=True)) if has_slope else answer
        (slope, result), (far_slope, far) = solve(1.0, 0.0), solve(1.0, 1e7)
    assert result.converged and result.marginals.dtype == np.float32
    assert_allclose(result.marginals, exact(1)[1].marginals, atol=atol)
    assert_allclose(result.log_z, exact(1)[1].log_z, atol=atol)
    assert_allclose(result.entropy, entr(exact(1)[1].p).sum(), atol=2.5 * atol)
    assert (far.marginals == result.marginals).all()
    assert_allclose(far.log_z, 1e7 + result.log_z, atol=1)
    if has_slope:
        assert_allclose(slope, oracles.slope(lambda t: exact(t)[0], 1, 1), atol=2.5 * atol)
        assert far_slope == slope


@pytest.mark.parametrize("kind", sorted(MOST))
def test_the_default_gives_factor_marginals_shaped_as_by_propagation(kind):
    build, (counts, factors) = MODELS[kind]
    model, evidence = build(1.0, 0), np.array([np.nan] * (len(counts) - 1) + [1])
    found, joint = mf.infer(model, evidence=evidence), oracles.Joint(counts, factors, evidence)
    propagated = jax.eval_shape(
        lambda: list(mf.infer(model, mf.Bethe(), max_steps=BRIEF).factor_marginals)
    )
    assert [table.shape for table in propagated] == [
        table.shape for table in found.factor_marginals
    ]
    places = {
        "sparse": enumerate(EDGES),
        "weighted": enumerate(RING),
        "sets": [((1, 0), TERMS[0][0][0]), ((2, 1), TERMS[1][0][1]), ((0, 3), [3])],
        "shared": (((0, row), edge) for row, edge in enumerate(RING)),
        "own": (((1, row), scope) for row, scope in enumerate(windows(6))),
        "rbm": (((i, j), (i, 4 + j)) for i, j in np.ndindex(4, 2)),
        "dbm": [((1, 1), (0, 3)), ((1, 6), (3, 4))],
        "tables": enumerate(scope for scope, _ in FACTORS),
    }.get(kind, ((pair, pair) for pair in np.ndindex(4, 4) if pair[0] != pair[1]))
    for place, scope in places:
        table = found.factor_marginals
        for index in np.atleast_1d(place):
            table = table[index]
        assert_allclose(table, joint.marginal(scope), atol=1e-6)


def most_axes(jaxpr):
    """Of any sum or product, which is what XLA's CPU backend dies on from seven."""
    summed = (e for e in jaxpr.eqns if e.primitive.name in ("reduce_sum", "dot_general"))
    inner = map(most_axes, jax.extend.core.subjaxprs(jaxpr))
    return max([*(v.aval.ndim for e in summed for v in e.invars), *inner], default=0)


@pytest.mark.parametrize(
    ("kind", "core"), [("tables", mf.TAP()), ("sets", mf.Bethe()), ("tables", mf.Exact())]
)
def test_axes_do_not_pile_up(kind, core):
    scopes, method = np.arange(14).reshape(2, 7), mf.Clamped(mf.Phases(core), 2)
    evidence = np.full((2, 1, 3, 1, 2, 14), np.nan)

    def log_z(t):
        if kind == "sets":
            model = mf.HigherOrderIsing(
                np.zeros(14), [(scopes, t.sum() * np.ones((2, 1, 2, 1, 2)))]
            )
        else:
            model = mf.FactorGraph([2] * 14, [(scopes, t.sum() * np.ones((2, 1, 2, 1, *[2] * 8)))])
        return mf.infer(model, method, evidence, max_steps=BRIEF).log_z.sum()

    # Broadcasting `t` is the test's own sum, and has many more.
    program = jax.make_jaxpr(jax.hessian(log_z))(np.ones(2)).jaxpr
    assert 3 < max(map(most_axes, jax.extend.core.subjaxprs(program))) <= 6


def test_many_wide_factors_leave_the_process_alive():
    program = """
import numpy as np, mfjax as mf
rng = np.random.default_rng(0)
scopes = np.array([rng.choice(250, 5, replace=False) for _ in range(150)])
model = mf.FactorGraph([2] * 250, [(scopes, rng.normal(0, 0.3, (150, *[2] * 5)))])
assert mf.infer(model).converged
"""
    subprocess.run([sys.executable, "-c", program], check=True)
