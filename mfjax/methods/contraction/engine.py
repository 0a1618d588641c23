"""Exact marginals, draws and modes of a system, from a plan."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree

from mfjax.arrays import (
    Scalar,
    finite_part,
    inner,
    log_sum_exp,
    safe_log,
    scatter_sum,
    sum_rows,
    take,
)
from mfjax.interactions.system import System
from mfjax.interactions.tables import Tables
from mfjax.methods.contraction.large_joins import LargeJoins
from mfjax.methods.contraction.plan import Plan
from mfjax.methods.contraction.schedule import Schedule
from mfjax.methods.contraction.small_joins import Buffer, SmallJoins
from mfjax.solve.batch import DIRECTION_AXES, map_in_pieces
from mfjax.solve.blocks import ExactAnswer, normalised
from mfjax.solve.choice import Choice, Chooser
from mfjax.solve.linear import symmetric_derivative
from mfjax.solve.loop import runs_on_cpu
from mfjax.solve.rules import custom_jvp, one_by_one
from mfjax.structure.tensors import TensorNetwork
from mfjax.structure.wiring import Wiring
from mfjax.tuning import CACHE_BYTES

Numbers = Int[Array, " n"]  # the state of each variable


class Contraction:
    """The plan's tree lacks the observed and the sliced variables, and reads them in state 0."""

    def __init__(self, wiring: Wiring, observed: frozenset[int], plan: Plan, hopeful: bool) -> None:
        self.hopeful = hopeful
        self.wiring, self.plan, self.observed = wiring, plan, np.array(sorted(observed), np.int32)

    def solve(self, original: System) -> ExactAnswer:
        return answer_from(original, *summed(self, tabulated(original)[1]))

    def marginals(self, inputs: Buffer) -> tuple[Scalar, Buffer]:
        """Return ln Z, without a derivative, and the probability of each entry of the inputs."""
        small, large = self._joins

        def of_slice(_: Array, inputs: Buffer) -> tuple[Scalar, Buffer]:
            values, aside = self._up(inputs, log_sum_exp)
            log_z, probs = large.marginals(take(values, large.places))
            # If this were a constant, the compiler would spend seconds writing it out.
            probs = scatter_sum(probs * jnp.exp(0 * aside), large.places, len(values))
            return aside + log_z, small.down(values, probs)[: len(inputs)].at[0].set(0)

        def merged(_: Array, old: tuple[Scalar, Buffer], new: tuple[Scalar, Buffer]) -> tuple:
            peak = finite_part(lax.stop_gradient(jnp.maximum(old[0], new[0])))
            shares = jnp.exp(jnp.stack([old[0], new[0]]) - peak)
            first, second = normalised(shares)
            return peak + safe_log(shares.sum()), first * old[1] + second * new[1]

        def restored(probs: Buffer, _: Numbers, places: Array) -> Buffer:
            return scatter_sum(probs, places, len(probs))

        return self._over_slices(inputs, of_slice, restored, merged)

    def choose(self, system: System, chooser: Chooser) -> Choice:
        (small, large), (first, stride) = self._joins, self.wiring.layout.strides
        schedule, tops = small.schedule, small.schedule.number[large.inputs]

        def of_slice(number: Array, inputs: Buffer) -> Choice:
            values, aside = self._up(inputs, chooser.total)
            total, operands = large.operands(take(values, large.places), chooser)

            def state(sample: Array) -> Numbers:
                own = chooser.stream(number).stream(sample)
                chosen = jnp.zeros(schedule.tables, np.int32)
                chosen = chosen.at[tops].set(large.choose(operands, own.stream(0)))
                entries = small.choose(values, chosen, own.stream(1))[: len(first)]
                return (entries - 1 - first) // np.maximum(stride, 1)

            widest = max((left.shape[2] for left, _ in operands), default=0)
            samples, workspace = jnp.arange(chooser.draws), 16 * (schedule.tables + widest)
            return Choice(aside + total, map_in_pieces(state, samples, workspace, DIRECTION_AXES))

        inputs = tabulated(system)[1]
        return Choice(
            *self._over_slices(
                inputs,
                of_slice,
                lambda states, fixed, _: states + fixed,
                lambda number, *both: chooser.stream(~number).either(*map(Choice._make, both)),
            )
        )

    @cached_property
    def _joins(self) -> tuple[SmallJoins, LargeJoins]:
        tree, large, *_ = self.plan
        schedule = Schedule(tree, ~large[tree.leaves :])
        return SmallJoins(schedule), LargeJoins(schedule, large, self.hopeful)

    def _up(self, inputs: Buffer, total: Callable[[Array], Array]) -> tuple[Buffer, Scalar]:
        """Return the tables of the small joins, and the sum of what those set aside."""
        small, large = self._joins
        values, peaks = small.up(inputs, total)
        return values, finite_part(peaks).at[small.schedule.number[large.inputs]].set(0).sum()

    def _over_slices(
        self,
        inputs: Buffer,
        of_slice: Callable[[Array, Buffer], tuple[Scalar, PyTree]],
        restored: Callable[[PyTree, Numbers, Array], PyTree],
        merged: Callable[[Array, tuple, tuple], tuple],
    ) -> tuple[Scalar, PyTree]:
        """Solve each slice with the states of the fixed variables moved to 0, and merge them."""
        layout, sliced = self.wiring.layout, np.array(self.plan.sliced, np.int32)
        if not len(sliced) + len(self.observed):
            return of_slice(jnp.int32(0), inputs)
        network, counts = TensorNetwork.of(self.wiring), layout.cardinalities[sliced].tolist()
        allowed = layout.padded((inputs[1 : 1 + len(layout.owner)] > -jnp.inf).astype(inputs.dtype))
        seen = allowed[self.observed].argmax(axis=1).astype(np.int32)
        given = jnp.zeros(layout.size, np.int32).at[self.observed].set(seen)

        def solved(number: Array) -> tuple[Scalar, PyTree]:
            states = given.at[sliced].set(jnp.array(jnp.unravel_index(number, counts), np.int32))
            moves = take(states, network.variable) * network.stride
            shifts = scatter_sum(moves, network.table, len(network.starts))[network.owner]
            places = jnp.minimum(jnp.arange(len(inputs), dtype=np.int32) + shifts, len(inputs) - 1)
            total, found = of_slice(number, take(inputs, places))
            return total, restored(found, states, places)

        if not len(sliced):
            return solved(jnp.int32(0))
        found = jax.eval_shape(solved, jnp.int32(0))[1]
        start = jnp.full_like(inputs[0], -jnp.inf), jnp.zeros_like(inputs, found.dtype, found.shape)
        numbers = jnp.arange(math.prod(counts), dtype=np.int32)
        return lax.scan(lambda old, i: (tuple(merged(i, old, solved(i))), None), start, numbers)[0]


def answer_from(original: System, log_z: Scalar, probs: Buffer) -> ExactAnswer:
    """Lay out the probability of each entry of the buffer as the system's marginals."""
    couplings, inputs = tabulated(original)
    layout, energy = couplings.wiring.layout, inner(probs, finite_part(inputs))
    sizes = [1, len(layout.owner), *(table.size for table in couplings.tables)]
    _, probs, *joints = jnp.split(probs, np.cumsum(sizes[:-1]))
    totals = layout.per_variable(sum_rows, probs)
    mean = probs / jnp.where(totals == 0, 1, totals)
    joints = [normalised(j.reshape(table.shape), 0) for j, table in zip(joints, couplings.tables)]
    marginals, stacks = layout.padded(mean), couplings.stacked(joints, mean, 1)
    arranged = original.couplings.arranged(marginals, list(stacks))
    return ExactAnswer(log_z, energy, marginals, arranged)


def tabulated(original: System) -> tuple[Tables, Buffer]:
    system = original.tabulated()
    assert isinstance(couplings := system.couplings, Tables)
    return couplings, couplings.buffer(system.variables.where_allowed(system.h))  # type: ignore[attr-defined]


@partial(custom_jvp, static=1)
def summed(contraction: Contraction, inputs: Buffer) -> tuple[Scalar, Buffer]:
    # Side by side, large members would only push each other out of the cache.
    is_large = runs_on_cpu() and contraction.plan.entries * inputs.dtype.itemsize > CACHE_BYTES
    return (one_by_one(contraction.marginals) if is_large else contraction.marginals)(inputs)


@summed.defjvp
def _summed_jvp(contraction: Contraction, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (inputs,), (change,) = primals, tangents
    log_z, probs = summed(contraction, inputs)
    # Going back through the tiles would copy the buffer for each, but a Hessian is symmetric.
    response = symmetric_derivative(lambda x: contraction.marginals(x)[1], inputs, change)
    return (log_z, probs), (inner(probs, change), response)
