import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles
from tests.solve.test_implicit import BRIEF

RING = np.array([(i, (i + 1) % 6) for i in range(6)])


@pytest.mark.float64
def test_clamping_a_loop_makes_belief_propagation_exact():
    h, w = oracles.glass(6, 1)[0], np.linspace(-1.5, 2, 6)
    model, method = mf.SparseIsing(h, RING, w), mf.Clamped(mf.Bethe(), 1)
    result, exact = (
        mf.infer(model, method, max_steps=BRIEF),
        oracles.ising(h, oracles.dense(6, RING, w)),
    )
    assert_allclose(result.log_z, exact.log_z)
    assert_allclose(result.mean, exact.mean)
    assert_allclose(mf.covariance(model, method, max_steps=BRIEF), exact.covariance, atol=1e-9)


@pytest.mark.float64
def test_impossible_branches_and_unequal_states_leave_the_gradient_right():
    counts = [3, 2, 4, 2, 3]
    factors = oracles.random_factors(counts, [(0, 1), (1, 2), (2, 0), (2, 3, 4)], zeros=0.3)
    factors += [((i,), np.where(np.arange(counts[i]) == 1, -np.inf, 0)) for i in (0, 2)]
    evidence = [np.nan, np.nan, np.nan, np.nan, 0]
    joint = oracles.Joint(counts, factors, evidence)

    def log_z(model):
        result = mf.infer(model, mf.Clamped(mf.Bethe(), 2), evidence, max_steps=BRIEF)
        return result.log_z, result.marginals

    (value, marginals), gradient = jax.value_and_grad(log_z, has_aux=True)(
        mf.FactorGraph(counts, factors)
    )
    assert_allclose(value, joint.log_z)
    assert_allclose(marginals, joint.marginals, atol=1e-10)
    assert_allclose(gradient.factors[2][1], joint.marginal((2, 0)), atol=1e-10)


@pytest.mark.float64
def test_clamping_more_than_is_free_is_exact():
    (h, w), evidence = oracles.potts(3, 3, 1), [np.nan, 1, np.nan]
    result = mf.infer(mf.Potts(h, w), mf.Clamped(mf.TAP(), 5), evidence)
    assert_allclose(result.marginals, oracles.potts_joint(h, w, evidence).marginals, atol=1e-10)


@pytest.mark.float64
def test_clamping_matchings():
    weights = np.array([[1.0, 2.0], [3.0, 4.0]])
    result = mf.infer(mf.Matchings(weights), mf.Clamped(mf.Bethe(), 1), max_steps=BRIEF)
    assert_allclose(result.log_z, np.log(10))
    assert_allclose(result.mean, oracles.matchings(weights, True)[1])


def test_clamping_and_restarts_only_tighten_the_naive_bound():
    h, w = oracles.glass(10, 2.5, (40,))
    model, exact = mf.Ising(h, w), [oracles.ising(*member).log_z for member in zip(h, w)]
    plain = mf.infer(model, mf.Naive()).log_z
    for better in (
        mf.infer(model, mf.Clamped(mf.Naive(), 2)),
        mf.infer(model, mf.Naive(), restarts=8),
    ):
        assert (better.log_z >= plain - 1e-9).all() and (better.log_z <= np.array(exact)).all()
        assert (better.log_z - plain).mean() > 0.05


@pytest.mark.filterwarnings("ignore:.*outside its range")
def test_a_solution_whose_terms_are_not_falling_is_set_aside():
    index = np.arange(16).reshape(4, 4)
    edges = np.vstack([np.c_[index.ravel(), np.roll(index, 1, axis).ravel()] for axis in (0, 1)])
    h, w = np.full(16, 0.2), oracles.dense(16, edges, 2.0)
    trap = mf.infer(mf.Ising(h, w), mf.TAP(), init=np.zeros(16))
    result = mf.infer(mf.Ising(h, w), mf.TAP(), init=np.zeros(16), restarts=6)
    assert trap.log_z > result.log_z
    assert_allclose(result.mean, oracles.ising(h, w).mean, atol=0.005)


def test_phases_are_found_in_any_gauge():
    rng, edges = np.random.default_rng(0), oracles.grid_edges(12, 6)
    flips, h = rng.choice([-1, 1], 72), rng.normal(0, 0.05, 72)
    w = 1.2 * flips[edges].prod(axis=1)
    result = mf.infer(mf.SparseIsing(h, edges, w), mf.Phases(mf.Bethe()))
    slope = oracles.slope(lambda h: oracles.strip_log_z(h, w, 12, 6), h, flips)
    assert abs(slope) < 60
    assert_allclose(result.mean @ flips, slope, atol=0.3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: mf.infer(model, mf.Clamped(mf.TAP(), 20)), "1,048,576 models"),
        (lambda model: mf.Clamped(mf.TAP(), -1), "whole number"),
        (lambda model: mf.infer(model, mf.TAP(), restarts=0.5), "whole number"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(ValueError, match=message):
        call(mf.Ising(*oracles.glass(30, 1)))


def test_the_variable_that_closes_every_loop_is_the_one_clamped():
    # A fan: a path, and one spin in the middle of the numbering that is joined to all of it.
    path = [0, 1, 2, 4, 5, 6]
    edges = np.array([*zip(path, path[1:]), *((3, i) for i in path)])
    h, w = oracles.glass(7, 1)[0], np.linspace(0.6, 1.1, 11)
    exact = oracles.ising(h, oracles.dense(7, edges, w))
    for model in mf.SparseIsing(h, edges, w), mf.SparseIsing(h, edges, w).to_factor_graph():
        result = mf.infer(model, mf.Clamped(mf.Bethe(), 1), max_steps=BRIEF)
        assert_allclose(result.marginals[:, 1], (1 + exact.mean) / 2, atol=1e-4)


def test_annealed_restarts_find_deeper_minima_of_a_glass():
    model = mf.Ising(*oracles.glass(100, 5, (64,), dtype=np.float32))
    cooled, quenched = (mf.infer(model, mf.Naive(), restarts=8, anneal=a) for a in (True, False))
    gains = cooled.log_z - quenched.log_z
    assert gains.mean() > 3 * gains.std() / 64**0.5


def test_a_subclass_is_not_taken_for_its_parent():
    class NoOnsager(mf.Plefka):
        def terms(self, system, mean):
            return super().terms(system, mean)[:1]

    h, w = oracles.glass(6, 0.8)
    tap, own = (mf.infer(mf.Ising(h, w), mf.Clamped(m, 1)) for m in (mf.TAP(), NoOnsager(2)))
    naive = mf.infer(mf.Ising(h, w), mf.Clamped(mf.Naive(), 1))
    assert_allclose(own.log_z, naive.log_z, atol=1e-5)
    assert own.log_z < tap.log_z - 0.05
    assert mf.TAP() == mf.Plefka(2) != NoOnsager(2)
    assert "NoOnsager" in repr(own)
