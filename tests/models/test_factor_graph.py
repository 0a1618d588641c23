import jax
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from tests import oracles
from tests.methods.test_plefka import TERMS

TABLE = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("cardinalities", "factors", "message"),
    [
        ([2, 3], [((0,), [0, 0]), ((1, 0), TABLE)], r"factors\[1\].*\[3, 2\] states"),
        ([2, 3], [((0, 1), np.zeros(6))], r"factors\[0\].*reshape"),
        ([2, 3], [((0, 1), TABLE), ((0, 2), TABLE)], r"factors\[1\].*out of range"),
        ([2, 3], [((0, 0), np.zeros((2, 2)))], "twice"),
        ([2, 3], [([[0, 1]], np.zeros((2, 2, 3)))], r"\(F, k\)"),
        ([2, 0], [], "1 or more"),
        ([2, 3], [TABLE], "list of pairs"),
        ([10**9], [], "limit"),
    ],
)
def test_bad_input(cardinalities, factors, message):
    with pytest.raises(ValueError, match=message):
        mf.FactorGraph(cardinalities, factors)


@pytest.mark.float64
def test_groups_batches_and_single_factors_agree():
    rng = np.random.default_rng(0)
    scopes, tables, shared = (
        [[0, 1], [2, 1]],
        rng.normal(size=(4, 2, 2, 3)),
        rng.normal(size=(2, 2)),
    )
    model = mf.FactorGraph([2, 3, 2], [(scopes, tables), ((2, 0), shared)], offset=1)
    assert model.batch_shape == (4,)
    assert [np.shape(table) for _, table in model.factors] == [(4, 2, 2, 3), (2, 2)]
    members = [oracles.Joint([2, 3, 2], [*zip(scopes, t), ((2, 0), shared)]) for t in tables]
    result = mf.infer(model, mf.Exact())
    assert_allclose(result.log_z, [member.log_z + 1 for member in members])
    assert_allclose(result.marginals, [member.marginals for member in members])
    assert_allclose(mf.infer(model.replace(offset=0), mf.Exact()).log_z, result.log_z - 1)


def test_the_program_does_not_grow_with_the_number_of_factors():
    def length(side):
        factors = oracles.random_factors([3] * side**2, oracles.grid_edges(side, side))
        model = mf.FactorGraph([3] * side**2, factors)
        return jax.jit(lambda m: mf.infer(m, mf.Bethe())).lower(model).as_text().count("\n")

    assert length(30) < 1.05 * length(12)  # with over six times the factors


def test_one_large_domain_pads_no_messages():
    cardinalities = [2] * 50 + [500]
    factors = oracles.random_factors(cardinalities, oracles.grid_edges(1, 51))
    result = jax.eval_shape(lambda: mf.infer(mf.FactorGraph(cardinalities, factors), mf.Bethe()))
    assert len(result.messages) < 50 * 500 / 5


@pytest.mark.float64
@pytest.mark.parametrize(
    "build",
    [
        lambda: mf.Ising(
            oracles.glass(5, 1, (2,))[0], oracles.glass(5, 1)[1] + np.eye(5), offset=2
        ),
        lambda: mf.SparseIsing([0.1, 0.2, 0.3], [[2, 0], [1, 2]], [0.5, -1]),
        lambda: mf.HigherOrderIsing(np.linspace(0, 1, 6), TERMS),
        lambda: mf.Matchings([[1, 2, 0], [3, 4, 5]]),
        lambda: mf.Matchings([[1, 2], [3, 4]], perfect=False),
    ],
)
def test_conversion_keeps_the_distribution(build):
    model = build()
    converted, direct = mf.infer(model.to_factor_graph(), mf.Exact()), mf.infer(model, mf.Exact())
    assert_allclose(converted.log_z, direct.log_z)
    assert_allclose(converted.marginals, direct.marginals, atol=1e-12)


@pytest.mark.float64
def test_from_networkx():
    graph, table = nx.Graph(), np.log([[1, 2, 3], [4, 5, 6]])
    graph.add_node("a", log_table=np.log([1, 2]))
    graph.add_edge("b", "a", log_table=table)
    result = mf.infer(mf.FactorGraph.from_networkx(graph), mf.Exact())
    assert_allclose(result.marginals, [[6 / 36, 30 / 36, 0], [9 / 36, 12 / 36, 15 / 36]])
    graph.add_node("c")
    with pytest.raises(ValueError, match="'c'.*states="):
        mf.FactorGraph.from_networkx(graph)
    assert mf.FactorGraph.from_networkx(graph, states=4).cardinalities.tolist() == [2, 3, 4]
