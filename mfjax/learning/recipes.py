"""What suits each kind of model in `train`: the objective, the optimizer and its rate."""

import math

import optax

from mfjax.learning.layerwise import DeepChains, LayeredChains, Relaxation
from mfjax.learning.objectives import LinearResponse, Objective, PersistentChains
from mfjax.methods.base import Method
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.mean_field import MeanField
from mfjax.methods.plefka.method import Plefka
from mfjax.models.base import Model
from mfjax.models.dbm import DBM
from mfjax.models.rbm import RBM

MAX_RESPONSE = 2**13  # states, past which their covariance is too costly to be the default
_ADAM, _PLAIN = optax.adam(1.0), optax.sgd(1.0)


def chosen_objective(kind: str | None, model: Model, method: Method, gaps: bool) -> Objective:
    responds = isinstance(method, MeanField) and model.outline.couplings.arity <= 2 and not gaps
    responds &= model.visible_size == model.size
    if kind not in (None, "likelihood", "moments"):
        raise ValueError(f"There is no objective {kind!r}. Use 'likelihood' or 'moments'.")
    if kind == "moments" and not responds:
        raise ValueError(
            "Linear response gives the moments of pairs under a mean field method, so it needs "
            "one, a pairwise model and data with nothing hidden. Use objective='likelihood'."
        )
    if isinstance(model, DBM) and isinstance(method, Gibbs | Plefka):
        return DeepChains(method, gaps)
    if isinstance(method, Gibbs):
        return (LayeredChains if isinstance(model, RBM) else PersistentChains)(method, gaps)
    if isinstance(model, RBM) and isinstance(method, Plefka):
        return Relaxation(method, gaps)
    is_small = len(model.variables.owner) <= MAX_RESPONSE and model.outline.couplings.is_listed
    by_moments = kind == "moments" or kind is None and responds and is_small
    return (LinearResponse if by_moments else Objective)(method, gaps)


def default_optimizer(model: Model) -> optax.GradientTransformation:
    # Adam gives rare units as large steps as common ones, which costs an RBM several nats.
    return _PLAIN if isinstance(model, RBM | DBM) else _ADAM


def default_rate(model: Model, batch_size: int | None, steps: int = 1) -> float:
    if isinstance(model, RBM | DBM):
        # Mean field's bias adds up over a deep machine's steps, so a long run takes shorter ones.
        pace = min(3, math.sqrt(7000 / steps)) if model.IS_DEEP else 1
        return 2.5 * pace * math.sqrt(min(1, (batch_size or 50) / 50) / model.size)
    return min(0.05, 0.5 / math.sqrt(model.size))
