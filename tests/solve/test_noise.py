import jax
import numpy as np
from scipy import stats

from mfjax.solve.noise import uniform


def test_draws_are_uniform_independent_and_inside_the_ends():
    draws = np.array([uniform(jax.random.key(seed), (100_001,), np.float32) for seed in range(8)])
    assert draws.min() > 0 and draws.max() < 1
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    # The two words of one hash lie half the array apart.
    halves = np.corrcoef([*draws[:, :50_000], *draws[:, 50_001:]])
    assert np.abs(halves - np.eye(16)).max() < 4 / 50_000**0.5
