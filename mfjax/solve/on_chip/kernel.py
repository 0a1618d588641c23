"""Launch a function of one member as a Pallas kernel, with a warpgroup for each member."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, PyTree

from mfjax.arrays import standard_promotion
from mfjax.solve.loop import within_kernel
from mfjax.solve.on_chip.translation import Program, Translation, constants, rank_of
from mfjax.solve.on_chip.warpgroup import Warpgroup, padded
from mfjax.solve.rules import custom_jvp


@partial(custom_jvp, static=2)
def on_chip(size: int, function: Callable, *arguments: PyTree) -> PyTree:
    """Call `function`, whose arrays are vectors and matrices over `size` spins."""
    with within_kernel():
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    answers = _launcher(size, program, 0)(*map(jnp.asarray, jax.tree.leaves(arguments)))
    return jax.tree.unflatten(jax.tree.structure(shapes), answers)


@on_chip.defjvp
def _on_chip_jvp(size: int, function: Callable, primals: tuple, tangents: tuple) -> tuple:
    return on_chip(size, function, *primals), jax.jvp(function, primals, tangents)[1]


def _launcher(size: int, program: Program, axes: int) -> Callable[..., list[Array]]:
    """Every array has this many batch axes, with length 1 where the members share it."""

    @custom_vmap
    @standard_promotion()
    def launch(*arrays: Array) -> list[Array]:
        return _launch(size, program, axes, arrays)

    @launch.def_vmap
    def add_axis(_: int, has_axis: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        wider = (array if has else array[None] for array, has in zip(arrays, has_axis))
        answers = _launcher(size, program, axes + 1)(*wider)
        return answers, [True] * len(answers)

    return launch


def _launch(size: int, program: Program, axes: int, arrays: tuple[Array, ...]) -> list[Array]:
    held = {id(array): array for array in constants(program)}
    inputs = [*arrays, *(jnp.asarray(array)[(None,) * axes] for array in held.values())]
    batch, width = jnp.broadcast_shapes(*(array.shape[:axes] for array in inputs)), padded(size)
    if not (count := math.prod(batch)):
        return [jnp.zeros(batch + aval.shape, aval.dtype) for aval in program.out_avals]

    def packed(array: Array) -> Array:
        rank = rank_of(array.shape[axes:], size)
        rows = array.astype(_stored(array.dtype)).reshape(-1, *[size] * rank)
        return jnp.pad(rows, [(0, 0), *[(0, width - size)] * rank])

    def kernel(*refs: Any) -> None:
        member, chip = lax.axis_index("member"), Warpgroup(size, refs[-1])

        def load(ref: Any, array: Array) -> PyTree:
            value = chip.load(ref, _row(member, batch, array.shape[:axes]))
            return jax.tree.map(lambda x: x != 0, value) if array.dtype == bool else value

        values = list(map(load, refs, inputs))
        translation = Translation(chip, dict(zip(held, values[len(arrays) :])))
        answers = translation.run(program, *values[: len(arrays)])
        answers = translation.filled(answers, program.jaxpr.outvars)
        for ref, answer in zip(refs[len(inputs) :], answers):
            ref[member] = answer.astype(ref.dtype)  # type: ignore[union-attr]

    def slot(aval: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (count, *[width] * rank_of(aval.shape, size)), _stored(aval.dtype)
        )

    answers = plgpu.kernel(
        kernel,
        out_type=list(map(slot, program.out_avals)),
        scratch_types=[plgpu.SMEM((width,), jnp.float32)],
        grid=(count,),
        grid_names=("member",),
        interpret=None if jax.default_backend() == "gpu" else plgpu.InterpretGPUParams(),
    )(*map(packed, inputs))
    return [
        (rows[:, :size] if rows.ndim > 1 else rows).reshape(batch + aval.shape).astype(aval.dtype)
        for rows, aval in zip(answers, program.out_avals)
    ]


def _stored(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _row(member: Array, batch: tuple[int, ...], own: tuple[int, ...]) -> Array:
    """Find a member in an array that lacks some of the batch axes."""
    if own == batch:
        return member
    row = 0 * member
    for axis, length in enumerate(own):
        if length > 1:
            place = lax.div(member, jnp.int32(math.prod(batch[axis + 1 :])))
            row = row * length + lax.rem(place, jnp.int32(length))
    return row
