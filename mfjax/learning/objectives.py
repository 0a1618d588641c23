"""What `train` descends: the data's weight against the model's, estimated in one of four ways."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from mfjax.arrays import einsum, finite_part, inner
from mfjax.learning.likelihood import Rows, clamped_log_z, default_stopping, row_conditionals, whole
from mfjax.methods.base import Method, Start
from mfjax.methods.exact.method import Exact
from mfjax.methods.gibbs.chains import Chains
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.mean_field import MeanField
from mfjax.methods.plefka.method import Plefka
from mfjax.models.base import Model
from mfjax.models.problem import Problem
from mfjax.models.rbm import RBM
from mfjax.solve.batch import map_in_pieces

COMPLETION_SWEEPS = 10  # that draw a row's missing values


class Estimate(NamedTuple):
    loss: Float[Array, ""]  # whose gradient is the direction to learn in
    sound: Bool[Array, ""]
    memory: Any  # what the next step starts from


class Objective(NamedTuple):
    """The loss of one member of a batch."""

    kind: str
    method: Method
    gaps: bool

    @classmethod
    def choose(cls, kind: str | None, model: Model, method: Method, gaps: bool) -> "Objective":
        responds = isinstance(method, MeanField) and model.arity <= 2 and not gaps
        responds &= model.visible_size == model.size
        if kind is None:
            kind = "moments" if responds else "likelihood"
        if kind not in ("likelihood", "moments"):
            raise ValueError(f"There is no objective {kind!r}. Use 'likelihood' or 'moments'.")
        if kind == "moments" and not responds:
            raise ValueError(
                "Linear response gives the moments of pairs under a mean field method, so it needs "
                "one, a pairwise model and data with nothing hidden. Use objective='likelihood'."
            )
        if isinstance(method, Gibbs):
            kind = "chains"
        elif isinstance(model, RBM) and isinstance(method, Plefka):
            kind = "relaxation"
        return cls(kind, method, gaps)

    def first_memory(self, key: Array, model: Model, rows: Rows) -> Any:
        if self.kind == "chains":
            count = self.method.chains  # type: ignore[attr-defined]
            if isinstance(model, RBM):  # its chains cost as much as its rows
                count = min(count, max(len(rows), 10))
            starts = _padded(model, jax.random.choice(key, rows, (count,)))
            system = Problem(model).system()
            return jax.vmap(system.values_of)(system.completed(key, starts))[
                :, : model.visible_size
            ]
        if self.kind == "relaxation" or isinstance(self.method, Exact):
            return None
        cold = jax.eval_shape(partial(whole, self.method), model)
        messages = None if cold.messages is None else jnp.zeros_like(cold.messages)
        return Start(jnp.full_like(cold.marginals, jnp.nan), messages)

    def estimate(
        self, key: Array, model: Model, rows: Rows, weights: Array, memory: Any
    ) -> Estimate:
        """`weights` add up to 1."""
        data_key, model_key = jax.random.split(key)
        sound: Any = True
        if self.kind == "chains":
            rows = _completed(data_key, model, rows) if self.gaps else rows
            shares = jnp.append(-weights, jnp.full(len(memory), 1 / len(memory), weights.dtype))
            both = jnp.concatenate([rows, memory])
            loss = inner(shares, finite_part(model.log_weights(both)))
            memory = _sweep(model_key, lax.stop_gradient(model), both, len(memory))
            return Estimate(loss, ~Problem(model).has_nan(), memory)

        clamped, sound = clamped_log_z(self.method, self.gaps, model, rows)
        sound = jnp.all(sound & jnp.isfinite(clamped) | (weights == 0))
        if self.kind == "relaxation":
            log_z = inner(weights, _relaxed_log_z(self.method, model, rows))  # type: ignore[arg-type]
        elif self.kind == "moments":
            log_z, converged, memory = _responding_log_z(self.method, model, memory)  # type: ignore[arg-type]
            sound &= converged
        else:
            result = whole(self.method, model, memory)
            log_z, sound = result.log_z, sound & result.converged
            memory = memory and Start(result.marginals, result.messages)
        return Estimate(log_z - inner(weights, finite_part(clamped)), sound, memory)

    def score(self, model: Model, rows: Rows) -> Float[Array, ""]:
        """Return the loss on held-out rows: by the likelihood where that can be trusted."""
        if self.kind == "likelihood" or (self.gaps and self.kind != "chains"):
            clamped, sound = clamped_log_z(self.method, None, model, rows)
            result = whole(self.method, model)
            return jnp.where(sound.all() & result.converged, result.log_z - clamped.mean(), jnp.nan)
        rows = _completed(jax.random.key(0), model, rows) if self.gaps else rows
        return -row_conditionals(model, rows).mean()


def _padded(model: Model, rows: Rows) -> Rows:
    return jnp.pad(rows, ((0, 0), (0, model.size - rows.shape[1])), constant_values=jnp.nan)


def _completed(key: Array, model: Model, rows: Rows) -> Rows:
    def one(job: tuple[Array, Array]) -> Array:
        chains, (first, second) = Chains(Problem(model, job[1])), jax.random.split(job[0])
        return chains.system.values_of(
            chains.run(second, chains.independent(first, 1), COMPLETION_SWEEPS)[0]
        )

    model = lax.stop_gradient(model)
    jobs = jax.random.split(key, len(rows)), _padded(model, rows)
    return map_in_pieces(one, jobs, 64 * model.size)[:, : model.visible_size]


def _sweep(key: Array, model: Model, rows: Rows, count: int) -> Rows:
    """Advance the chains, which are the last `count` rows. An RBM's hidden layer is not kept."""
    visible = rows[-count:]
    if isinstance(model, RBM):
        # Random bits cost as much as the products, and a noisy gradient needs only 16 a unit.
        bits = jax.random.bits(key, (count, -(-model.size // 2)), jnp.uint32)
        halves = jnp.concatenate([bits >> 16, bits & 0xFFFF], axis=1)[:, : model.size]
        noise = (halves.astype(rows.dtype) + 0.5) / 2**16
        # Of all the rows, so that this is the product that the gradient needs anyway.
        chances = jax.nn.sigmoid(model.hidden_odds(rows)[-count:])
        hidden = noise[:, model.visible_size :] < chances
        odds = einsum("rh,vh->rv", hidden.astype(visible.dtype), model.w) + model.visible_bias
        return (noise[:, : model.visible_size] < jax.nn.sigmoid(odds)).astype(visible.dtype)
    chains = Chains(Problem(model))
    return jax.vmap(chains.system.values_of)(
        chains.sweep(key, jax.vmap(chains.system.state_of)(visible))
    )


def _relaxed_log_z(method: MeanField, model: RBM, rows: Rows) -> Float[Array, " rows"]:
    """A trained machine has many minima, so each row relaxes a few steps towards its own."""
    # TAP's minima describe a small machine poorly, so there a row should stay close to the data.
    steps = min(10, max(2, round(model.size**0.5 / 3)))
    frozen = lax.stop_gradient(model)
    system, live = Problem(frozen).system(), Problem(model).system()
    rows = jnp.where(jnp.isnan(rows), 0.5, rows)
    starts = jnp.concatenate([rows, jax.nn.sigmoid(frozen.hidden_odds(rows))], axis=1)

    def one(start: Array) -> Array:
        def relax(_: Array, mean: Array) -> Array:
            for layer in slice(model.visible_size, None), slice(model.visible_size):
                goal = system.mean(system.h + method.force(system, mean))[layer]
                mean = mean.at[layer].add((goal - mean[layer]) / 2)
            return mean

        mean = lax.fori_loop(0, steps, relax, system.from_user(start))
        return -method.free_energy(live, mean)

    return jax.vmap(one)(starts)


def _responding_log_z(method: MeanField, model: Model, init: Start) -> tuple[Array, Array, Start]:
    """Return ln Z, but with the moments of linear response as its gradient."""
    root, covariance, problem = method.response(
        Problem(lax.stop_gradient(model)), init, default_stopping(model, method)
    )
    frozen, system = problem.system(), Problem(model).without_nan().system()
    mean = finite_part(frozen.mean(root.state))
    # A quadratic's mean is its value at the means, plus half its Hessian on the covariance.
    curvature = jax.vmap(lambda row: jax.jvp(jax.grad(system.couplings.energy), (mean,), (row,))[1])
    energy = inner(system.h, mean) + system.couplings.energy(mean) + system.offset
    energy += jnp.trace(curvature(finite_part(covariance))) / 2
    log_z = root.log_z + energy - lax.stop_gradient(energy)
    return log_z, root.converged, Start(frozen.marginals(root.state))
