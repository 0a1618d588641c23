"""A hash table in arrays of fixed shape, which all the keys probe at once."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from mfjax.arrays import take, varying_alike

Keys = UInt32[Array, "2 ..."]  # 64 bits that look random


class HashTable(NamedTuple):
    keys: Keys
    slots: Int[Array, " slots"]  # the place of a key among `keys`, or -1

    @classmethod
    def of(cls, keys: Keys) -> tuple[Self, Int[Array, " count"]]:
        """Also return, for each key, the place of the one copy that stands for it."""
        places = jnp.arange(keys.shape[1], dtype=np.int32)

        def probe(state: tuple) -> tuple:
            turn, table, found = state
            slot = table._slot(keys, turn)
            claims = jnp.where((found < 0) & (take(table.slots, slot) < 0), places, -1)
            slots = table.slots.at[slot].max(claims, mode="promise_in_bounds")
            table, held = table._replace(slots=slots), take(slots, slot)
            return turn + 1, table, jnp.where(table._holds(held, keys), held, found)

        empty = cls(keys, jnp.full(2 ** (len(places).bit_length() + 1), -1, np.int32))
        start = varying_alike((np.uint32(0), empty, jnp.full_like(places, -1)))
        return lax.while_loop(lambda state: (state[2] < 0).any(), probe, start)[1:]

    def find(self, keys: Keys) -> Int[Array, "..."]:
        """Return the places of these keys, and -1 for those that are missing."""

        def probe(state: tuple) -> tuple:
            turn, waiting, found = state
            held = take(self.slots, self._slot(keys, turn))
            return (
                turn + 1,
                waiting & (held >= 0) & ~self._holds(held, keys),
                jnp.where(waiting, held, found),
            )

        start = np.uint32(0), jnp.ones_like(keys[0], bool), jnp.zeros_like(keys[0], np.int32)
        return lax.while_loop(lambda state: state[1].any(), probe, varying_alike(start))[2]

    def _slot(self, keys: Keys, turn: Array) -> Int[Array, "..."]:
        mixed = (keys[0] ^ keys[1] >> 15) * np.uint32(0x9E3779B1) >> 33 - len(
            self.slots
        ).bit_length()
        return ((mixed + turn * (keys[1] >> 8 | 1)) % len(self.slots)).astype(np.int32)

    def _holds(self, held: Array, keys: Keys) -> Bool[Array, "..."]:
        first, second = (take(half, jnp.maximum(held, 0)) for half in self.keys)
        return (held >= 0) & (first == keys[0]) & (second == keys[1])
