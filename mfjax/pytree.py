"""Immutable values that JAX can trace through, as in equinox.

Unlike equinox's, a subclass may also set undeclared attributes in a plain `__init__`.
"""

import dataclasses
import inspect
from abc import ABCMeta
from typing import Any, ClassVar, Self, dataclass_transform, get_origin

import jax
import numpy as np

from mfjax.arrays import is_traced


@dataclass_transform(eq_default=False, frozen_default=True)
class Module(metaclass=ABCMeta):  # noqa: B024
    """Annotated attributes are the arguments. Values compare by type and by attribute.

    What holds arrays, floats or modules is traced, unless it is `STATIC`. The rest is compiled in.
    """

    __slots__ = ("_layout", "__dict__")
    STATIC: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        if any(get_origin(kind) is not ClassVar for kind in inspect.get_annotations(cls).values()):
            dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
            del cls.__setattr__, cls.__delattr__
        jax.tree_util.register_pytree_node(cls, _flatten, cls._unflatten)

    @classmethod
    def _unflatten(cls, layout: tuple, children: list) -> Self:
        module = object.__new__(cls)
        vars(module).update(zip(layout[0], children), **dict(layout[1]))
        # JAX may have put anything in their places, so they cannot be told by their values.
        object.__setattr__(module, "_layout", layout)
        return module

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some attributes changed, and checked."""
        module = object.__new__(type(self))
        vars(module).update(vars(self), **changes)
        module.__post_init__()
        return module

    def without_tracers(self) -> Self:
        """Return a copy that may outlive a trace: what is traced is None."""
        if not is_traced(self):
            return self
        return jax.tree.map(lambda leaf: None if is_traced(leaf) else leaf, self)

    def __post_init__(self) -> None:  # noqa: B027
        """Check the arguments."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise dataclasses.FrozenInstanceError(f"Use replace({name}=...) for a changed copy.")
        object.__setattr__(self, name, value)

    @property
    def _kind(self) -> type:
        """The type that this compares as."""
        return type(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Module) or self._kind is not other._kind:
            return False
        (ours, structure), (theirs, same) = (
            jax.tree.flatten(vars(m), _is_module) for m in (self, other)
        )
        return structure == same and all(map(_same, ours, theirs))  # type: ignore[operator]

    def __hash__(self) -> int:
        return hash(self._kind)

    def __repr__(self) -> str:
        fields = getattr(self, "__dataclass_fields__", {}).values()
        hidden = {field.name for field in fields if not field.init}
        arguments = (str(value) for name, value in vars(self).items() if name not in hidden)
        return f"{type(self).__name__}({', '.join(arguments)})"


def _flatten(module: Module) -> tuple[list, tuple]:
    attributes, layout = vars(module), getattr(module, "_layout", None)
    if layout is None:
        traced: list[tuple] = []
        static: list[tuple] = []
        for item in sorted(attributes.items()):
            (traced if item[0] not in module.STATIC and _holds(item[1]) else static).append(item)
        layout = tuple(name for name, _ in traced), tuple(static)
        object.__setattr__(module, "_layout", layout)
    return [attributes[name] for name in layout[0]], layout


def _is_module(value: object) -> bool:
    return Module in type(value).__mro__  # far quicker than `isinstance` on an abstract class


def _holds(value: object) -> bool:
    if isinstance(value, int | str | None) or _is_module(value):
        return _is_module(value)
    leaves = jax.tree.leaves(value, _is_module)
    return any(isinstance(x, jax.Array | np.ndarray | np.generic | float | Module) for x in leaves)


def _same(left: Any, right: Any) -> bool:
    if left is right or isinstance(left, Module):
        return left is right or left == right
    if is_traced((left, right)) or _is_key(left) != _is_key(right):
        return False
    return np.shape(left) == np.shape(right) and bool(np.all(left == right))


def _is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
