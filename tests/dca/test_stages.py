import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import mfjax as mf
from tests import oracles
from tests.dca.test_contacts import family


@pytest.mark.parametrize(("n", "q"), [(6, 4), (14, 21)])
def test_the_pseudolikelihood_is_at_its_minimum_under_the_published_penalty(n, q):
    rows = family(600, n, q)
    found, one = mf.fit_family(rows), np.eye(q)[rows]

    def slope(h, w):
        errors = softmax(h + np.einsum("ijab,rjb->ria", w, one), axis=2) - one
        pairs = np.einsum("r,ria,rjb->ijab", found.weights, errors, one)
        pairs = pairs + pairs.transpose(1, 0, 3, 2) + 2 * 0.2 * (n - 1) * w
        return np.linalg.norm(oracles.zero_sum(pairs)[np.triu_indices(n, 1)])

    h, w = np.asarray(found.model.h, float), np.asarray(found.model.w, float)
    assert (found.stage, found.identity) == ("pseudolikelihood", 0.8)
    assert slope(h, w) < 0.02 * slope(h, 0 * w)


def test_samples_of_matched_moments_have_the_familys_pairs(tmp_path):
    rows = family(800, 8, 4)
    (path := tmp_path / "a.txt").write_text("\n".join(map("".join, np.array([*"ACGU"])[rows])))
    found = mf.fit_family(path, stage="moments", identity=1)
    drawn = np.array([[*text] for text in found.sample(5000, sweeps=50)])
    own = np.cov((drawn[..., None] == [*"ACGU"]).reshape(5000, -1).T)
    expected = np.cov(np.eye(4)[rows].reshape(800, -1).T, aweights=found.weights)
    assert found.converged and abs(own - expected).max() < 0.015


def test_mutants_by_name():
    h, w = oracles.potts(4, 3)
    model = mf.Potts(h, w, names=["A5", "C6", "-", "A9"], labels=["-AC"] * 4)
    energy = oracles.Joint([3] * 4, oracles.potts_factors(h, w)).p.reshape([3] * 4)
    expected = np.log([energy[2, 2, 0, 1], energy[2, 1, 0, 2]] / energy[1, 2, 0, 1])
    assert_allclose(
        mf.mutation_effects(model, mutants=["A5C", "a5c, C6A:A9C"]), expected, atol=1e-5
    )
    causes = {"C5A": "has A", "A7C": "no match column", "A5C:A5C": "twice", "A5": "Write A42G"}
    for mutant, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            mf.mutation_effects(model, mutants=mutant)


def test_an_option_of_another_stage_is_refused():
    with pytest.raises(ValueError, match="takes no pseudocount"):
        mf.fit_family(family(20, 4, 3), stage="moments", pseudocount=0.5)
