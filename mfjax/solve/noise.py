"""Uniform random numbers in bulk, which are most of the work of a sweep."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32
from jaxtyping import Array, Float, Key

BITS = 23  # of a float32's fraction


def uniform(key: Key[Array, ""], shape: tuple[int, ...], dtype: np.dtype) -> Float[Array, "..."]:
    """Draw from 0 to 1, without either. JAX's own float32 uses only half of each hash."""
    count = math.prod(shape)
    if dtype != jnp.float32 or count >= 2**32:
        return jax.random.uniform(key, shape, dtype, minval=np.finfo(dtype).tiny)
    words = threefry_2x32(jax.random.bits(key, (2,), "uint32"), jnp.arange(count, dtype="uint32"))
    return (((words >> 32 - BITS).astype("int32").astype(dtype) + 0.5) / 2**BITS).reshape(shape)
