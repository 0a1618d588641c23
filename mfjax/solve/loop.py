"""The one iteration loop, and how it runs a batch.

An iteration is written for one member. `iterate` tells `vmap` how to run many: in chunks that
suit the platform, with the stragglers regrouped so that they hold up no one else.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import compress
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, PyTree

from mfjax.arrays import byte_count, select, standard_promotion, take, varying_alike
from mfjax.solve import memory
from mfjax.tuning import CACHE_BYTES, FEW_BYTES, FEW_MEMBERS, NARROWING

REGROUP_SHARE = 1 / 128  # of its memory, the most that an accelerator copies to regroup stragglers
LAUNCH_BYTES = 2**24  # below this, a step on an accelerator takes as long as its launches
STRIDE = 4  # steps between an accelerator's reports to the host, each of which stalls it

_within_kernel = ContextVar("is_within_kernel", default=False)
is_within_kernel = _within_kernel.get


class Carry(Protocol):
    @property
    def running(self) -> Bool[Array, ""]: ...

    def _replace(self, *, running: Bool[Array, ""]) -> Self: ...


type Stepper[State] = Callable[[PyTree], Callable[[State], State]]
Mapped = tuple[PyTree[bool], ...]  # for each batch axis, which leaves of the problem have it


def iterate[State: Carry](
    stepper: Stepper[State], problem: PyTree[Array], start: State, stride: int = STRIDE
) -> State:
    """Apply the step that `stepper(problem)` returns while the state is `running`.

    `stepper` does the work that all steps share, and must not close over traced arrays.
    An accelerator takes `stride` steps at a time, which should be 1 if a spare one is costly.
    The loop has no derivative: see `implicit`.
    """
    if is_within_kernel():
        return _alone(stepper, problem, start)
    return _loop(stepper, (), stride)(*varying_alike((problem, start)))


@contextmanager
def within_kernel() -> Iterator[None]:
    """There, each member has threads of its own, and no step waits for the host."""
    token = _within_kernel.set(True)
    try:
        yield
    finally:
        _within_kernel.reset(token)


def runs_on_cpu() -> bool:
    """There a branch is cheap, where an accelerator would wait for the host to take it."""
    return jax.default_backend() == "cpu" and not is_within_kernel()


def _alone[State: Carry](stepper: Stepper[State], problem: PyTree, state: State) -> State:
    return lax.while_loop(lambda state: state.running, stepper(problem), state)


def _loop[State: Carry](
    stepper: Stepper[State], mapped: Mapped, stride: int
) -> Callable[[PyTree, State], State]:
    """Return the loop over the batch axes met so far, ready to take on another."""

    @custom_vmap
    @standard_promotion()
    def run(problem: PyTree, state: State) -> State:
        if not mapped and runs_on_cpu():
            return _alone(stepper, problem, state)
        if not mapped:
            return _advance(stepper, (), 0, stride, problem, state)
        batch = _Batch(stepper, mapped, problem, state)
        return lax.platform_dependent(
            state, cpu=batch.in_chunks, default=partial(batch.whole, stride=stride)
        )

    @run.def_vmap
    def add_axis(
        size: int, has_axis: PyTree, problem: PyTree, state: State
    ) -> tuple[State, PyTree]:
        state = jax.tree.map(
            lambda leaf, has: leaf if has else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf))),
            state,
            has_axis[1],
        )
        final = _loop(stepper, (has_axis[0], *mapped), stride)(problem, state)
        return final, jax.tree.map(lambda _: True, final)

    return run


class _Batch:
    """The schedules for a batch. Every leaf of a state has all the batch axes."""

    def __init__(self, stepper: Stepper, mapped: Mapped, problem: PyTree, state: Carry) -> None:
        self.stepper, self.mapped, self.problem = stepper, mapped, problem
        self.shape = state.running.shape
        self.count = math.prod(self.shape)
        self.private = jax.tree.map(lambda *has: any(has), *mapped)
        self.shared_bytes, self.member_bytes = 0, byte_count(state) // max(self.count, 1) + 1
        for leaf, *has in zip(*map(jax.tree.leaves, (problem, *mapped))):
            if any(has):
                self.member_bytes += math.prod(leaf.shape[sum(has) :]) * leaf.dtype.itemsize
            elif jnp.issubdtype(leaf.dtype, jnp.floating):
                self.shared_bytes += byte_count(leaf)

    def in_chunks[State: Carry](self, state: State) -> State:
        # A matrix that the members share makes one large product of their small ones.
        shares = 2 * self.shared_bytes > self.member_bytes
        few = min(FEW_MEMBERS, FEW_BYTES / self.member_bytes)
        width = _power_of_two(
            (CACHE_BYTES + self.shared_bytes) / self.member_bytes if shares else few
        )
        if self.count <= width or self.count * self.member_bytes <= 4 * FEW_BYTES:
            return self._together(state, leave=0)
        even = math.ceil(self.count / math.ceil(self.count / width))
        if even < NARROWING:
            return self._in_turn(state, even)
        state = self._regrouped(state, even, leave=even // NARROWING)
        return self._regrouped(state, even // NARROWING, leave=0)

    def whole[State: Carry](self, state: State, stride: int = STRIDE) -> State:
        widths = [self.count]
        while widths[-1] >= NARROWING and widths[-1] * self.member_bytes > LAUNCH_BYTES:
            most = _power_of_two(REGROUP_SHARE * memory.device_bytes() / self.member_bytes)
            widths.append(min(widths[-1] // NARROWING, most))
        leaves = [width // NARROWING for width in widths[:-1]] + [0]
        state = self._together(state, leaves[0], stride)
        for width, leave in zip(widths[1:], leaves[1:]):
            state = self._regrouped(state, width, leave, stride)
        return state

    def _together[State: Carry](self, state: State, leave: int, stride: int = 1) -> State:
        return _advance(self.stepper, self.mapped, leave, stride, self.problem, state)

    def _in_turn[State: Carry](self, state: State, width: int) -> State:
        """XLA compiles the steps of a few small members as one function, and slices are cheap."""

        def advance_chunk(chunk: Array, state: State) -> State:
            first = jnp.minimum(chunk * width, self.count - width)
            cut = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=width)

            def own(leaf: Array, *has: bool) -> Array:
                if not any(has):
                    return leaf
                rows = lax.collapse(leaf, 0, sum(has))
                if all(has):
                    return cut(rows)
                return jnp.stack([rows[self._row(first + i, has)] for i in range(width)])

            problem = jax.tree.map(own, self.problem, *self.mapped)
            part = _advance(self.stepper, (self.private,), 0, 1, problem, jax.tree.map(cut, state))
            paste = partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            return jax.tree.map(paste, state, part)

        return self._for_chunks(jnp.int32(math.ceil(self.count / width)), advance_chunk, state)

    def _regrouped[State: Carry](
        self, state: State, width: int, leave: int, stride: int = 1
    ) -> State:
        """Gather the running members `width` at a time, and advance each such chunk."""
        running = state.running.ravel()
        (queue,) = jnp.nonzero(running, size=self.count + width, fill_value=self.count)

        def advance_chunk(chunk: Array, state: State) -> State:
            members = lax.dynamic_slice_in_dim(queue, chunk * width, width)
            # The padding repeats a member that is under way, since a first step may be costly.
            flat = jnp.where(members < self.count, members, queue[0])

            def gather(leaf: Array, *has: bool) -> Array:
                if not any(has):
                    return leaf
                return take(lax.collapse(leaf, 0, sum(has)), self._row(flat, has))

            problem = jax.tree.map(gather, self.problem, *self.mapped)
            part = jax.tree.map(lambda leaf: take(leaf, flat), state)
            part = part._replace(running=members < self.count)
            part = _advance(self.stepper, (self.private,), leave, stride, problem, part)
            return jax.tree.map(lambda old, new: old.at[members].set(new, mode="drop"), state, part)

        return self._for_chunks((jnp.sum(running) + width - 1) // width, advance_chunk, state)

    def _for_chunks[State: Carry](self, chunks: Array, advance: Callable, state: State) -> State:
        """Loop over the state with its batch axes merged."""
        state = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, len(self.shape)), state)
        state = lax.fori_loop(jnp.zeros_like(chunks), chunks, advance, state)
        return jax.tree.map(lambda leaf: leaf.reshape(self.shape + leaf.shape[1:]), state)

    def _row(self, member: Array, has: tuple[bool, ...]) -> Array:
        """Find members in a leaf that has some of the batch axes, merged."""
        row = 0 * member
        for along, length in compress(zip(jnp.unravel_index(member, self.shape), self.shape), has):
            row = row * length + along
        return row


def _advance[State: Carry](
    stepper: Stepper[State], mapped: Mapped, leave: int, stride: int, problem: PyTree, state: State
) -> State:
    """Step a batch in unison until at most `leave` members are running."""

    def member(problem: PyTree, state: State) -> State:
        step = stepper(problem)

        def guarded(_: PyTree, state: State) -> State:
            return select(state.running, step(state), state)

        return lax.while_loop(
            lambda state: _total_over_batch(state.running.astype(jnp.int32)) > leave,
            partial(guarded, 0) if stride == 1 else partial(lax.fori_loop, 0, stride, guarded),
            state,
        )

    run = member
    for has_axis in reversed(mapped):
        in_axes = jax.tree.map(lambda has: 0 if has else None, has_axis)
        run = jax.vmap(run, in_axes=(in_axes, 0))
    return run(problem, state)


def anywhere(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Say whether any member of the batch has `flag`, so that a `cond` on it can skip its work.

    Members must stay independent, so the work must leave the answer as it is without the flag.
    """
    return _total_over_batch(flag.astype(jnp.int32)) > 0


def _over_batch(reduce: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Like `psum` and `pmax`, which fail on a `vmap` axis inside `shard_map`."""
    reduced = custom_vmap(lambda value: value)
    reduced.def_vmap(lambda size, has_axis, values: (reduced(reduce(values)), False))
    return reduced


_total_over_batch = _over_batch(lambda counts: jnp.sum(counts, dtype=counts.dtype))
most_in_batch = _over_batch(partial(jnp.max, initial=0))


def _power_of_two(bound: float) -> int:
    return 2 ** max(0, int(math.log2(bound)))
