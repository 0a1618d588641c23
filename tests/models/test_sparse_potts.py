import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import mfjax as mf
from tests import oracles

DISTANCES = abs(np.subtract.outer(np.arange(12), np.arange(12)))


def joint_of(h, edges, w, table, evidence=None):
    factors = oracles.weighted_factors(h, edges, w, table)
    return oracles.Joint([len(table)] * len(h), factors, evidence)


def log_weight(h, edges, w, table, state):
    state = np.asarray(state, int)
    return h[np.arange(len(h)), state].sum() + w @ table[*state[edges].T]


def propagated(h, edges, w, table):
    ends, tables = np.concatenate([edges, edges[:, ::-1]]), w[:, None, None] * table
    tables, messages = np.concatenate([tables, tables.mT]), np.zeros((len(ends), len(table)))
    for _ in range(40):
        beliefs = h.copy()
        np.add.at(beliefs, ends[:, 1], messages)
        cavities = beliefs[ends[:, 0]] - np.roll(messages, len(edges), axis=0)
        messages = logsumexp(cavities[:, :, None] + tables, axis=1)
        messages -= messages.max(axis=1, keepdims=True)
    return np.exp(beliefs - logsumexp(beliefs, axis=1, keepdims=True))


@pytest.mark.parametrize("shape", [(1,), (5,), (1, 4), (2, 3), (3, 4), (2, 3, 4)])
@pytest.mark.parametrize("periodic", [False, True])
def test_grid_edges(shape, periodic):
    sites = list(itertools.product(*map(range, shape)))
    graph = nx.grid_graph(shape[::-1], periodic)
    number = {site if len(shape) > 1 else site[0]: i for i, site in enumerate(sites)}
    expected = sorted(sorted([number[a], number[b]]) for a, b in graph.edges if a != b)
    assert sorted(map(sorted, mf.grid_edges(*shape, periodic=periodic).tolist())) == expected


@pytest.mark.parametrize("edges", [[[3, 0], [1, 4], [0, 1], [2, 1]], np.zeros((0, 2), int)])
def test_any_graph_and_a_forbidden_state(edges):
    rng = np.random.default_rng(0)
    h, w, table = rng.normal(size=(5, 3)), rng.normal(size=len(edges)), rng.normal(size=(3, 3))
    h[1, 2] = -np.inf
    result = mf.infer(mf.SparsePotts(h, edges, w, table), mf.Bethe())
    joint = joint_of(h, edges, w, table)
    assert_allclose(result.marginals, joint.marginals, atol=1e-5)
    assert_allclose(result.log_z, joint.log_z, atol=1e-5)
    for pair, found in zip(edges, np.asarray(result.factor_marginals), strict=True):
        assert_allclose(found, joint.marginal(pair), atol=1e-5)


def test_every_quick_form_of_a_message_is_the_general_one():
    rng, edges = np.random.default_rng(0), mf.grid_edges(16, 16)
    h, varied, even = rng.normal(size=(256, 12)), rng.random(len(edges)), np.ones(len(edges))
    tilted = -np.minimum(DISTANCES, 4) / 4 + 0.3 * np.eye(12, k=1)
    for w, table in [
        (varied, np.eye(12)),
        (-varied, np.eye(12)),
        (varied, tilted),
        (varied, np.diag(rng.random(12))),
        (even * (varied > 0.2), rng.normal(0, 0.3, (12, 12))),
        (varied, rng.normal(0, 0.3, (12, 12))),
    ]:
        result = mf.infer(mf.SparsePotts(h, edges, w, table), mf.Bethe())
        assert_allclose(result.marginals, propagated(h, edges, w, table), atol=2e-5)


@pytest.mark.parametrize(
    ("w", "scale"), [([1, 1, 0, 1], 1), ([0.5, -1, 0, 2], 1), ([1, 1, 1, 1], 40)]
)
def test_a_chain_is_exact_with_its_gradient(w, scale):
    rng, edges = np.random.default_rng(1), mf.grid_edges(5)
    point = [scale * rng.normal(size=(5, 3)), np.array(w, float), scale * rng.normal(size=(3, 3))]
    evidence = np.array([np.nan, 2, np.nan, np.nan, np.nan])

    def exact(*point):
        states = np.array([s for s in np.ndindex(*[3] * 5) if s[1] == 2])
        logs = np.array([log_weight(point[0], edges, *point[1:], s) for s in states])
        return logsumexp(logs) + np.exp(logs - logsumexp(logs)) @ (states[:, 3] == 1)

    value, slopes = _chain_slopes(*point, evidence)
    assert_allclose(value, exact(*point), atol=1e-5 * scale)
    for place, slope in enumerate(slopes):
        change = rng.normal(size=slope.shape)
        moved = lambda x, i=place: exact(*point[:i], x, *point[i + 1 :])  # noqa: E731
        expected = oracles.slope(moved, point[place], change)
        assert_allclose(np.sum(slope * change), expected, atol=1e-4 * scale)


@jax.jit
def _chain_slopes(h, w, table, evidence):
    def answer(h, w, table):
        result = mf.infer(mf.SparsePotts(h, mf.grid_edges(5), w, table), evidence=evidence)
        return result.log_z + result.marginals[3, 1]

    return jax.value_and_grad(answer, (0, 1, 2))(h, w, table)


def test_chains_of_unequal_lengths_in_one_batch():
    rng, edges, lengths = np.random.default_rng(2), mf.grid_edges(5), np.array([5, 2, 3])
    h, table = rng.normal(size=(3, 5, 3)), rng.normal(size=(3, 3))
    is_real = np.arange(5) < lengths[:, None]
    model = mf.SparsePotts(h * is_real[..., None], edges, is_real[:, 1:], table)
    padding = np.where(is_real, np.nan, 0)
    result, best = mf.infer(model, evidence=padding), mf.mode(model, evidence=padding)
    drawn = np.asarray(mf.sample(jax.random.key(0), model, 4000, padding), int)
    for member, n in enumerate(lengths):
        joint = joint_of(h[member, :n], edges[: n - 1], np.ones(n - 1), table)
        assert_allclose(result.log_z[member], joint.log_z, atol=1e-5)
        assert_allclose(result.entropy[member], -np.sum(joint.p * np.log(joint.p)), atol=1e-5)
        assert_allclose(result.factor_marginals[member, 0], joint.marginal((0, 1)), atol=1e-6)
        assert_allclose(best.log_weight[member], joint.log_z + np.log(joint.p.max()), atol=1e-5)
        found = log_weight(
            h[member, :n], edges[: n - 1], np.ones(n - 1), table, best.state[member, :n]
        )
        assert_allclose(found, best.log_weight[member], atol=1e-5)
        pairs = np.bincount(drawn[member, :, :2] @ [3, 1], minlength=9) / 4000
        assert_allclose(pairs, joint.marginal((0, 1)).ravel(), atol=0.025)


def test_the_mode_of_a_grid_is_bounded_and_close_to_a_cut():
    """With two states and attraction, a minimum cut is exact. The other states are forbidden."""
    rng, edges = np.random.default_rng(3), mf.grid_edges(30, 41)
    edges = rng.permutation(edges)[5:]
    h, w = rng.normal(size=(1230, 12)), rng.uniform(0, 2, len(edges))
    h[:, 2:] = -np.inf
    graph = nx.Graph([(*edge, {"capacity": x}) for edge, x in zip(edges.tolist(), w)])
    for site, gain in enumerate(h[:, 1] - h[:, 0]):
        graph.add_edge(site, "on" if gain > 0 else "off", capacity=abs(gain))
    best = h.max(axis=1).sum() - nx.minimum_cut_value(graph, "on", "off")
    for table in np.eye(12) - 1, -np.minimum(DISTANCES, 3), -DISTANCES:
        found = mf.mode(mf.SparsePotts(h, edges, w, table))
        assert_allclose(found.log_weight, log_weight(h, edges, w, table, found.state), atol=1e-2)
        assert best - 0.2 < found.log_weight < best + 1e-2 < found.bound + 2e-2 < best + 1


def test_annealing_takes_over_where_frustration_leaves_the_relaxation_loose():
    edges, h = mf.grid_edges(27, 27), np.tile([0, 0, -np.inf, -np.inf], (729, 1))
    w = np.random.default_rng(0).choice([-1.0, 1.0], len(edges))
    found = mf.mode(mf.SparsePotts(h, edges, w, 2 * np.eye(4) - 1))
    assert 1.33 * 729 < found.log_weight < found.bound


def test_training_recovers_the_table():
    rng, edges = np.random.default_rng(4), mf.grid_edges(4)
    h, table = np.zeros((4, 3)), rng.normal(size=(3, 3))
    truth = joint_of(h, edges, np.ones(3), table)
    start = mf.SparsePotts(h, edges, np.ones(3), np.zeros((3, 3)))
    model = mf.train(start, oracles.draw_states(truth, 5000), mf.Exact(), steps=200).model
    learned = joint_of(*map(np.asarray, (model.h, edges, model.w, model.compatibility)))
    assert np.sum(truth.p * np.log(truth.p / learned.p)) < 0.01


def test_it_is_saved(tmp_path):
    model = mf.SparsePotts([[0, -np.inf], [1, 2]], [[1, 0]], [[0.5], [1]], [[0, 1], [2, 3]], 4)
    mf.save(model, tmp_path / "m.npz")
    jax.tree.map(assert_array_equal, mf.load(tmp_path / "m.npz"), model)
    assert jnp.array_equal(model.replace(w=[2]).compatibility, model.compatibility)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(3), [[0, 1]], [1]), "N variables of K"),
        ((np.zeros((3, 2)), [[0, 1]], [1, 2]), "there are 1 edges"),
        ((np.zeros((3, 2)), [[0, 1]], [1], np.eye(3)), r"end in \(2, 2\)"),
        ((np.zeros((3, 2)), [[0, 1]], [1], [[0, -np.inf], [0, 0]]), "must be finite"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        mf.SparsePotts(*arguments)
