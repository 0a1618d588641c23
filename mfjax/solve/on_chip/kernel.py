"""Launch a function of one member as a Pallas kernel, with a warpgroup for every few members."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, pallas
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxpr_as_fun
from jax.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, PyTree

from mfjax.arrays import standard_promotion
from mfjax.solve.loop import within_kernel
from mfjax.solve.on_chip.translation import Program, Translation, constants, rank_of
from mfjax.solve.on_chip.warpgroup import Warpgroup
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
    return jax.jvp(function, primals, tangents)


def _launcher(size: int, program: Program, axes: int) -> Callable[..., list[Array]]:
    """Every array has this many batch axes, with length 1 where the members share it."""

    @custom_vmap
    @standard_promotion()
    def launch(*arrays: Array) -> list[Array]:
        kernel = partial(_launch, size, program, axes)
        if jax.default_backend() != "gpu":
            return kernel(*arrays)
        return lax.platform_dependent(*arrays, cuda=kernel, default=partial(_mapped, program, axes))

    @launch.def_vmap
    def add_axis(_: int, has_axis: list[bool], *arrays: Array) -> tuple[list[Array], list[bool]]:
        wider = (array if has else array[None] for array, has in zip(arrays, has_axis))
        answers = _launcher(size, program, axes + 1)(*wider)
        return answers, [True] * len(answers)

    return launch


def _mapped(program: Program, axes: int, *arrays: Array) -> list[Array]:
    """A machine with a GPU may still have been told to keep these arrays on its CPU."""
    if not axes:
        return jaxpr_as_fun(program)(*arrays)
    (count,) = jnp.broadcast_shapes(*(array.shape[:1] for array in arrays))
    own = [0 if len(array) == count else None for array in arrays]
    arrays = tuple(array[0] if axis is None else array for array, axis in zip(arrays, own))
    return jax.vmap(partial(_mapped, program, axes - 1), tuple(own))(*arrays)


def _launch(size: int, program: Program, axes: int, *arrays: Array) -> list[Array]:
    if not axes:
        return [answer[0] for answer in _launch(size, program, 1, *(a[None] for a in arrays))]
    held, chip = {id(array): array for array in constants(program)}, Warpgroup(size)
    inputs = [*arrays, *(jnp.asarray(array)[(None,) * axes] for array in held.values())]
    batch = jnp.broadcast_shapes(*(array.shape[:axes] for array in inputs))
    if 0 in batch:
        return [jnp.zeros(batch + aval.shape, aval.dtype) for aval in program.out_avals]
    # A warpgroup takes neighbours along the longest axis.
    along = batch.index(max(batch))
    group = [chip.members if axis == along else 1 for axis in range(axes)]
    grid = [math.ceil(length / taken) for length, taken in zip(batch, group)]

    def slot(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        spins = [chip.width] * rank_of(shape[axes:], size)
        stored = jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32
        return jax.ShapeDtypeStruct((*map(max, shape, group), *spins), stored)

    def padded(array: Array) -> Array:
        goal = slot(array.shape, array.dtype)
        array = array.astype(goal.dtype).reshape(*array.shape[:axes], *[size] * (goal.ndim - axes))
        return jnp.pad(array, [(0, new - old) for new, old in zip(goal.shape, array.shape)], "edge")

    def share(ref: Any) -> Any:
        """Cut out this warpgroup's members. The last group overlaps the one before it."""
        number = lax.axis_index("group")
        index: list = []
        for axis in reversed(range(axes)):
            number, place = (f(number, jnp.int32(grid[axis])) for f in (lax.div, lax.rem))
            start = jnp.minimum(place * group[axis], ref.shape[axis] - group[axis])
            index.insert(0, pallas.ds(start, chip.members) if axis == along else start)
        return ref.at[tuple(index)]

    def kernel(*refs: Any) -> None:
        views, chip.scratch = list(map(share, refs[:-1])), refs[-1]
        values = [
            jax.tree.map(lambda x: x != 0, value) if array.dtype == bool else value
            for array, value in zip(inputs, map(chip.load, views))
        ]
        translation = Translation(chip, dict(zip(held, values[len(arrays) :])))
        answers = translation.run(program, *values[: len(arrays)])
        filled = translation.filled(answers, program.jaxpr.outvars)
        for view, answer in zip(views[len(inputs) :], filled):
            chip.store(view, answer.astype(view.dtype))

    answers = plgpu.kernel(
        kernel,
        out_type=[slot(batch + aval.shape, aval.dtype) for aval in program.out_avals],
        scratch_types=[plgpu.SMEM(chip.shape(1), jnp.float32)],
        grid=(math.prod(grid),),
        grid_names=("group",),
        # The other semantics infers layouts: it takes twice as long, and finds none for 64 spins.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=None if jax.default_backend() == "gpu" else plgpu.InterpretGPUParams(),
    )(*map(padded, inputs))
    return [
        answer[tuple(map(slice, (*batch, size)))[: answer.ndim]]
        .reshape(batch + aval.shape)
        .astype(aval.dtype)
        for answer, aval in zip(answers, program.out_avals)
    ]
