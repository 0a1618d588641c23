"""What a JAX user writes today."""

import jax
import jax.numpy as jnp


def damped_tap(h, w, tol=1e-5):
    squares = w * w

    def step(state):
        mean, _, steps = state
        new = jnp.tanh(h + w @ mean - mean * (squares @ (1 - mean**2)))
        return (mean + new) / 2, jnp.max(jnp.abs(new - mean)), steps + 1

    start = jnp.tanh(h), jnp.float32(1), 0
    return jax.lax.while_loop(lambda state: (state[1] > tol) & (state[2] < 5000), step, start)[0]


def full_precision():
    """The CPU has it anyway, and newer JAX is slower there if it is asked for."""
    return jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest")


batched_tap = jax.jit(jax.vmap(damped_tap))
shared_matrix_tap = jax.jit(jax.vmap(damped_tap, (0, None)))
