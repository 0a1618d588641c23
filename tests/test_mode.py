import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from mfjax.methods.search.dual import solve_dual
from tests import oracles
from tests.test_every_pair import MODELS, MOST

SHORT = mf.Gibbs(chains=8, sweeps=64)


def log_weights(joint, states):
    return joint.energy[tuple(np.maximum(np.asarray(states), 0).astype(int).T)]


@pytest.mark.parametrize("kind", MODELS)
def test_every_kind_of_model_with_evidence_and_an_offset(kind):
    build, (counts, factors) = MODELS[kind]
    model, evidence = build(5.0, 3.0), np.array([np.nan] * (len(counts) - 1) + [1])
    joint = oracles.Joint(counts, [(s, 5 * table) for s, table in factors], evidence)
    best = mf.mode(model, evidence=evidence)
    assert_allclose(log_weights(joint, best.state), joint.energy.max())
    assert_allclose(best.log_weight, 3 + joint.energy.max(), atol=1e-5)
    assert best.bound == best.log_weight

    if kind in MOST - {
        "tables",
        "low rank",
    }:  # the first has its own tests, and the second is dense
        found = mf.mode(model, SHORT, evidence)
        assert_allclose(log_weights(joint, found.state), joint.energy.max())
        assert_allclose(found.log_weight, best.log_weight, atol=1e-5)
        assert found.log_weight <= found.bound < found.log_weight + 3


def test_a_named_method_gives_the_state_that_it_favours():
    h, w = np.append(1.0, np.full(5, -0.15)), 1 - np.eye(6)
    assert (mf.mode(mf.Ising(h, w)).state == 1).all()
    assert (mf.mode(mf.Ising(-h, w), mf.Naive()).state == -1).all()


@pytest.mark.parametrize("method", [None, SHORT, mf.Bethe()], ids=repr)
def test_a_batch_with_zeros_ties_and_evidence(method):
    rng, counts = np.random.default_rng(0), [2, 3, 1, 4, 3, 2, 3]
    scopes = [(0, 1), (1, 3, 2), (4, 3), (6, 0, 4), (5, 6), (1, 5), (3,)]
    members = [oracles.random_factors(counts, scopes, zeros=0.3, seed=seed) for seed in range(40)]
    members = [[(scope, table.round()) for scope, table in factors] for factors in members]
    evidence = np.where(rng.random((40, 7)) < 0.15, 0, np.nan)
    stacks = [(scope, np.stack([m[f][1] for m in members])) for f, scope in enumerate(scopes)]
    best = jax.jit(lambda m: mf.mode(m, method, evidence))(mf.FactorGraph(counts, stacks))

    joints = [oracles.Joint(counts, *member) for member in zip(members, evidence)]
    highest = np.array([joint.energy.max() for joint in joints])
    assert_allclose(list(map(log_weights, joints, best.state)), best.log_weight)
    assert np.isfinite(best.log_weight).all() and (best.bound >= highest).all()
    assert np.mean(best.log_weight == highest) >= (1 if method in (None, SHORT) else 0.6)


@pytest.mark.parametrize("shape", [(3, 4), (4, 3), (4, 4)])
@pytest.mark.parametrize("perfect", [False, True])
def test_matchings_have_modes_and_draws(shape, perfect):
    weights = np.random.default_rng(0).uniform(0, 2, shape) * (1 - np.eye(*shape, 1))
    model, edges = mf.Matchings(weights, perfect), oracles.matchings(weights, perfect)[1]
    drawn = mf.sample(jax.random.key(0), model, 5000).reshape(-1, *shape)
    assert_allclose(drawn.mean(axis=0), edges, atol=0.025)
    assert drawn.sum(axis=1).max() == drawn.sum(axis=2).max() == 1
    best = mf.mode(model)
    highest = np.log(oracles.matchings(weights**200, perfect)[0]) / 200  # too high by ties
    assert_allclose(best.log_weight, highest, atol=0.005)
    assert_allclose(np.log(weights.ravel()[best.state == 1]).sum(), best.log_weight, atol=1e-6)


def test_states_are_found_across_blocks():
    h, w = oracles.glass(20, 2.0)
    states = oracles.all_spins(20)
    energies = states @ h + ((states @ w) * states).sum(axis=1) / 2
    assert (mf.mode(mf.Ising(h, w)).state == states[energies.argmax()]).all()


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_search_finds_a_planted_state_on_any_scale(scale):
    rng = np.random.default_rng(0)
    edges = np.unique(np.sort([rng.choice(400, 2, replace=False) for _ in range(3000)]), axis=0)
    planted, sizes = rng.choice([-1, 1], 400), scale * rng.uniform(0.1, 1, len(edges))
    best = mf.mode(mf.SparseIsing(scale * planted / 10, edges, sizes * planted[edges].prod(axis=1)))
    assert (best.state == planted).all() and best.bound == best.log_weight


def test_annealing_comes_near_the_ground_state_of_a_glass():
    edges = oracles.grid_edges(30, 8)
    model = mf.SparseIsing(np.zeros(240), edges, np.random.default_rng(0).normal(size=len(edges)))
    exact, found = mf.mode(model), mf.mode(model, mf.Gibbs(chains=16))
    assert 0.99 < found.log_weight / exact.log_weight < 1 + 1e-6
    assert found.bound > exact.log_weight + 1


@pytest.mark.parametrize("kind", ["sparse", "sets", "tables", "shared"])
def test_the_dual_is_tight_on_a_tree(kind):
    rng, edges = np.random.default_rng(0), oracles.grid_edges(1, 12)
    h, w, tables = rng.normal(size=12), rng.normal(size=11), rng.normal(size=(11, 3, 3))
    model = {
        "sparse": lambda: mf.SparseIsing(h, edges, w),
        "sets": lambda: mf.HigherOrderIsing(h, [(np.arange(0, 10, 2)[:, None] + range(3), w[:5])]),
        "tables": lambda: mf.FactorGraph([3] * 12, [(edges, tables)]),
        "shared": lambda: mf.FactorGraph([3] * 12, [(edges, tables[:1]), ((4,), h[:3])]),
    }[kind]()
    bound = jax.jit(lambda model: solve_dual(model.lower().given()).bound)(model)
    assert -1e-5 < bound - mf.mode(model).log_weight < 0.02


@pytest.mark.parametrize("method", [None, SHORT], ids=repr)
def test_no_impossible_state_is_an_answer(method):
    equal = np.where(np.eye(2), 0, -np.inf)
    model = mf.FactorGraph([2] * 3, [((0, 1), equal + [[[0]], [[0]], [[np.nan]]]), ((1, 2), equal)])
    evidence = [[1, np.nan, 1], [1, np.nan, 0], [1, np.nan, 1]]
    with pytest.warns(mf.ConvergenceWarning, match="in 2 of 3 models. In 1, there is none"):
        best = mf.mode(model, method, evidence)
    assert_allclose(best.state, [[1] * 3, [np.nan] * 3, [np.nan] * 3])
    assert_allclose([best.log_weight, best.bound], [[0, -np.inf, np.nan]] * 2)


def test_a_mode_has_no_gradient_and_too_large_a_one_is_refused():
    h, w = oracles.glass(5, 1.0)
    assert not jax.grad(lambda h: mf.mode(mf.Ising(h, w)).log_weight)(h).any()
    with pytest.raises(mf.TooLargeError):
        mf.mode(mf.Ising(*oracles.glass(60, 1)), mf.Exact())
    with pytest.raises(ValueError, match="Name no method"):
        mf.mode(mf.Matchings(np.ones((2, 2))), mf.Bethe())


def test_zeros_that_no_single_move_can_cross_are_searched_apart():
    rng, edges = np.random.default_rng(0), oracles.grid_edges(1, 300)
    hidden = np.array([rng.permutation(5) for _ in range(300)])
    same = hidden[:-1, :, None] == hidden[1:, None, :]
    model = mf.FactorGraph([5] * 300, [(edges, np.where(same, 0, -np.inf))])
    state = np.asarray(mf.mode(model, SHORT).state, int)
    assert same[np.arange(299), state[:-1], state[1:]].all()


@pytest.mark.parametrize("method", [None, SHORT], ids=repr)
def test_models_with_no_couplings(method):
    alone = mf.SparseIsing(np.resize([1.0, -2.0], 20), np.zeros((0, 2), int), np.zeros(0))
    assert mf.mode(alone, method).log_weight == 30
    tables = mf.FactorGraph([1, 3, 2], [((1,), [0, 2, 1]), ((0, 2), [[4, 3]]), ((), 1.0)])
    best = mf.mode(tables, method)
    assert_allclose([*best.state, best.log_weight, best.bound], [0, 1, 0, 7, 7], atol=1e-6)
