"""What a method is, and what it returns."""

import dataclasses
import math
import numbers
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from mfjax.arrays import Flag, Scalar, Vector, is_traced, standard_promotion
from mfjax.errors import UnsupportedError
from mfjax.models.base import Model, Outline
from mfjax.models.problem import Evidence, Problem
from mfjax.naming import Naming
from mfjax.pytree import Module
from mfjax.solve.batch import jacobian
from mfjax.solve.implicit import Root
from mfjax.solve.solvers import Iteration, Solver

ENTROPY_SLACK = 1e-3  # for each variable

Seed = int | np.integer | Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """What `infer` found, for each member of the batch.

    Attributes:
        mean: The mean of each variable, in the model's own coding, (..., N).
        marginals: The probability of each state of each variable, (..., N, K). State 0 is spin -1.
        log_z: The log partition function, (...); with evidence, of the states that agree with it.
        converged: Whether the equation holds to `tol` at a finite and stable point, (...).
        steps: The steps that led to the answer, (...).
        residual: By how much the equation fails to hold, (...).
        method: The method that gave the answer.
        factor_marginals: From belief propagation and `Exact`, the joint probabilities on each
            factor, shaped like its table; for pairwise spins, like `w` with two more axes.
        messages: The state of belief propagation, which `init` resumes from.
        entropy: ln Z less the mean log-weight, both by this method, (...).
        error: From `Gibbs` and the default, their estimate of the marginals' mean error, (...).
        log_z_error: From `Gibbs`, the standard error of `log_z`, (...).
        stage: If the default took several methods, each member's place in `method.stages`, (...).

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> result = mf.infer(model.replace(names=["a", "b"]))
        >>> {state: round(p, 3) for state, p in result["b"].items()}
        {-1: 0.454, 1: 0.546}
    """

    mean: Float[Array, "*batch n"]
    marginals: Float[Array, "*batch n k"]
    log_z: Float[Array, " *batch"]
    converged: Bool[Array, " *batch"]
    steps: Int[Array, " *batch"]
    residual: Float[Array, " *batch"]
    method: "Method" = dataclasses.field(default=None, metadata={"static": True})  # type: ignore[assignment]
    factor_marginals: PyTree[Array] = None
    messages: Float[Array, "*batch messages"] | None = None
    entropy: Float[Array, " *batch"] = None  # type: ignore[assignment]
    error: Float[Array, " *batch"] = None  # type: ignore[assignment]
    log_z_error: Float[Array, " *batch"] | None = None
    stage: Int[Array, " *batch"] | None = None
    naming: Naming = dataclasses.field(default=None, metadata={"static": True})  # type: ignore[assignment]

    __iter__ = None

    def __getitem__(self, name: str | int) -> dict[Any, Any]:
        """Return the probability of each state of a variable, by their names."""
        return self.naming.marginal(self.marginals, name)

    def to_frame(self) -> Any:
        """Return the marginals in pandas: a row for each state, or of a batch for each member."""
        return self.naming.marginal_frame(self.marginals)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    @classmethod
    def at(cls, root: Root, mean: Array, marginals: Array, **more: Any) -> Self:
        return cls(mean, marginals, root.log_z, root.converged, root.steps, root.residual, **more)

    @property
    def contradiction(self) -> Bool[Array, " *batch"]:
        """Whether it is proven that no state is possible, so that Z = 0."""
        return (self.log_z == -jnp.inf) & (self.residual == 0)

    @property
    def in_range(self) -> Bool[Array, " *batch"]:
        """False where the entropy is negative, so that no distribution is like the solution."""
        entropy = self.entropy
        if not is_traced(entropy) and getattr(entropy, "is_fully_addressable", True):
            entropy = np.asarray(entropy)  # type: ignore[assignment]  # far quicker than a dispatch
        return ~(entropy < -ENTROPY_SLACK * self.marginals.shape[-2])

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self.log_z, jax.Array | np.ndarray | np.generic):
            return f"Result({self.method}, log_z={self.log_z})"
        if not getattr(self.log_z, "is_fully_addressable", True):
            return f"Result({self.method}, batch {self.log_z.shape}, across processes)"
        converged, steps = np.asarray(self.converged), np.max(self.steps, initial=0)
        if converged.ndim:
            summary = (
                f"batch {converged.shape}, {converged.sum():,} of {converged.size:,} converged"
            )
        else:
            summary = f"log_z={self.log_z:.7g}, converged={converged}"
        return f"Result({self.method}, {summary}, steps={steps})"


class Start(NamedTuple):
    marginals: Float[Array, "*batch n k"]
    messages: Float[Array, "*batch messages"] | None = None

    @property
    def ranks(self) -> "Start":
        return jax.tree.unflatten(
            jax.tree.structure(self), [2] if self.messages is None else [2, 1]
        )


class Method(Module):
    """The base of all methods: a small immutable pytree that solves one member of a batch.

    Its floats and arrays are traced: they can be differentiated, and new ones do not recompile. To
    write a method, subclass `MeanField`.

    Examples:
        >>> import mfjax as mf
        >>> mf.Clamped(mf.TAP(), 1).replace(count=3).name
        'tap+clamp3'
    """

    MAX_STEPS: ClassVar[int] = 5000
    FINDS_FACTOR_MARGINALS: ClassVar[bool] = False
    IS_RANDOM: ClassVar[bool] = False
    ITERATES: ClassVar[bool] = True  # by its solver
    REMEDY: ClassVar[str | None] = None  # for a failure, among its own arguments

    @property
    def name(self) -> str:
        """The name on the command line."""
        return type(self).__name__.lower()

    @property
    def core(self) -> "Method":
        """The method that does the solving: this one, unless it runs another."""
        return self

    def solve(self, problem: Problem, init: Start | None, solver: Solver) -> Result:
        raise NotImplementedError

    def favoured(self, problem: Problem, solver: Solver) -> Vector:
        """Return means whose likeliest states are this method's guess at the mode."""
        return problem.model.variables.mean_of(self.solve(problem, None, solver).marginals)

    def check(self, outline: Outline) -> None:
        """Raise `UnsupportedError` for a model that lacks what this needs, or `TooLargeError`."""

    def has_several_optima(self, outline: Outline) -> bool:
        return False

    def series_ratio(self, problem: Problem, marginals: Float[Array, "n k"]) -> Scalar:
        """Return over 1 for a solution that lies where the approximation has broken down."""
        return jnp.zeros_like(marginals, shape=())

    def specialised(self, outline: Outline, evidence: Evidence) -> "Method":
        """Return this method as planned for the evidence of a whole batch, if that is known."""
        return self

    def hopeful(self, model: Model) -> "Method | None":
        """Return this method without a guard that is slow to compile. It gives NaN instead."""
        return None

    def entries(self, outline: Outline) -> int:
        """Estimate the numbers that one member takes, besides the model itself."""
        return 16 * int(outline.variables.state_counts.sum())

    def work(self, model: Model) -> float:
        """Estimate one member's time in the unit of `Exact`, to show progress; 0 if unknown."""
        return 0

    def workspace(self, model: Model) -> int:
        """Estimate the bytes that one member takes."""
        entries = self.entries(outline := model.outline) + outline.couplings.lowered_entries
        return entries * model.dtype.itemsize + 2 * model.member_bytes

    def covariance(
        self, problem: Problem, init: Start | None, solver: Solver
    ) -> tuple[Float[Array, "s s"], Flag]:
        """Return the response of the flattened statistics to their fields, and `converged`."""
        statistics = partial(self.statistics, problem, init, solver)
        return jacobian(statistics, no_tilt(problem.model), self.workspace(problem.model))

    def statistics(
        self, problem: Problem, init: Start | None, solver: Solver, tilt: Float[Array, " s"]
    ) -> tuple[Float[Array, " s"], Flag]:
        """Return the flattened statistics under extra fields on them, and `converged`."""
        result = self.solve(tilted(problem, tilt), init, solver)
        binary = len(problem.model.variables.statistic_shape) == 1
        return (result.mean if binary else result.marginals).ravel(), result.converged


class MethodEquation(Iteration):
    """The equation of a method on a problem."""

    method: Method
    problem: Problem

    def without_nan(self) -> Self:
        return self.replace(problem=self.problem.without_nan())

    def has_nan(self) -> Flag:
        return self.problem.has_nan()


def no_tilt(model: Model) -> Float[Array, " s"]:
    return jnp.zeros(math.prod(model.variables.statistic_shape), model.dtype)


def tilted(problem: Problem, tilt: Float[Array, " s"]) -> Problem:
    variables = problem.model.variables
    return problem.tilted(variables.tilt(tilt.reshape(variables.statistic_shape)))


def require_mean_field(outline: Outline) -> None:
    if not outline.couplings.HAS_MEAN_FIELD:
        raise UnsupportedError("variables that can change one at a time")


def as_seed(seed: Seed) -> Seed:
    """Return a whole number in a form that is traced, or a key as it is."""
    if isinstance(seed, numbers.Integral):
        return np.uint32(int(seed) % 2**32)
    if not isinstance(seed, jax.Array | np.ndarray) or jnp.issubdtype(seed.dtype, jnp.floating):
        raise ValueError(f"seed must be a whole number or a JAX key, not {seed!r}.")
    return seed


def as_key(seed: Seed) -> Array:
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):  # type: ignore[union-attr]
        return seed  # type: ignore[return-value]
    return jax.random.wrap_key_data(seed) if jnp.ndim(seed) else jax.random.key(seed)  # type: ignore[arg-type]


@standard_promotion()
def marginal_error(marginals: Array, truth: Array, counts: np.ndarray) -> Float[Array, " *batch"]:
    """Return the mean over the variables of the mean over their states of |p - true p|."""
    return (abs(marginals - truth).sum(axis=-1) / counts.astype(truth.dtype)).mean(axis=-1)
