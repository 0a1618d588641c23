"""What the main jobs compile to for an H100."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import mfjax as mf
from tests import oracles
from tests.gpu.h100 import compiled, needs_compiler
from tests.gpu.test_on_chip import Own

pytestmark = needs_compiler
MIB = 2**20


def glasses(count, size):
    return (jax.ShapeDtypeStruct((count, *[size] * rank), "float32") for rank in (1, 2))


def grid():
    edges = oracles.grid_edges(64, 64)
    return mf.SparseIsing(np.zeros(64**2), edges, np.full(len(edges), 0.3))


@pytest.mark.parametrize(
    ("method", "size"), [(mf.TAP(), 64), (mf.Naive(), 32), (Own(), 16)], ids=str
)
def test_a_solve_on_chip_leaves_nothing_to_the_host(method, size):
    program = compiled(
        lambda h, w: mf.infer(mf.Ising(h, w), method, solver=mf.OnChip()), *glasses(65_536, size)
    )
    assert not {"While", "Conditional"} & set(program.thunks) and len(program.thunks) <= 20
    assert program.spills and not any(program.spills)
    assert program.workspace < 100 * MIB


@pytest.mark.parametrize("size", [50, 128])
def test_so_does_a_gradient_with_evidence(size):
    def loss(h, w, evidence):
        return mf.infer(mf.Ising(h, w), mf.TAP(), evidence, solver=mf.OnChip()).mean.var()

    h, w = glasses(4096, size)
    program = compiled(jax.grad(loss, (0, 1)), h, w, h)
    assert "While" not in program.thunks
    assert program.spills and not any(program.spills)


def test_xla_holds_one_copy_of_the_couplings():
    h, w = glasses(48, 256)
    program = compiled(lambda h, w: mf.infer(mf.Ising(h, w), mf.TAP()), h, w)
    assert program.workspace < 1.2 * 4 * w.size and "Conditional" not in program.thunks


def test_a_step_of_belief_propagation_is_one_launch():
    program = compiled(lambda model: mf.infer(model, mf.Bethe().hopeful(model)), grid())
    assert program.thunks.count("CommandBuffer") == 3  # before the loop, within it and after it
    assert not {"Conditional", "CustomCall"} & set(program.thunks)


def test_a_step_of_adaptive_tap_factorises_once():
    program = compiled(lambda h, w: mf.infer(mf.Ising(h, w), mf.AdaptiveTAP()), *glasses(40, 48))
    assert program.thunks.count("TriangularSolve") == 1


def test_the_manuals_option_leaves_no_step_to_the_host():
    manual = (Path(__file__).parents[2] / "docs/devices.md").read_text("utf-8")
    options = {"xla_gpu_enable_command_buffer": re.search(r'parts = "(.*)"', manual)[1]}
    tap = compiled(lambda h, w: mf.infer(mf.Ising(h, w), mf.TAP()), *glasses(48, 256), **options)
    bethe = compiled(lambda model: mf.infer(model, mf.Bethe().hopeful(model)), grid(), **options)
    assert tap.from_the_host == bethe.from_the_host == ["CommandBuffer"]
