"""One program for one process or many: python cluster.py [HOST:PORT COUNT INDEX]."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import mfjax as mf

if len(sys.argv) > 1:
    address, count, index = sys.argv[1], *map(int, sys.argv[2:])
    # Under SLURM, Open MPI or on Cloud TPUs, `jax.distributed.initialize()` finds all this itself.
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

by_row = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))


def spread(array):
    """Each process hands over only its own rows. In real use, it would load only those."""
    own = np.split(array, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(by_row, own)


rng = np.random.default_rng(0)
w = np.triu(rng.normal(0, 0.1, (64, 8, 8)), 1)
result = mf.infer(mf.Ising(spread(rng.normal(0, 0.3, (64, 8))), spread(w + w.mT)), mf.TAP())

data = spread(np.where(rng.random((512, 8)) < rng.random((512, 1)), 1.0, -1.0))
trained = mf.train(mf.Ising(np.zeros(8), np.zeros((8, 8))), data, mf.TAP(), steps=20).model

print(
    f"processes {jax.process_count()}, mean ln Z {result.log_z.mean():.5f}, "
    f"mean coupling {trained.w.mean():.5f}"
)
