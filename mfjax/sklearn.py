"""Boltzmann machines as scikit-learn estimators."""

from typing import Any, Self

import jax
import numpy as np

from mfjax.inference import infer
from mfjax.learning.data import as_table, as_weights
from mfjax.learning.fitting import MOST_EXACT, fit
from mfjax.learning.likelihood import log_likelihood, pseudo_log_likelihood
from mfjax.learning.training import train
from mfjax.methods.base import Method
from mfjax.methods.exact.method import Exact
from mfjax.methods.support import method_named
from mfjax.models.rbm import RBM
from mfjax.sampling import MOST_LISTED, sample

try:
    from sklearn.base import (
        BaseEstimator,
        ClassNamePrefixFeaturesOutMixin,
        DensityMixin,
        TransformerMixin,
    )
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:
    raise ImportError(
        "The estimators need scikit-learn. Install it with `pip install scikit-learn`."
    ) from None

IMPUTING_CHAINS, IMPUTING_SWEEPS = 128, 40


class _Machine(DensityMixin, BaseEstimator):
    """Data is 0/1, ±1 or boolean, with NaN for what is missing; answers use the same coding."""

    binarize: float | None
    random_state: Any
    model_: Any

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each row's exact log-likelihood if that is cheap, else its pseudo-log-likelihood.

        For the latter, missing values are first set to their likelier state.
        """
        rows = self._rows(X)
        if self._is_small():
            return np.asarray(log_likelihood(self.model_, rows, Exact()))
        return np.asarray(pseudo_log_likelihood(self.model_, self._filled(rows)))

    def score(self, X: Any, y: Any = None) -> float:
        return float(self.score_samples(X).mean(dtype=float))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw rows, by chains that start at rows of the training data unless they can be exact."""
        check_is_fitted(self)
        rng = check_random_state(self.random_state if random_state is None else random_state)
        starts = self._with_hidden(self._examples[rng.randint(len(self._examples), size=n_samples)])
        init = None if 2**self.model_.size <= MOST_LISTED else starts
        drawn = sample(jax.random.key(rng.randint(2**31)), self.model_, n_samples, init=init)
        return self._decoded(np.asarray(drawn)[:, : self.n_features_in_])

    def impute(self, X: Any) -> np.ndarray:
        """Return `X` with each NaN replaced by its likelier state, given the rest of its row."""
        return self._decoded(self._filled(self._rows(X)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _is_small(self) -> bool:
        raise NotImplementedError

    def _spins(self, X: Any, reset: bool, fewest: int = 1) -> np.ndarray:
        X = validate_data(
            self,
            X,
            reset=reset,
            ensure_all_finite="allow-nan",
            dtype=float,
            ensure_min_samples=fewest,
        )
        if self.binarize is not None:
            X = np.where(np.isnan(X), np.nan, self.binarize < X)
        try:
            spins = as_table(X, categorical=False).values
        except ValueError as error:
            raise ValueError(f"{error} Or set `binarize` to a threshold.") from None
        if reset:
            self._low = -1 if (X == -1).any() else 0
            self._examples = spins[:: max(1, len(spins) // 1000)]
        return spins

    def _rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._coded(self._spins(X, reset=False))

    def _coded(self, spins: np.ndarray) -> np.ndarray:
        return np.where(spins < 0, self.model_.CODING[0], spins)

    def _decoded(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows > 0, 1.0, self._low)

    def _with_hidden(self, spins: np.ndarray) -> np.ndarray:
        return self.model_.with_hidden(np.where(spins <= 0, self.model_.CODING[0], spins))

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        likelier = np.where(
            self._posterior(rows)[:, : rows.shape[1]] > 0.5, 1, self.model_.CODING[0]
        )
        return np.where(np.isnan(rows), likelier, rows)

    def _posterior(self, rows: np.ndarray) -> np.ndarray:
        """Return P(unit = 1) given each row that has gaps, and NaN for the other rows."""
        gaps, chances = np.isnan(rows).any(axis=1), np.full((len(rows), self.model_.size), np.nan)
        evidence = self._with_hidden(rows[gaps])
        if gaps.any() and self._is_small():
            chances[gaps] = infer(self.model_, Exact(), evidence).marginals[..., 1]
        elif gaps.any():
            starts = np.full((IMPUTING_CHAINS, self.model_.size), np.nan)
            drawn = sample(
                jax.random.key(0), self.model_, IMPUTING_CHAINS, evidence, starts, IMPUTING_SWEEPS
            )
            chances[gaps] = (drawn > 0).mean(axis=1)
        return chances

    def _seed(self) -> int:
        return check_random_state(self.random_state).randint(2**31)


class BoltzmannMachine(_Machine):
    """A fully visible Boltzmann machine, fitted by `mfjax.fit`.

    Args:
        penalty, l1, stage: As in `mfjax.fit`.
        binarize: If set, values above it count as 1 and the others as 0.
        random_state: For the folds, the chains and `sample`.

    Attributes:
        model_: The `Ising` model, on spins.
        report_: What `mfjax.fit` reported.
    """

    def __init__(
        self,
        penalty: float | None = None,
        l1: bool = False,
        stage: str | None = None,
        binarize: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.penalty, self.l1, self.stage = penalty, l1, stage
        self.binarize, self.random_state = binarize, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        spins = self._spins(X, reset=True, fewest=2)
        return self._fit(spins, as_weights(sample_weight, len(spins)))

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add rows, and fit to all that have been seen. They are kept, at a byte for each value."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        spins, seen = self._spins(X, reset=False), np.where(self._seen == 0, np.nan, self._seen)
        return self._fit(
            np.vstack([seen, spins]),
            np.append(self._weights, as_weights(sample_weight, len(spins))),
        )

    def _fit(self, spins: np.ndarray, weights: np.ndarray) -> Self:
        names = tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None
        table = as_table(spins)._replace(names=names)
        self.report_ = fit(
            table,
            penalty=self.penalty,
            l1=self.l1,
            stage=self.stage,
            weights=weights,
            seed=self._seed(),
            progress=False,
        )
        self.model_, self._seen, self._weights = (
            self.report_.model,
            np.nan_to_num(spins).astype(np.int8),
            weights,
        )
        return self

    def _is_small(self) -> bool:
        return self.model_.size <= MOST_EXACT


class RestrictedBoltzmannMachine(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Machine):
    """A restricted Boltzmann machine, trained by `mfjax.train`.

    Args:
        n_components: The number of hidden units.
        method: "gibbs" for persistent chains, "naive", "tap", "plefka3" or "exact"; or a method.
        n_iter: Passes over the data. By default, 30 or enough for 10,000 updates.
        batch_size: Rows in each update.
        learning_rate: Where the rate starts, from which it falls to 0. By default it follows the
            number of units and the batch size.
        binarize: If set, values above it count as 1 and the others as 0.
        random_state: For the start, the minibatches, the chains and `sample`.

    Attributes:
        model_: The `RBM`.
        history_: That of the last call to `fit` or `partial_fit`.
    """

    _state: Any

    def __init__(
        self,
        n_components: int = 256,
        method: str | Method = "gibbs",
        n_iter: int | None = None,
        batch_size: int = 100,
        learning_rate: float | None = None,
        binarize: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_components, self.method, self.n_iter, self.batch_size = (
            n_components,
            method,
            n_iter,
            batch_size,
        )
        self.learning_rate, self.binarize, self.random_state = learning_rate, binarize, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        spins = self._begin(X)
        per_pass = -(-len(spins) // self.batch_size)
        steps = max(10_000, 30 * per_pass) if self.n_iter is None else self.n_iter * per_pass
        return self._train(spins, sample_weight, steps)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Make one pass over `X`, going on from the last."""
        spins = self._spins(X, reset=False) if self.__sklearn_is_fitted__() else self._begin(X)
        return self._train(spins, sample_weight, -(-len(spins) // self.batch_size))

    def transform(self, X: Any) -> np.ndarray:
        """Return the probability that each hidden unit is on, given each row."""
        rows = self._rows(X)
        chances = np.asarray(jax.nn.sigmoid(self.model_.hidden_odds(rows)), float)
        return np.where(np.isnan(chances), self._posterior(rows)[:, rows.shape[1] :], chances)

    @property
    def components_(self) -> np.ndarray:
        """The weights as (n_components, n_features)."""
        return np.asarray(self.model_.w).T

    @property
    def _n_features_out(self) -> int:
        return self.model_.size - self.n_features_in_

    def _begin(self, X: Any) -> np.ndarray:
        if min(self.n_components, self.batch_size) < 1:
            raise ValueError("n_components and batch_size must be 1 or more.")
        spins = self._spins(X, reset=True)
        self.model_, self._state = RBM.start((spins + 1) / 2, self.n_components, self._seed()), None
        return spins

    def _train(self, spins: np.ndarray, weights: Any, steps: int) -> Self:
        method = method_named(self.method) if isinstance(self.method, str) else self.method
        self.model_, self.history_, self._state = train(
            self.model_,
            self._coded(spins),
            method,
            steps=steps,
            batch_size=self.batch_size,
            weights=weights,
            learning_rate=self.learning_rate,
            state=self._state,
            seed=self._seed(),
            progress=False,
        )
        return self

    def _is_small(self) -> bool:
        return min(self.model_.w.shape) <= 16
