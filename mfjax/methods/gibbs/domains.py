"""Cluster moves: turn over a whole domain, which moves of one variable cannot.

A domain is a set of variables that are frozen in each chain, and differ between chains together.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from mfjax.arrays import einsum, finite_part, varying_alike
from mfjax.methods.gibbs.chains import Chains, Count
from mfjax.variables.base import States, Variables

MAX_DOMAINS = 32
FROZEN = 0.04  # the variance between the chains' averages, from which a variable starts a domain
RELATED = 0.15  # the squared correlation with a domain's seed from which a variable follows it


class Domains(NamedTuple):
    """The one after those that were `found` holds every variable."""

    found: Int[Array, ""]
    seeds: Int[Array, " domains"]
    likeness: Float[Array, "domains n"]  # of each variable to each seed

    @classmethod
    def none(cls, size: int, dtype: np.dtype) -> Self:
        count = min(MAX_DOMAINS, size) + 1
        return cls(jnp.int32(0), jnp.zeros(count, "int32"), jnp.zeros((count, size), dtype))

    @classmethod
    def among(cls, variables: Variables, means: States) -> Self:
        """Seed each at the variable whose variance the domains so far explain least."""
        marginals = jax.vmap(variables.marginals_of)(means)
        changes = (marginals - marginals.mean(axis=0)) / len(means) ** 0.5
        variances = jnp.sum(changes**2, axis=(0, 2))

        def left(domains: Domains) -> Float[Array, " n"]:
            return variances * (1 - domains.likeness.max(axis=0))

        def is_wanted(domains: Domains) -> Bool[Array, ""]:
            return (left(domains).max() > FROZEN) & (domains.found < len(domains.seeds) - 1)

        def add(old: Domains) -> Domains:
            seed = left(old).argmax().astype("int32")
            shared = jnp.sum(
                einsum("ca,cs->as", changes[:, seed], changes.reshape(len(means), -1)) ** 2, 0
            )
            shared = shared.reshape(marginals.shape[1:]).sum(axis=1)
            likeness = finite_part(shared / variances / (shared[seed] / variances[seed]))
            likeness = old.likeness.at[old.found].set(jnp.minimum(likeness, 1))
            return Domains(old.found + 1, old.seeds.at[old.found].set(seed), likeness)

        last = lax.while_loop(
            is_wanted, add, varying_alike(Domains.none(variables.size, means.dtype))
        )
        return cls(
            last.found,
            last.seeds.at[last.found].set(variances.argmax().astype("int32")),
            last.likeness,
        )

    def moved(self, chains: Chains, key: Key[Array, ""], states: States, most: Count) -> States:
        """Try in turn to exchange two states throughout each domain, by Barker's rule."""
        system, (first_key, key) = chains.system, jax.random.split(key)
        counts = jnp.asarray(system.variables.state_counts)
        allowed = (system.variables.log_table(system.h) > -jnp.inf).T
        nearest, first = (
            self.likeness.argmax(axis=0),
            (jax.random.bits(first_key, dtype="uint32") >> 8).astype("int32"),
        )

        def move(index: Array, old: tuple[States, Array]) -> tuple[States, Array]:
            (states, logs), domain = old, (first + index) % (self.found + 1)
            noise = jax.random.uniform(
                jax.random.fold_in(key, index), (3, len(states), 1), logs.dtype
            )
            numbers = system.variables.numbered(system.rows_of(states)).astype("int32")
            own, others = numbers[:, self.seeds[domain], None], counts[self.seeds[domain]] - 1
            other = (own + 1 + (noise[0] * others).astype("int32")) % (others + 1)
            # Half the chains leave to other domains the variables that are more like those.
            inside = (self.likeness[domain] > RELATED) & ((nearest == domain) | (noise[1] < 0.5))
            inside = (inside | (domain == self.found)) & allowed[own[:, 0]] & allowed[other[:, 0]]
            swapped = jnp.where(
                inside & ((numbers == own) | (numbers == other)), own + other - numbers, numbers
            )
            new = system.states_of(system.variables.coded(swapped).astype(logs.dtype))
            new_logs = chains.log_weights(new)
            is_taken = noise[2, :, 0] < jax.nn.sigmoid(new_logs - logs)
            return jnp.where(is_taken[:, None], new, states), jnp.where(is_taken, new_logs, logs)

        moves = jnp.minimum(self.found + (self.found > 1), most)
        return lax.fori_loop(0 * moves, moves, move, (states, chains.log_weights(states)))[0]
