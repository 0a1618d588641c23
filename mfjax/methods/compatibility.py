"""Which method applies to which model, and what each is called on the command line."""

import re

from mfjax.errors import UnsupportedError
from mfjax.methods.adaptive_tap import AdaptiveTAP
from mfjax.methods.base import Method
from mfjax.methods.bethe import Bethe, TreeReweighted
from mfjax.methods.edge_deletion import EdgeDeletion
from mfjax.methods.exact.method import Exact
from mfjax.methods.gibbs.method import Gibbs
from mfjax.methods.plefka.method import TAP, Naive, Plefka
from mfjax.models.base import Model, Outline
from mfjax.models.problem import Evidence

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


def check_types(model: object, method: object, has_default: bool = True) -> None:
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a model, not {type(model).__name__}. "
            "Build one, such as mf.Ising(h, w), or read one with mf.load(path)."
        )
    if not isinstance(method, Method | None):
        raise TypeError(f"Expected a method, not {method!r}. Pass a value, such as mf.TAP().")
    if method is None and not has_default:
        raise TypeError("This call has no default method. Pass one, such as mf.TAP().")


def check_compatible(outline: Outline, method: Method) -> None:
    """Raise unless `method` can solve such a model, before any work is done."""
    try:
        method.check(outline)
    except UnsupportedError as lack:
        others = f"one of {', '.join(map(repr, compatible_methods(outline)))}"
        raise refusal(outline, method, lack, others) from None


def refusal(outline: Outline, method: Method, lack: UnsupportedError, remedy: str) -> ValueError:
    return ValueError(
        f"{method} does not apply to {outline.name}: it needs {lack.args[0]}. Use {remedy}."
    )


def is_compatible(outline: Outline, method: Method) -> bool:
    try:
        method.check(outline)
    except ValueError:
        return False
    return True


def compatible_methods(outline: Outline, evidence: Evidence = None) -> list[Method]:
    """Return the usual methods that apply to such a model and are within reach."""
    return [m for m in USUAL if is_compatible(outline, m.specialised(outline, evidence))]


def method_named(name: str) -> Method:
    if order := re.fullmatch(r"plefka(\d{1,4})", name.lower()):
        return Plefka(int(order[1]))
    known = {method.name: method for method in (*USUAL, EdgeDeletion(), Gibbs())}
    name = name.replace("_", "-")
    if name.lower() not in known:
        raise ValueError(
            f"There is no method {name!r}. Choose from {', '.join(known)}, or plefkaN for order N."
        )
    return known[name.lower()]
