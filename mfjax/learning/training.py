"""Gradient learning, with any optax optimizer."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PyTree, UInt32
from numpy.typing import ArrayLike

from mfjax.arrays import finite_part, in_current_precision, is_traced, select, standard_promotion
from mfjax.dispatch import map_batch
from mfjax.failures import warn
from mfjax.learning.data import as_weights
from mfjax.learning.likelihood import as_data, has_gaps
from mfjax.learning.objectives import Estimate, Objective
from mfjax.learning.recipes import chosen_objective, default_optimizer, default_rate
from mfjax.learning.repeats import row_counts
from mfjax.methods.base import Method
from mfjax.methods.compatibility import check_compatible, check_types
from mfjax.models.base import Model
from mfjax.models.problem import Problem
from mfjax.progress import progress_bar
from mfjax.pytree import Module
from mfjax.solve.batch import batch_shape
from mfjax.solve.devices import shard_rows, to_auto_sharding

ROUND = 50  # steps between looks at the held-out rows and the progress bar
DEFAULT_BATCH = 100  # for the objectives that are noisy anyway
MAX_EXAMPLES = 4096


class TrainState(NamedTuple):
    """All that a run of `train` needs to go on: a pytree.

    Attributes:
        model: The parameters after the last step.
        optimizer_state: That of optax.
        memory: The chains, or the solution that the next step starts from.
        key: For minibatches and chains.
        step: How many have been taken.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> state = mf.train(model, data, mf.Exact(), steps=200).state
        >>> int(mf.train(model, data, mf.Exact(), steps=50, state=state).state.step)
        250
    """

    model: Model
    optimizer_state: optax.OptState
    memory: PyTree
    key: Array
    step: Int[Array, ""]


class Training(NamedTuple):
    """What `train` found.

    Attributes:
        model: The trained model; with held-out rows, the one that did best on them.
        history: For each step, `loss`, `gradient_norm` and `failed`. For each score of the held-out
            rows, `validation_loss` and `validation_step`. Batch axes come after that of time.
        state: Pass it to `train` as `state`, and the run goes on.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> trained, history, state = mf.train(model, data, mf.Exact(), steps=200)
        >>> history["loss"].shape
        (200,)
    """

    model: Model
    history: dict[str, np.ndarray]
    state: TrainState

    def __repr__(self) -> str:
        first, last = (np.mean(self.history["loss"][step]) for step in (0, -1))
        return (
            f"Training({self.model!r}, {self.state.step:,} steps, loss {first:.4g} to {last:.4g})"
        )


class _Rows(NamedTuple):
    data: Float[Array, "*batch rows n"]
    shares: Float[Array, " rows"]
    ends: UInt32[Array, " rows"]

    def drawn(self, key: Array, count: int) -> Float[Array, "*batch count n"]:
        marks = jnp.minimum(jax.random.bits(key, (count,), jnp.uint32), np.uint32(2**32 - 2))
        return self.data[..., jnp.searchsorted(self.ends, marks, side="right"), :]


class _Plan(Module):
    objective: Objective
    plans: PyTree[Array]  # see `Problem`
    optimizer: optax.GradientTransformation
    batch_size: int | None  # None for all the rows
    examples: int  # rows that the chains start from


@standard_promotion()
def train(
    model: Model,
    data: ArrayLike,
    method: Method,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 1000,
    *,
    objective: str | None = None,
    batch_size: int | None = None,
    weights: ArrayLike | None = None,
    validation: ArrayLike | None = None,
    patience: int = 5,
    learning_rate: float | Callable[[np.ndarray], ArrayLike] | None = None,
    state: TrainState | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Training:
    """Fit a model, or each of a batch, by gradient descent: ∂ ln p/∂w = ⟨ss⟩_data - ⟨ss⟩_model.

    If the rows of `data` are sharded, each device works on its own and the gradients are added up.

    Args:
        model: Where to start.
        data: (..., rows, N) in the model's coding, with NaN for what is missing or hidden. For an
            `RBM` or a `DBM`, the visible units.
        method: How to estimate the model's own moments. `Gibbs` is persistent contrastive
            divergence. A `DBM` under a Plefka method also keeps chains, and infers its hidden units
            given the data.
        optimizer: Any optax optimizer. By default Adam, or plain descent for an `RBM` or `DBM`, at
            a rate that falls from `learning_rate` to 0 over `steps`.
        steps: How many updates to make.
        objective: "likelihood", or "moments" to match those of linear response. The latter is the
            default for mean field methods on pairwise models with nothing hidden, up to 8,192 spins
            or states in all.
        batch_size: Rows drawn for each step. By default all; 100 for `Gibbs`, and for an `RBM` or a
            `DBM` under a Plefka method.
        weights: How often each row counts, (rows,): the same as that many copies of it.
        validation: Held-out rows, like `data`, which are scored every 50 steps.
        patience: Training stops once this many of those scores in a row are no better.
        learning_rate: For the default optimizer; by default it is lower on larger models. It may
            also be a schedule: a function from the numbers of steps taken to their rates.
        state: That of an earlier run with the same optimizer, which this one continues.
        seed: For minibatches and chains.
        progress: Whether to show a bar, on a terminal.

    Returns:
        A `Training`. A step whose inference fails changes no parameter of its member, and is
        counted in a warning.

    Examples:
        >>> import mfjax as mf
        >>> model = mf.Ising([0.2, 0.0], [[0, 0.5], [0.5, 0]])
        >>> data = [[1, 1]] * 40 + [[-1, -1]] * 30 + [[1, -1]] * 20 + [[-1, 1]] * 10
        >>> round(float(mf.train(model, data, mf.Exact(), steps=200).model.w[0, 1]), 2)
        0.45
    """
    model = model if state is None else state.model
    check_types(model, method, has_default=False)
    check_compatible(model.outline, method)
    model = in_current_precision(model)
    data = as_data(model, data)
    if is_traced((model, data)):
        raise TypeError("train runs from Python. Inside jit or grad, use log_likelihood.")
    counts: Any = steps, 1 if batch_size is None else batch_size, patience, data.shape[-2]
    if not all(count > 0 and isinstance(count, numbers.Integral) for count in counts):
        raise ValueError(
            f"steps, batch_size, patience and the rows of data must each be 1 or more: {counts}."
        )
    held_out = None if validation is None else jnp.asarray(as_data(model, validation))
    gaps = bool(has_gaps(model, data) or (held_out is not None and has_gaps(model, held_out)))
    goal = chosen_objective(objective, model, method, gaps)
    if batch_size is None and goal.IS_NOISY:
        batch_size = DEFAULT_BATCH
    weights = as_weights(weights, data.shape[-2])
    total = int(row_counts(weights).sum())
    plan = _Plan(
        goal,
        model.plans(),
        optimizer or default_optimizer(model),
        batch_size if batch_size and batch_size < total else None,
        min(batch_size or total, total, MAX_EXAMPLES),
    )
    # Whole numbers mark the rows' ends: in float32, late rows of a long table would be skipped.
    ends = np.cumsum(weights)
    ends = np.minimum(ends / ends[-1] * 2**32, 2**32 - 1).astype(np.uint32)
    rows = _Rows(
        jnp.asarray(data), jnp.asarray(weights / weights.sum(), model.dtype), jnp.asarray(ends)
    )
    (model, rows, held_out), on_their_devices = to_auto_sharding((model, rows, held_out))
    with on_their_devices():
        state = state or _begin(plan, model, rows, jax.random.PRNGKey(seed))

    if optimizer:
        scales = np.ones(steps)
    elif callable(learning_rate):
        scales = np.broadcast_to(learning_rate(int(state.step) + np.arange(steps)), steps)
    else:
        scales = (learning_rate or default_rate(model, batch_size, steps)) * (
            1 - np.arange(steps) / steps
        )
    records, watch = [], _EarlyStopping(state.model)
    with on_their_devices(), progress_bar("Training", steps, progress) as advance:
        for start in range(0, steps, ROUND):
            count = min(ROUND, steps - start)
            padded = np.resize(scales[start : start + count], ROUND).astype(model.dtype)
            state, record = _round(plan, state, rows, padded, count)
            records.append({name: np.asarray(values)[:count] for name, values in record.items()})
            advance(count)
            if (
                held_out is not None
                and watch.look(state, _score(plan, state.model, held_out)) >= patience
            ):
                break

    history = {name: np.concatenate([record[name] for record in records]) for name in records[0]}
    if failures := np.count_nonzero(history["failed"]):
        warn(
            f"{method} failed in {failures:,} of {history['failed'].size:,} updates, which were "
            "skipped. Check that the model allows all the data; then lower the learning rate or "
            "try another method."
        )
    if held_out is None:
        return Training(state.model, history, state)
    looks = {"validation_loss": np.array(watch.losses), "validation_step": np.array(watch.steps)}
    return Training(watch.best, history | looks, state)


class _EarlyStopping:
    def __init__(self, model: Model) -> None:
        self.best, self.idle = model, 0
        self.least: np.ndarray | float = np.inf
        self.losses: list[np.ndarray] = []
        self.steps: list[int] = []

    def look(self, state: TrainState, loss: Float[Array, " *batch"]) -> int:
        """Keep what is best, and return for how many looks nothing has improved."""
        self.losses.append(np.asarray(loss))
        self.steps.append(int(state.step))
        independent = all(np.all(shape == loss.shape) for shape in _leaf_batches(state.model))
        value = self.losses[-1] if independent else self.losses[-1].sum()
        better = value < self.least
        self.best = _for_members(jnp.broadcast_to(better, loss.shape), state.model, self.best)
        self.least, self.idle = np.fmin(value, self.least), 0 if better.any() else self.idle + 1
        return self.idle


def _leaf_batches(model: Model) -> list[tuple[int, ...]]:
    pairs = zip(jax.tree.leaves(model), jax.tree.leaves(model.ranks))
    return [leaf.shape[: leaf.ndim - rank] for leaf, rank in pairs]


def _for_members(chosen: Array, new: Model, old: Model) -> Model:
    """Take `new` for the chosen members, and for a shared parameter if any that shares it is."""

    def merge(new: Array, old: Array, rank: int) -> Array:
        batch = (1,) * (chosen.ndim + rank - new.ndim) + new.shape[: new.ndim - rank]
        mask = chosen.any([axis for axis, size in enumerate(batch) if size == 1], keepdims=True)
        return jnp.where(mask.reshape(new.shape[: new.ndim - rank] + (1,) * rank), new, old)

    return jax.tree.map(merge, new, old, new.ranks)


def _over_members(
    function: Callable, plan: _Plan, model: Model, rows: Array, key: Array, memory: PyTree = None
) -> PyTree:
    """Call `function(key, problem, rows, memory)` on each member, with a key of its own."""
    shape = batch_shape((model, rows), (model.ranks, 2))
    numbers = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    problem = Problem(model, None, plan.plans, numbers)
    ranks = problem.ranks, 2, jax.tree.map(lambda leaf: leaf.ndim - len(shape), memory)
    workspace = plan.objective.workspace(model)
    return map_batch(
        lambda one: function(one[0].key(key), *one), (problem, rows, memory), ranks, workspace
    )


@jax.jit
def _begin(plan: _Plan, model: Model, rows: _Rows, key: Array) -> TrainState:
    def first(key: Array, problem: Problem, examples: Array, _: None) -> PyTree:
        return plan.objective.first_memory(key, problem, examples)

    memory = _over_members(first, plan, model, rows.drawn(key, plan.examples), key)
    return TrainState(
        model, plan.optimizer.init(jax.tree.map(finite_part, model)), memory, key, jnp.int32(0)
    )


@jax.jit
def _score(plan: _Plan, model: Model, rows: Array) -> Array:
    def score(key: Array, problem: Problem, rows: Array, _: None) -> Array:
        return plan.objective.score(problem, rows)

    return _over_members(score, plan, model, rows, jax.random.key(0))


@jax.jit
def _round(
    plan: _Plan, state: TrainState, all_rows: _Rows, scales: Array, count: Array
) -> tuple[TrainState, dict[str, Array]]:
    data = all_rows.data

    def body(index: Array, carry: tuple[TrainState, dict]) -> tuple[TrainState, dict]:
        state, (key, draw) = (
            carry[0],
            jax.random.split(jax.random.fold_in(carry[0].key, carry[0].step)),
        )
        rows, shares = data, all_rows.shares
        if plan.batch_size:
            rows = shard_rows(all_rows.drawn(draw, plan.batch_size))
            shares = jnp.full(plan.batch_size, 1 / plan.batch_size, shares.dtype)
        state, record = _step(plan, key, state, rows, shares, scales[index])
        return state, jax.tree.map(lambda past, value: past.at[index].set(value), carry[1], record)

    shape = (ROUND, *batch_shape((state.model, data), (state.model.ranks, 2)))
    blank = {"loss": jnp.zeros(shape, data.dtype), "failed": jnp.zeros(shape, bool)}
    return lax.fori_loop(
        0, count, body, (state, blank | {"gradient_norm": jnp.zeros(ROUND, data.dtype)})
    )


def _step(
    plan: _Plan, key: Array, state: TrainState, rows: Array, weights: Array, scale: Array
) -> tuple[TrainState, dict[str, Array]]:
    old, objective = state.model, plan.objective

    def member(key: Array, problem: Problem, rows: Array, memory: PyTree) -> Estimate:
        return objective.estimate(key, problem, rows, weights, memory)

    def total(model: Model) -> tuple[Array, Estimate]:
        estimate = _over_members(member, plan, model, rows, key, state.memory)
        return jnp.where(estimate.sound, estimate.loss, 0).sum(), estimate

    def value_at(trial: Model) -> Array:
        # A line search must back away from a point where inference fails.
        value, tried = total(old.with_learned(trial))
        return jnp.where((tried.sound >= estimate.sound).all(), value, jnp.inf)

    (value, estimate), gradient = jax.value_and_grad(total, has_aux=True)(old)
    parameters, norm = jax.tree.map(finite_part, old), optax.tree.norm(gradient)
    updates, optimizer_state = optax.with_extra_args_support(plan.optimizer).update(
        gradient, state.optimizer_state, parameters, value=value, grad=gradient, value_fn=value_at
    )
    moved = jax.tree.map(lambda p, update: p + scale * update, parameters, updates)
    new = old.with_learned(moved)
    sound = estimate.sound & jnp.isfinite(estimate.loss) & jnp.isfinite(norm)
    for leaf, rank in zip(jax.tree.leaves(moved), jax.tree.leaves(old.ranks)):
        sound &= jnp.isfinite(leaf).all(tuple(range(-rank, 0)))
    optimizer_state = select(sound.any(), optimizer_state, state.optimizer_state)
    state = TrainState(
        _for_members(sound, new, old), optimizer_state, estimate.memory, state.key, state.step + 1
    )
    return state, {
        "loss": jnp.where(sound, estimate.loss, jnp.nan),
        "failed": ~sound,
        "gradient_norm": norm,
    }
