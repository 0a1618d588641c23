"""Compile for an H100 with XLA's own GPU compiler, on a machine that has none."""

import re
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

NAME = "NVIDIA H100 80GB HBM3"
MEMORY = 84_942_979_072
# The chip's figures, under the names of XLA's GpuTargetConfigProto.
FIGURES = {
    "name": f'"{NAME}"',
    "device_vendor": '"NVIDIA Corporation"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": most for axis, most in zip("xyz", [1024, 1024, 64])},
    **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", [31, 16, 16])},
    **{f"registers_per_{place}_limit": 2**16 for place in ("core", "block")},
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": MEMORY,
    "device_address_bits": 64,
    "memory_bandwidth": 3_352_320_000_000,
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}
TARGET = f"""
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in FIGURES.items())} }}
platform_name: "CUDA" device_description_str: "{NAME}" dnn_version_info {{ major: 9 minor: 10 }}
"""


needs_compiler = pytest.mark.skipif(
    not find_spec("jax_cuda13_plugin"), reason="needs JAX's CUDA plugin: see .ci/gpu"
)


class Program(NamedTuple):
    thunks: list[str]  # the kinds of step that the host takes, with those inside its loops
    from_the_host: list[str]  # the outermost of those
    workspace: int  # bytes
    spills: list[int]  # bytes, of each Mosaic kernel
    text: str


def compiled(function, *arguments, **options):
    """Each argument is a pytree of arrays or of their shapes."""
    (device,) = topologies.get_topology_desc(
        platform="cuda", target_config=TARGET, topology="1x1x1"
    ).devices
    place = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place), arguments
    )
    chip = jax.sharding.AbstractDevice(NAME, None, "cuda")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("mfjax.solve.memory.device_bytes", lambda: MEMORY),
        mock.patch.dict("os.environ", MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1"),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)),
    ):
        program = jax.jit(function).lower(*shapes).compile({"xla_dump_to": folder, **options})
        (thunks,) = Path(folder).glob("*thunk_sequence*after*")
        reports = "".join(path.read_text() for path in Path(folder).glob("*.ptxas"))
        return Program(
            re.findall(r"\d: k(\w+)", thunks.read_text()),
            re.findall(r"^\d+: k(\w+)", thunks.read_text(), re.MULTILINE),
            program.memory_analysis().temp_size_in_bytes,
            list(map(int, re.findall(r"(\d+) bytes spill stores", reports))),
            program.as_text(),
        )
