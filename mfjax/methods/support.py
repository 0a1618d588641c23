"""Which method fits which model, and what each is called on the command line."""

import re
from typing import Any

from mfjax.methods.adaptive_tap import AdaptiveTAP
from mfjax.methods.base import Method
from mfjax.methods.bethe.method import Bethe, TreeReweighted
from mfjax.methods.exact.method import Exact
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.mean_field import MeanField
from mfjax.methods.mixtures.base import Around
from mfjax.methods.mixtures.phases import Phases
from mfjax.methods.mixtures.restarted import Restarted
from mfjax.methods.plefka.method import TAP, Naive, Plefka
from mfjax.models.base import Model
from mfjax.models.factor_graph import FactorGraph
from mfjax.models.ising import Ising
from mfjax.models.matchings import Matchings
from mfjax.models.potts import Potts
from mfjax.models.rbm import RBM
from mfjax.models.sparse_ising import SparseIsing
from mfjax.models.spins import SpinModel

SUPPORTED: dict[type[Method], tuple[type[Model], ...]] = {
    MeanField: (SpinModel, FactorGraph, Potts),
    AdaptiveTAP: (Ising, SparseIsing, RBM),
    Phases: (SpinModel, FactorGraph, Potts),
    Restarted: (SpinModel, FactorGraph, Potts),
    Bethe: (SpinModel, FactorGraph, Potts, Matchings),
    TreeReweighted: (SpinModel, FactorGraph, Potts),
    Gibbs: (SpinModel, FactorGraph, Potts),
    Exact: (SpinModel, FactorGraph, Potts, Matchings),
}

USUAL: tuple[Method, ...] = (
    Naive(),
    TAP(),
    Plefka(3),
    Plefka(4),
    AdaptiveTAP(),
    Bethe(),
    TreeReweighted(),
    Exact(),
)


def require_kinds(model: Any, method: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a model, not {type(model).__name__}. "
            "Build one, such as mf.Ising(h, w), or read one with mf.load(path)."
        )
    if not isinstance(method, Method | None):
        raise TypeError(f"Expected a method, not {method!r}. Pass a value, such as mf.TAP().")


def require_fit(model: Any, method: Any) -> None:
    """Raise unless `method` can solve `model`, before any work is done."""
    require_kinds(model, method)
    if method is None:
        raise TypeError("This call has no default method. Pass one, such as mf.TAP().")
    if not _is_supported(model, method):
        raise ValueError(
            f"{method} does not apply to {type(model).__name__}. "
            f"Use one of {', '.join(map(repr, fitting_methods(model)))}."
        )
    method.check(model)


def fitting_methods(model: Model, evidence: Any = None) -> list[Method]:
    """Return the usual methods that apply to `model` and are within reach."""

    def fits(method: Method) -> bool:
        try:
            method.adapted(model, evidence).check(model)
        except ValueError:
            return False
        return True

    return [method for method in USUAL if _is_supported(model, method) and fits(method)]


def method_named(name: str) -> Method:
    if order := re.fullmatch(r"plefka(\d{1,4})", name.lower()):
        return Plefka(int(order[1]))
    known = {method.name: method for method in (*USUAL, Gibbs())}
    name = name.replace("_", "-")
    if name.lower() not in known:
        raise ValueError(
            f"There is no method {name!r}. Choose from {', '.join(known)}, or plefkaN for order N."
        )
    return known[name.lower()]


def _is_supported(model: Model, method: Method) -> bool:
    rows = [kinds for family, kinds in SUPPORTED.items() if isinstance(method, family)]
    inner = not isinstance(method, Around) or _is_supported(model, method.method)
    return inner and all(isinstance(model, kinds) for kinds in rows)
