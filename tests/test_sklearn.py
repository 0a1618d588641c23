import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from mfjax.sklearn import BoltzmannMachine, RestrictedBoltzmannMachine

RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=600)
DATA = (LABELS[:, None] ^ (RNG.random((600, 6)) < 0.1)).astype(float)
# The log-likelihood of the mixture that made the data.
TRUTH = np.log(sum(np.where(c == DATA, 0.9, 0.1).prod(axis=1) / 2 for c in (0, 1))).mean()


@pytest.mark.parametrize(
    ("estimator", "by_chance"),
    [
        (BoltzmannMachine(penalty=0.1, stage="mean-field", binarize=0.5), False),
        (RestrictedBoltzmannMachine(2, n_iter=1, binarize=0.5), True),
    ],
)
def test_the_estimator_checks(estimator, by_chance):
    random = {"check_sample_weight_equivalence_on_dense_data": "minibatches are drawn at random"}
    outcomes = check_estimator(
        estimator, expected_failed_checks=random if by_chance else {}, on_skip=None
    )
    assert sum(outcome["status"] == "passed" for outcome in outcomes) > 35


@pytest.mark.parametrize("machine", [BoltzmannMachine(), RestrictedBoltzmannMachine(2)])
def test_score_sample_and_impute(machine):
    machine.fit(DATA)
    assert_allclose(machine.score(DATA), TRUTH, atol=0.05)
    drawn = machine.sample(4000)
    assert_allclose(np.corrcoef(drawn.T), np.corrcoef(DATA.T), atol=0.1)
    assert set(drawn.flat) == {0, 1}
    gaps = np.array([[np.nan, 1, 1, 1, 1, np.nan], [0, 0, np.nan, 0, 0, 0]])
    assert machine.impute(gaps).tolist() == [[1] * 6, [0] * 6]
    with pytest.raises(ValueError, match="binarize"):
        machine.score(DATA / 2)


def test_partial_fit_goes_on():
    machine = BoltzmannMachine(penalty=0.01).partial_fit(DATA[:300]).partial_fit(DATA[300:])
    assert_allclose(machine.model_.w, BoltzmannMachine(penalty=0.01).fit(DATA).model_.w)
    machine = RestrictedBoltzmannMachine(2, batch_size=10)
    scores = [machine.partial_fit(DATA).score(DATA) for _ in range(40)]
    assert scores[0] + 0.5 < scores[-1]


def test_a_pipeline_in_a_grid_search():
    pipeline = make_pipeline(RestrictedBoltzmannMachine(2), LogisticRegression())
    search = GridSearchCV(pipeline, {"restrictedboltzmannmachine__method": ["gibbs", "tap"]}, cv=2)
    assert search.fit(DATA, LABELS).cv_results_["mean_test_score"].min() > 0.97
