import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfjax as mf
from mfjax import plot
from tests import oracles


@pytest.fixture
def axes():
    figure = plot.Figure()
    yield figure.subplots()
    figure.savefig(io.BytesIO(), format="png")


@pytest.mark.float64
def test_error_by_order(axes):
    h, w = oracles.glass(5, 0.3)
    plot.error_by_order(axes, mf.Ising(h, w), orders=(0, 2))
    uncoupled = np.abs(np.tanh(h) - oracles.ising(h, w).mean).mean() / 2
    first, second = axes.lines[0].get_ydata()
    assert_allclose(first, uncoupled)
    assert second < uncoupled / 10


def test_names_stay_text(axes):
    plot.couplings(axes, mf.Ising([0, 0], [[5, -1], [-1, 0]], names=[r"$\bad{$", "a\x1bb"]))
    assert [label.get_text() for label in axes.get_xticklabels()] == [r"$\bad{$", "ab"]
    assert axes.images[0].get_array().tolist() == [[0, -1], [-1, 0]]


def test_the_contact_map_leaves_out_neighbours(axes):
    distance = abs(np.arange(20) - np.arange(20)[:, None])
    plot.contact_map(axes, -distance, known=distance == 9)
    x, y = axes.collections[1].get_offsets().T
    assert (len(x), abs(x - y).min(), x.min()) == (40, 4, 1)


@pytest.mark.float64
def test_the_exact_leaf_is_vertical(axes):
    plot.leaves(axes, [0.5, 0.5], [mf.Naive()])
    exact, naive = (line.get_xdata() for line in axes.lines)
    assert_allclose(exact, 0.5)
    assert np.ptp(naive) > 0.1


@pytest.mark.float64
def test_filters_are_the_columns_of_w(axes):
    a, b, w = oracles.rbm(6, 3)
    plot.filters(axes, mf.RBM(a, b, w), (2, 3))
    assert_allclose(axes.images[0].get_array()[:2, 4:7].ravel(), w[:, 1] / abs(w[:, 1]).max())


def test_moments_and_learning_curves(axes):
    rows = np.random.default_rng(0).choice([-1, 1], (50, 3))
    plot.moments(axes, rows, -rows)
    assert_allclose(axes.collections[1].get_offsets(), np.outer(rows.mean(axis=0), [1, -1]))
    held_out = {"validation_step": np.array([2]), "validation_loss": np.array([0.7])}
    plot.learning_curve(axes, {"loss": np.array([1.0, 0.5])} | held_out)
    assert axes.lines[-1].get_xydata().tolist() == [[2, 0.7]]


def test_moments_are_drawn_in_the_coding_of_the_data(axes):
    rows = np.random.default_rng(0).random((50, 3)) < 0.3
    plot.moments(axes, rows, 2 * rows - 1)
    for points in axes.collections:
        assert_allclose(*points.get_offsets().T)
    assert_allclose(axes.collections[1].get_offsets()[:, 0], rows.mean(axis=0))


def test_a_network_keeps_its_names_and_signs(axes):
    w = oracles.dense(4, [(0, 1), (1, 2)], [0.5, -1])
    plot.network(axes, mf.Ising(np.zeros(4), w, names=["a", r"$\bad{$", "c", "alone"]))
    places = {text.get_text(): text.get_position() for text in axes.texts}
    lines = {line.get_label(): line.get_segments() for line in axes.collections[:2]}
    assert_allclose(lines["positive"], [[places["a"], places[r"$\bad{$"]]])
    assert_allclose(lines["negative"], [[places[r"$\bad{$"], places["c"]]])
