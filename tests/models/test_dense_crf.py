import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.datasets import load_sample_image

import mfjax as mf
from mfjax.interactions.filters.kernel import _KEPT
from mfjax.interactions.filters.permutohedral import Permutohedral
from mfjax.interactions.filters.separable import Separable, grid_axes
from tests import oracles

RNG = np.random.default_rng(0)
IMAGE = load_sample_image("china.jpg")[:420:10, :600:12]  # just too large for exact kernels
H = (IMAGE - IMAGE.mean(axis=(0, 1))) @ RNG.normal(0, 0.01, (3, 3)) + RNG.normal(size=(42, 50, 3))
PLACES = np.indices((42, 50)).reshape(2, -1).T
FEATURES = [PLACES / 3, np.hstack([PLACES / 80, IMAGE.reshape(-1, 3) / 13])]
W, TABLE = np.array([1.0, 2.0]), np.eye(3) + 0.2 * np.eye(3)[::-1]
MODEL = mf.DenseCRF.from_image(H, IMAGE, W, TABLE)


def stepped(h, matrix, table, steps):
    marginals = softmax(h, axis=1)
    for _ in range(steps):
        marginals = softmax(h + matrix @ marginals @ table, axis=1)
    return marginals


@pytest.mark.parametrize("axes", [1, 3, 6])
def test_a_lattice_is_symmetric_and_hollow_however_sparse(axes):
    @jax.jit
    def matrix(points):
        return Permutohedral.of(points).sums(jnp.eye(len(points)))

    for spread in 0.3, 1, 30:
        points = np.random.default_rng(axes).normal(-1, spread, (70, axes))
        found, exact = matrix(points), oracles.crf_matrix([points], [1], normalize=False)
        assert_allclose(found, found.T, atol=1e-6)
        assert_allclose(np.diagonal(found), 0, atol=1e-6)
        assert found.min() > -1e-6
        assert_allclose(found.sum(), exact.sum(), rtol=0.15, atol=1)


def test_a_grid_is_recognised_and_convolved():
    points = np.indices((4, 5, 6)).reshape(3, -1).T[:, [2, 0, 1]] * [0.9, -1.3, 0.2] + 7
    rows = np.random.default_rng(0).random((120, 2))
    found = jax.jit(Separable.sums)(Separable.of(jnp.array(points), grid_axes(points)), rows)
    assert_allclose(found, oracles.crf_matrix([points], [1], False) @ rows, rtol=2e-3)
    assert grid_axes(points[:-1]) is grid_axes(points**2) is grid_axes(0 * points) is None
    assert grid_axes(np.hstack([points, rows])) is grid_axes(points[:, [0, 0, 1, 2]]) is None


def test_filters_are_close_to_the_exact_kernels():
    matrix, h = oracles.crf_matrix(FEATURES, W), H.reshape(-1, 3)
    result = mf.infer(MODEL)
    assert result.converged and result.method == mf.Naive()
    exact = stepped(h, matrix, TABLE, 100)
    assert (
        abs(result.marginals - exact).mean() < 0.005 < abs(softmax(h, axis=1) - exact).mean() / 20
    )
    log_z = np.sum(exact * (h - np.log(exact) + matrix @ exact @ TABLE / 2))
    assert_allclose(result.log_z, log_z, rtol=2e-3)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_small_model_has_the_exact_kernels(normalize):
    h, features = H[:6, :5].reshape(-1, 3), [f.reshape(42, 50, -1)[:6, :5] for f in FEATURES]
    matrix = oracles.crf_matrix([f.reshape(30, -1) for f in features], W / 4, normalize)
    model = mf.DenseCRF.from_image(h, IMAGE[:6, :5], W / 4, normalize=normalize)
    found = mf.infer(model, solver=mf.Unrolled(3)).marginals
    assert_allclose(found, stepped(h, matrix, np.eye(3), 3), atol=1e-5)


@pytest.mark.float64
@pytest.mark.parametrize("solver", [None, mf.Unrolled(3)], ids=str)
def test_gradients_through_a_batch_of_filters(solver):
    images, rng = np.stack([IMAGE, IMAGE[::-1]]), np.random.default_rng(1)
    weights = rng.normal(size=(2, 2100, 3))

    @jax.jit
    @jax.value_and_grad
    def loss(point, images):
        model = mf.DenseCRF.from_image(point[0], images, *point[1:])
        result = mf.infer(model, solver=solver)
        return jnp.sum(weights * result.marginals) + result.log_z.sum() / 100

    point = [H, W, TABLE]
    for place, slope in enumerate(loss(point, images)[1]):
        change = rng.normal(size=slope.shape)
        moved = lambda x, i=place: loss([*point[:i], x, *point[i + 1 :]], images)[0]  # noqa: E731
        expected = oracles.slope(moved, point[place], change)
        assert_allclose(np.sum(slope * change), expected, rtol=1e-4)


def test_the_derivative_in_a_width_is_close_to_the_true_one():
    marginals = softmax(H.reshape(-1, 3), axis=1)

    def energy(scale):
        model = mf.DenseCRF(np.zeros((2100, 3)), [scale * FEATURES[1]], [1])
        return -mf.free_energy(model, mf.Naive(), marginals)

    def exact(scale):
        return np.sum(marginals * (oracles.crf_matrix([scale * FEATURES[1]], [1]) @ marginals)) / 2

    assert_allclose(jax.jit(jax.grad(energy))(1.0), oracles.slope(exact, 1, 1), rtol=0.25)


def test_a_filter_lives_as_long_as_its_features():
    model, before = mf.DenseCRF.from_image(H, IMAGE, W, TABLE), len(_KEPT)
    assert model.plans()["kernels"][1] is model.replace(h=-model.h).plans()["kernels"][1]
    del model
    gc.collect()
    assert len(_KEPT) <= before


def test_the_mode_beats_the_likeliest_labels():
    matrix, h = oracles.crf_matrix(FEATURES, W), H.reshape(-1, 3)

    def log_weight(labels):
        chosen = np.eye(3)[np.asarray(labels, int)]
        return np.sum(chosen * (h + matrix @ chosen @ TABLE / 2))

    best = mf.mode(MODEL)
    assert_allclose(best.log_weight, log_weight(best.state), rtol=2e-3)
    assert log_weight(best.state) > log_weight(stepped(h, matrix, TABLE, 50).argmax(axis=1))


@pytest.mark.parametrize("method", [mf.TAP(), mf.Bethe(), mf.Gibbs(), mf.Exact()], ids=str)
def test_what_needs_each_coupling_is_refused(method):
    with pytest.raises(ValueError, match=r"Use one of Naive\(\)\.|Name no method"):
        mf.infer(MODEL, method)


@pytest.mark.parametrize("table", [None, TABLE])
def test_it_is_saved(table, tmp_path):
    mf.save(model := MODEL.replace(compatibility=table, normalize=False), tmp_path / "m.npz")
    jax.tree.map(assert_array_equal, mf.load(tmp_path / "m.npz"), model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mf.DenseCRF(MODEL.h, FEATURES[0], [1]), r"Pass \[features\]"),
        (lambda: mf.DenseCRF(MODEL.h, [FEATURES[0].T], [1]), "transpose"),
        (lambda: mf.DenseCRF(MODEL.h, FEATURES, [1]), "there are 2 kernels"),
        (lambda: mf.DenseCRF(MODEL.h, FEATURES, W, np.tri(3)), "not symmetric"),
        (lambda: mf.DenseCRF(MODEL.h, [np.zeros((2100, 11))], [1]), "the limit is 10"),
        (lambda: mf.DenseCRF.from_image(H.T, IMAGE), "move them last"),
        (lambda: mf.DenseCRF.from_image(H, IMAGE / 255), r"Pass 255 \* image"),
        (lambda: mf.DenseCRF.from_image(H, IMAGE, smoothness_width=0), "above 0"),
        (lambda: mf.sample(jax.random.key(0), MODEL, 1), "does not apply"),
        (lambda: mf.estimate_error(MODEL), "no second opinion"),
        (MODEL.to_factor_graph, "has no tables"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
