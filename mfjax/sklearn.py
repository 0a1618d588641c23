"""Boltzmann machines as scikit-learn estimators."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from mfjax.learning.data import Table, as_weights
from mfjax.learning.fitting import MAX_EXACT, fit
from mfjax.learning.imputation import likeliest, posterior
from mfjax.learning.likelihood import log_likelihood, pseudo_log_likelihood
from mfjax.learning.recipes import default_rate
from mfjax.learning.repeats import MAX_COPIES, Counted
from mfjax.learning.strays import third_value
from mfjax.learning.training import TrainState, train
from mfjax.methods.base import Method
from mfjax.methods.compatibility import method_named
from mfjax.methods.default.choice import exact_if_affordable
from mfjax.methods.exact.method import Exact
from mfjax.models.rbm import RBM
from mfjax.sampling import sample
from mfjax.solve.memory import require_memory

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

RandomState = int | np.random.RandomState | None

EXAMPLES = 1000  # rows of the training data that are kept for chains to start from
LONGEST_PASS = 100_000  # rows that weights may lengthen a pass to
MAX_REPORTS = 100
HALVING_STEPS = 50  # after which `partial_fit` has halved its rate


class _Machine(DensityMixin, BaseEstimator):
    """Data is 0/1, ±1 or boolean, with NaN for what is missing; answers use the same coding."""

    binarize: float | None
    random_state: RandomState
    model_: Any

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Return each row's exact log-likelihood if that is cheap, else its pseudo-log-likelihood.

        For the latter, missing values are first set to their likelier state.
        """
        rows = self._rows(X)
        if self._is_small():
            return np.asarray(log_likelihood(self.model_, rows, Exact()))
        return np.asarray(pseudo_log_likelihood(self.model_, self._filled(rows)))

    def score(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the weighted mean of `score_samples`."""
        scores = self.score_samples(X).astype(float)
        return float(np.average(scores, weights=as_weights(sample_weight, len(scores))))

    def sample(self, n_samples: int = 1, random_state: RandomState = None) -> np.ndarray:
        """Draw rows, by chains that start at rows of the training data unless they can be exact."""
        check_is_fitted(self)
        rng = check_random_state(self.random_state if random_state is None else random_state)
        starts = self._with_hidden(self._examples[rng.randint(len(self._examples), size=n_samples)])
        init = None if exact_if_affordable(Exact(), self.model_.outline, None) else starts
        drawn = sample(jax.random.key(rng.randint(2**31)), self.model_, n_samples, init=init)
        return self._decoded(np.asarray(drawn)[:, : self.n_features_in_])

    def impute(self, X: ArrayLike) -> np.ndarray:
        """Return `X` with each NaN replaced by its likelier state, given the rest of its row."""
        return self._decoded(self._filled(self._rows(X)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _is_small(self) -> bool:
        raise NotImplementedError

    def _validated(self, X: ArrayLike, reset: bool = False, fewest: int = 1) -> np.ndarray:
        table = validate_data(
            self,
            X,
            reset=reset,
            accept_sparse="csr",
            ensure_all_finite="allow-nan",
            dtype=(np.float64, np.float32),
            ensure_min_samples=fewest,
        )
        if isinstance(table, np.ndarray):
            return table
        needed = 5 * table.shape[0] * table.shape[1] * table.dtype.itemsize
        require_memory(
            needed, "This table", "Pass fewer rows at a time, to partial_fit.", host=True
        )
        return table.toarray()

    def _spins(self, X: np.ndarray) -> np.ndarray:
        if self.binarize is None and (place := third_value(X, np.ones(len(X)))):
            raise ValueError(
                f"X{list(place)} is {X[place]:g}, but the data must be 0/1 or -1/1, with NaN for "
                "what is missing. Set `binarize` to a threshold."
            )
        spins = ((self.binarize or 0) < X) * np.float32(2) - 1
        return np.where(np.isnan(X), np.nan, spins)

    def _counted(self, X: np.ndarray, weights: ArrayLike | None, reset: bool) -> Counted:
        data = Counted.of(self._spins(X), as_weights(weights, len(X)))
        if reset:
            self._low = -1 if self.binarize is None and (X == -1).any() else 0
            self._examples, self._dtype = data.drawn(EXAMPLES).astype(np.float16), X.dtype
        return data

    def _rows(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return self._coded(self._spins(self._validated(X)))

    def _coded(self, spins: np.ndarray) -> np.ndarray:
        return np.where(spins < 0, self.model_.variables.coding[0], spins)

    def _decoded(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows > 0, 1, self._low).astype(self._dtype)

    def _with_hidden(self, spins: np.ndarray) -> np.ndarray:
        return self.model_.with_hidden(np.where(spins <= 0, self.model_.variables.coding[0], spins))

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        variables = self.model_.variables
        return variables.coded(likeliest(self.model_, variables.numbered(rows)))

    def _seed(self) -> int:
        return check_random_state(self.random_state).randint(2**31)


class BoltzmannMachine(_Machine):
    """A fully visible Boltzmann machine, fitted by `mfjax.fit` to binary rows (samples, N).

    Args:
        penalty: As for `mfjax.fit`.
        l1: As for `mfjax.fit`.
        stage: As for `mfjax.fit`.
        binarize: If set, values above it count as 1 and the others as 0.
        random_state: For the folds, the chains and `sample`.
        sparse: As for `mfjax.fit`.

    Attributes:
        model_ (Ising): The model, on spins.
        report_ (Fit): What `mfjax.fit` reported.

    Examples:
        >>> from mfjax.sklearn import BoltzmannMachine
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> round(BoltzmannMachine(penalty=0).fit(data).score(data), 3)
        -1.28
    """

    def __init__(
        self,
        penalty: float | None = None,
        l1: bool = False,
        stage: str | None = None,
        binarize: float | None = None,
        random_state: RandomState = 0,
        sparse: bool = False,
    ) -> None:
        self.penalty, self.l1, self.stage, self.sparse = penalty, l1, stage, sparse
        self.binarize, self.random_state = binarize, random_state

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to the rows of `X`, each of which counts as `sample_weight` copies."""
        X = self._validated(X, reset=True, fewest=2)
        return self._fit(self._counted(X, sample_weight, reset=True))

    def partial_fit(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows, and fit to all that have been seen. They are kept, at two bytes for a value."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        X = self._validated(X)
        weights = np.append(self._seen.counts, as_weights(sample_weight, len(X)))
        return self._fit(Counted.of(np.vstack([self._seen.rows, self._spins(X)]), weights))

    def _fit(self, data: Counted) -> Self:
        names = tuple(self.feature_names_in_) if hasattr(self, "feature_names_in_") else None
        self.report_ = fit(
            Table(data.rows, names),
            penalty=self.penalty,
            l1=self.l1,
            sparse=self.sparse,
            stage=self.stage,
            weights=data.counts,
            seed=self._seed(),
            progress=False,
        )
        self.model_, self._seen = (
            self.report_.model,
            data._replace(rows=data.rows.astype(np.float16)),
        )
        return self

    def _is_small(self) -> bool:
        return self.model_.size <= MAX_EXACT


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
        verbose: Whether to print the pseudo-log-likelihood after each pass, up to 100 times.

    Attributes:
        model_ (RBM): The machine.
        history_ (dict): That of the last call to `fit` or `partial_fit`.

    Examples:
        >>> from mfjax.sklearn import RestrictedBoltzmannMachine
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> RestrictedBoltzmannMachine(n_components=4, n_iter=5).fit_transform(data).shape
        (100, 4)
    """

    _state: TrainState | None

    def __init__(
        self,
        n_components: int = 256,
        method: str | Method = "gibbs",
        n_iter: int | None = None,
        batch_size: int = 100,
        learning_rate: float | None = None,
        binarize: float | None = None,
        random_state: RandomState = 0,
        verbose: int = 0,
    ) -> None:
        self.n_components, self.method, self.verbose = n_components, method, verbose
        self.n_iter, self.batch_size = n_iter, batch_size
        self.learning_rate, self.binarize, self.random_state = learning_rate, binarize, random_state

    def fit(self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Train on the rows of `X`, each of which counts as `sample_weight` copies."""
        data = self._begin(X, sample_weight)
        per_pass = self._pass_length(data)
        steps = max(10_000, 30 * per_pass) if self.n_iter is None else self.n_iter * per_pass
        return self._train(data, steps, lambda step: 1 - step / steps)

    def partial_fit(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Make one pass over `X`, going on from the last at a rate that keeps falling."""
        if self.__sklearn_is_fitted__():
            data = self._counted(self._validated(X), sample_weight, reset=False)
        else:
            data = self._begin(X, sample_weight)
        return self._train(
            data, self._pass_length(data), lambda step: 1 / (1 + step / HALVING_STEPS)
        )

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return the probability that each hidden unit is on, given each row."""
        check_is_fitted(self)
        X = self._validated(X)
        rows = self._coded(self._spins(X))
        probs = np.array(jax.nn.sigmoid(self.model_.hidden_odds(rows)), X.dtype)
        if (gaps := np.isnan(rows).any(axis=1)).any():
            probs[gaps] = posterior(self.model_, rows[gaps])[:, rows.shape[1] :, 1]
        return probs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def components_(self) -> np.ndarray:
        """The weights as (n_components, n_features)."""
        return np.asarray(self.model_.w).T

    @property
    def _n_features_out(self) -> int:
        return self.model_.size - self.n_features_in_

    def _begin(self, X: ArrayLike, weights: ArrayLike | None) -> Counted:
        if min(self.n_components, self.batch_size, 1 if self.n_iter is None else self.n_iter) < 1:
            raise ValueError("n_components, n_iter and batch_size must be 1 or more.")
        data = self._counted(self._validated(X, reset=True), weights, reset=True)
        start = RBM.start((data.rows + 1) / 2, self.n_components, self._seed(), data.counts)
        dtype = jax.dtypes.canonicalize_dtype(self._dtype)
        self.model_, self._state = jax.tree.map(lambda leaf: leaf.astype(dtype), start), None
        return data

    def _pass_length(self, data: Counted) -> int:
        rows = min(data.counts.sum(), max(LONGEST_PASS, MAX_COPIES * len(data.rows)))
        return -(-int(rows) // self.batch_size)

    def _train(self, data: Counted, steps: int, decay: Callable[[np.ndarray], np.ndarray]) -> Self:
        method = method_named(self.method) if isinstance(self.method, str) else self.method
        rate = self.learning_rate or default_rate(self.model_, self.batch_size)
        rows, per_pass, histories = self._coded(data.rows), self._pass_length(data), []
        stride = max(per_pass, steps // MAX_REPORTS) if self.verbose else steps
        for done in range(0, steps, stride):
            self.model_, history, self._state = train(
                self.model_,
                rows,
                method,
                steps=min(stride, steps - done),
                batch_size=self.batch_size,
                weights=data.counts,
                learning_rate=lambda step: rate * decay(step),
                state=self._state,
                seed=self._seed() if self._state is None else 0,
                progress=False,
            )
            histories.append(history)
            if self.verbose:
                score = pseudo_log_likelihood(
                    self.model_, self._filled(self._coded(self._examples))
                )
                print(f"Update {self._state.step}, pseudo-likelihood = {score.mean():.2f}")
        self.history_ = {name: np.concatenate([h[name] for h in histories]) for name in history}
        return self

    def _is_small(self) -> bool:
        return min(self.model_.w.shape) <= 16
