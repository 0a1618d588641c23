"""Time PGMax, in an environment of its own: `python run_pgmax.py JOB.npz`.

It is given the better of damping 0 and 0.5, the least iteration count that reaches the goal, only
the nonzero entries of each table, and one-variable factors as evidence.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from pgmax import fgraph, fgroup, infer, vgroup

MOST_ITERATIONS = 3000


def build(job):
    counts = job["cardinalities"].astype(int)
    variables = vgroup.NDVarArray(num_states=counts, shape=counts.shape)
    graph, potentials = fgraph.FactorGraph(variable_groups=variables), {}
    names = variables[:]
    for stack in range(job["stacks"]):
        scopes, tables = job[f"scopes_{stack}"], job[f"tables_{stack}"]
        states = np.argwhere(np.ones(tables.shape[2:]))
        tables = tables.reshape(*tables.shape[:2], -1)
        patterns, which = np.unique(np.isfinite(tables[0]), axis=0, return_inverse=True)
        for number, kept in enumerate(patterns):
            rows = which.ravel() == number
            values = tables[:, rows][..., kept]
            members = [[names[v] for v in scope] for scope in scopes[rows].tolist()]
            group = fgroup.EnumFactorGroup(members, states[kept], values[0])
            graph.add_factors(group)
            potentials[group] = values
    engine = infer.build_inferer(graph.bp_state, backend="bp")

    def start(evidence, *values):
        updates = dict(zip(potentials, values))
        return engine.init(evidence_updates={variables: evidence}, log_potentials_updates=updates)

    def marginals(arrays):
        return infer.get_marginals(engine.get_beliefs(arrays))[variables]

    def run(iterations, damping, arrays):
        return engine.run(arrays, num_iters=iterations, damping=damping, temperature=1.0)

    return jax.vmap(start)(job["fields"], *potentials.values()), run, marginals


def solver(run, marginals, iterations, damping):
    return jax.jit(jax.vmap(lambda arrays: marginals(run(iterations, damping, arrays))))


def least_iterations(arrays, run, marginals, job, damping):
    step, read = jax.jit(jax.vmap(partial(run, 1, damping))), jax.jit(jax.vmap(marginals))
    path = []
    while len(path) < MOST_ITERATIONS:
        arrays = step(arrays)
        path.append(np.asarray(read(arrays)))
        if np.abs(path[-1] - job["reference"]).max() <= job["goal"]:
            return len(path)
    # It may have settled on another of several solutions, which is as good an answer.
    (far,) = np.nonzero([np.abs(point - path[-1]).max() > job["goal"] for point in path])
    settled = int(far.max(initial=-1)) + 2
    return settled if settled < MOST_ITERATIONS * 2 // 3 else MOST_ITERATIONS


def timed(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def main():
    job = dict(np.load(sys.argv[1]))
    start = time.perf_counter()
    arrays, run, marginals = build(job)
    set_up = time.perf_counter() - start
    if len(sys.argv) > 2:
        first = timed(lambda: solver(run, marginals, int(sys.argv[2]), float(sys.argv[3]))(arrays))
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return {"seconds": set_up + first, "megabytes": int(peak) * 1024 / 1e6}
    iterations, damping = min(
        (least_iterations(arrays, run, marginals, job, d), d) for d in (0.0, 0.5)
    )
    if iterations == MOST_ITERATIONS:
        return None
    solve = solver(run, marginals, iterations, damping)
    times = [timed(lambda: solve(arrays)) for _ in range(8)]
    return {"seconds": float(np.median(times[1:])), "iterations": iterations, "damping": damping}


if __name__ == "__main__":
    print(json.dumps(main()))
