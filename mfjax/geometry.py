"""The information geometry of Boltzmann machines, after Tanaka.

A machine has canonical coordinates (h, w), which are an `Ising`; expectation coordinates
(⟨s_i⟩, ⟨s_i s_j⟩); and mixed ones (⟨s_i⟩, w). Those with one w form a leaf F(w), and those with
one mean a leaf A(m). Everything is exact under `Exact()`, and is the picture that an order
draws under `Plefka(order)`. Leading axes are batch axes, and a failure gives NaN.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from mfjax.arrays import einsum, inner, or_nan
from mfjax.dispatch import Query, Request, as_mean, prepare, run, solve_member
from mfjax.failures import warn_of_failures
from mfjax.methods.base import Method
from mfjax.methods.compatibility import check_types
from mfjax.methods.exact.method import Exact
from mfjax.methods.mean_field import MeanField
from mfjax.methods.plefka.method import Plefka
from mfjax.models.ising import Ising
from mfjax.models.problem import Problem
from mfjax.solve.matrices import inverse
from mfjax.solve.newton import find_zero

EXACT = Exact()

Point = Float[Array, " n+pairs"]  # one number for each spin, then one for each pair i < j


class Expectation(NamedTuple):
    mean: Float[Array, "*batch n"]
    moments: Float[Array, "*batch n n"]  # ⟨s_i s_j⟩


class Mixed(NamedTuple):
    mean: Float[Array, "*batch n"]
    w: Float[Array, "*batch n n"]


def to_expectation(model: Ising, method: Method = EXACT) -> Expectation:
    """Return the gradient of ψ = ln Z in (h, w). For moments by linear response, see `covariance`.

    Args:
        model: An `Ising`, or a batch of them.
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        `mean` (..., N) and `moments` (..., N, N).

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import geometry
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(geometry.to_expectation(model).moments[0, 1]), 3)
        0.462
    """
    mean, pairs = _unpack(_over(_expectation, method, model))
    return Expectation(mean, pairs + jnp.eye(model.size, dtype=pairs.dtype))


def to_mixed(model: Ising, method: Method = EXACT) -> Mixed:
    """Return the means, with the couplings as they are.

    Args:
        model: An `Ising`, or a batch of them.
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        `mean` (..., N) and `w` (..., N, N).

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import geometry
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(geometry.to_mixed(model).mean[1]), 3)
        0.091
    """
    return Mixed(_unpack(_over(_expectation, method, model))[0], model.w)


def from_mixed(mean: ArrayLike, w: ArrayLike, method: Method = EXACT) -> Ising:
    """Find the machine where the leaves A(mean) and F(w) cross: h = ∂φ/∂m.

    Args:
        mean: ⟨s_i⟩, (..., N).
        w: The couplings, (..., N, N).
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        An `Ising`.

    Examples:
        >>> from mfjax import geometry
        >>> w = [[0, 0.5], [0.5, 0]]
        >>> round(float(geometry.from_mixed([0.5, 0.5], w).h[0]), 3)
        0.38
    """
    point = _with_mean(mean, w)
    return Ising(_over(_fields, method, point), point.w)


def from_expectation(mean: ArrayLike, moments: ArrayLike, method: Method = EXACT) -> Ising:
    """Find the machine that has these moments.

    Args:
        mean: ⟨s_i⟩, (..., N).
        moments: ⟨s_i s_j⟩, (..., N, N).
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        An `Ising`.

    Examples:
        >>> from mfjax import geometry
        >>> round(float(geometry.from_expectation([0.2, 0.0], [[1, 0.4], [0.4, 1]]).w[0, 1]), 3)
        0.448
    """
    _require_correlations(method)
    return Ising(*_unpack(_over(_canonical, method, _with_mean(mean, moments))))


def leaf_f(w: ArrayLike, means: ArrayLike, method: Method = EXACT) -> Ising:
    """Find machines on the leaf F(w), which share their couplings.

    Args:
        w: The couplings, (..., N, N).
        means: A batch of ⟨s_i⟩, (..., N).
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        A batch of `Ising`.

    Examples:
        >>> from mfjax import geometry
        >>> w = [[0, 0.5], [0.5, 0]]
        >>> geometry.leaf_f(w, [[0.5, 0.5], [0.0, 0.2]])
        Ising(2 spins, batch (2,), float32)
    """
    return from_mixed(means, w, method)


def leaf_a(mean: ArrayLike, couplings: ArrayLike, method: Method = EXACT) -> Ising:
    """Find machines on the leaf A(mean), which share their means.

    Args:
        mean: ⟨s_i⟩, (..., N).
        couplings: A batch of w, (..., N, N).
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        A batch of `Ising`.

    Examples:
        >>> from mfjax import geometry
        >>> w = [[0, 0.5], [0.5, 0]]
        >>> round(float(geometry.leaf_a([0.5, 0.5], w).h[0]), 3)
        0.38
    """
    return from_mixed(mean, couplings, method)


def log_partition(model: Ising, method: Method = EXACT) -> Float[Array, " *batch"]:
    """Return ψ(h, w) = ln Z, the potential of F(w) in h, without the offset and the diagonal.

    Args:
        model: An `Ising`, or a batch of them.
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        ψ, (...).

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import geometry
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(geometry.log_partition(model)), 3)
        1.526
    """
    return _over(_psi, method, model)


def gibbs_potential(
    mean: ArrayLike, w: ArrayLike, method: Method = EXACT
) -> Float[Array, " *batch"]:
    """Return φ(m, w) = max_h (h·m - ψ), the dual of ψ on F(w).

    Args:
        mean: ⟨s_i⟩, (..., N).
        w: The couplings, (..., N, N).
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        φ, (...).

    Examples:
        >>> from mfjax import geometry
        >>> w = [[0, 0.5], [0.5, 0]]
        >>> round(float(geometry.gibbs_potential([0.5, 0.5], w)), 3)
        -1.326
    """
    return _over(_phi, method, _with_mean(mean, w))


def coupling_potential(
    mean: ArrayLike, w: ArrayLike, method: Method = EXACT
) -> Float[Array, " *batch"]:
    """Return -φ(m, w), the potential of A(m) in w, whose gradient is ⟨s_i s_j⟩.

    Args:
        mean: ⟨s_i⟩, (..., N).
        w: The couplings, (..., N, N).
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        -φ, (...).

    Examples:
        >>> from mfjax import geometry
        >>> w = [[0, 0.5], [0.5, 0]]
        >>> round(float(geometry.coupling_potential([0.5, 0.5], w)), 3)
        1.326
    """
    return -gibbs_potential(mean, w, method)


def negative_entropy(
    mean: ArrayLike, moments: ArrayLike, method: Method = EXACT
) -> Float[Array, " *batch"]:
    """Return Σ p ln p: the dual of `coupling_potential` on A(m), and of ψ in (h, w).

    Args:
        mean: ⟨s_i⟩, (..., N).
        moments: ⟨s_i s_j⟩, (..., N, N).
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        Minus the entropy, (...).

    Examples:
        >>> from mfjax import geometry
        >>> round(float(geometry.negative_entropy([0.2, 0.0], [[1, 0.4], [0.4, 1]])), 3)
        -1.28
    """
    _require_correlations(method)
    return _over(_negative_entropy, method, _with_mean(mean, moments))


def fisher_metric(
    model: Ising, method: Method = EXACT, coordinates: Literal["canonical", "mixed"] = "canonical"
) -> Float[Array, "*batch n+pairs n+pairs"]:
    """Return the Fisher information, which in canonical coordinates is the Hessian of ψ.

    In mixed coordinates it is block diagonal: the leaves cross at right angles.

    Args:
        model: An `Ising`, or a batch of them.
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.
        coordinates: "canonical" or "mixed".

    Returns:
        (..., D, D), on N coordinates for the spins and then one for each pair i < j.

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import geometry
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> geometry.fisher_metric(model).shape
        (3, 3)
    """
    metrics = {"canonical": _canonical_metric, "mixed": _mixed_metric}
    if coordinates not in metrics:
        raise ValueError(f"There are no coordinates {coordinates!r}. Use 'canonical' or 'mixed'.")
    return _over(metrics[coordinates], method, model)


def divergence(p: Ising, q: Ising, method: Method = EXACT) -> Float[Array, " *batch"]:
    """Return the Kullback-Leibler divergence D(p‖q), as the Bregman divergence of ψ.

    Args:
        p: An `Ising`, or a batch of them.
        q: Another, on the same spins.
        method: `Exact()`, or a `MeanField` such as `Plefka(3)`.

    Returns:
        D, (...).

    Examples:
        >>> import mfjax as mf
        >>> from mfjax import geometry
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> round(float(geometry.divergence(model, model.replace(h=[0, 0]))), 3)
        0.02
    """
    return _over(_divergence, method, p, q)


def _psi(method: Method, canonical: Point) -> Float[Array, ""]:
    result = solve_member(method, Problem(Ising(*_unpack(canonical))))
    return result.log_z * or_nan(result.converged, 1)  # a product, so that derivatives fail too


def _expectation(method: Method, canonical: Point) -> Point:
    return jax.grad(_psi, 1)(method, canonical)


def _phi(method: Method, mixed: Point) -> Float[Array, ""]:
    mean, w = _unpack(mixed)
    if isinstance(method, MeanField):
        return method.free_energy(Problem(Ising(jnp.zeros_like(mean), w)).system(), mean)
    h = _fields(method, mixed)
    return inner(h, mean) - _psi(method, mixed.at[: len(h)].set(h))


def _fields(method: Method, mixed: Point) -> Float[Array, " n"]:
    n = _spin_count(mixed)
    if isinstance(method, MeanField):
        return jax.grad(_phi, 1)(method, mixed)[:n]

    def mismatch(mixed: Point, h: Array) -> Array:
        return _expectation(method, mixed.at[:n].set(h))[:n] - mixed[:n]

    return find_zero(mismatch, mixed, jnp.zeros_like(mixed[:n]))


def _canonical(method: Method, expectation: Point) -> Point:
    n = _spin_count(expectation)
    if not isinstance(method, MeanField):
        start = jnp.zeros_like(expectation)
        return find_zero(lambda goal, x: _expectation(method, x) - goal, expectation, start)

    def mismatch(goal: Point, pairs: Array) -> Array:
        return jax.grad(_phi, 1)(method, goal.at[n:].set(pairs))[n:] + goal[n:]

    mixed = expectation.at[n:].set(
        find_zero(mismatch, expectation, jnp.zeros_like(expectation[n:]))
    )
    return mixed.at[:n].set(_fields(method, mixed))


def _negative_entropy(method: Method, expectation: Point) -> Float[Array, ""]:
    canonical, n = _canonical(method, expectation), _spin_count(expectation)
    return inner(canonical[n:], expectation[n:]) + _phi(
        method, canonical.at[:n].set(expectation[:n])
    )


def _canonical_metric(method: Method, canonical: Point) -> Array:
    return jax.jacfwd(_expectation, 1)(method, canonical)


def _mixed_metric(method: Method, canonical: Point) -> Array:
    metric, n = _canonical_metric(method, canonical), _spin_count(canonical)
    mixed_by_canonical = jnp.eye(len(metric), dtype=metric.dtype).at[:n].set(metric[:n])
    jacobian = inverse(mixed_by_canonical)
    return einsum("ai,ab,bj->ij", jacobian, metric, jacobian)


def _divergence(method: Method, p: Point, q: Point) -> Float[Array, ""]:
    return _psi(method, q) - _psi(method, p) - inner(_expectation(method, p), q - p)


def _over(function: Callable, method: Method, *models: Ising) -> Array:
    """Apply a function of packed points to batches of (vector, symmetric matrix) pairs."""
    for model in models:
        if not isinstance(model, Ising) or model.size != models[0].size:
            raise ValueError(f"Geometry needs Ising models on the same spins, not {model!r}.")
    check_types(models[0], method, has_default=False)
    if not isinstance(method, Exact | MeanField):
        raise ValueError(f"{method} has no Gibbs potential in the means. Use Exact() or an order.")
    method, solver, request = prepare(models[0], method)
    values, finite = run(_OfPoints(method, solver, function), request._replace(data=models[1:]))
    warn_of_failures(finite, method)
    return values


class _OfPoints(Query):
    function: Callable[..., Array]

    def answer(self, request: Request) -> tuple[Array, Array]:
        models: tuple = request.problem.model, *request.data
        i, j = np.triu_indices(models[0].size, 1)
        points = (jnp.concatenate([m.h, (m.w[i, j] + m.w[j, i]) / 2]) for m in models)
        values = self.function(self.method, *points)
        return values, jnp.isfinite(values).all()

    def workspace(self, request: Request) -> int:
        n, second_order = (
            request.problem.model.size,
            (_canonical, _negative_entropy, _canonical_metric, _mixed_metric),
        )
        directions = n * (n + 1) // 2 if self.function in second_order else n
        return directions * (super().workspace(request) + 8 * directions)

    def data_ranks(self, request: Request) -> tuple[Ising, ...]:
        return tuple(model.ranks for model in request.data)


def _with_mean(mean: ArrayLike, matrix: ArrayLike) -> Ising:
    """Borrow the model's checks and batch axes for another pair of a vector and a matrix."""
    point = Ising(mean, matrix)
    as_mean(point, mean)
    return point


def _spin_count(point: Point) -> int:
    return int((2 * point.shape[-1]) ** 0.5)


def _unpack(point: Point) -> tuple[Array, Array]:
    n = _spin_count(point)
    i, j = np.triu_indices(n, 1)
    upper = jnp.zeros((*point.shape[:-1], n, n), point.dtype).at[..., i, j].set(point[..., n:])
    return point[..., :n], upper + upper.mT


def _require_correlations(method: Method) -> None:
    if isinstance(method, Plefka) and method.order < 2:
        raise ValueError(
            f"Under {method} the moments do not depend on w, so they cannot determine it. "
            "Use TAP(), a higher order or Exact()."
        )
