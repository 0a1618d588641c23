"""Index arrays that a batch shares: host data, checked and hashed once."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Int, PyTree
from numpy.typing import ArrayLike

from mfjax.arrays import is_traced

_RECENT: OrderedDict[bytes, Any] = OrderedDict()
_RECENT_COUNT = 32


class Structure:
    """Equal and hashable by content, so that `jit` can key on it and plans can be cached on it."""

    def __init__(self, digest: bytes, size: int, indices: tuple[np.ndarray, ...]) -> None:
        self._digest, self.size, self.indices = digest, size, indices

    @classmethod
    def of(cls, size: int, *indices: np.ndarray) -> Self:
        """Return the structure on `size` variables, reusing a recent one with its plans."""
        hasher = hashlib.sha256(repr((cls.__name__, size, [a.shape for a in indices])).encode())
        for array in indices:
            hasher.update(array.ravel().data)
        digest = hasher.digest()
        structure = _RECENT.pop(digest, None)
        if structure is None:
            structure = cls(digest, size, tuple(map(_frozen, indices)))
            structure.check()
        _RECENT[digest] = structure
        if len(_RECENT) > _RECENT_COUNT:
            _RECENT.popitem(last=False)
        return structure

    def check(self) -> None:
        """Raise if the indices make no sense."""

    def device_arrays(self) -> dict[str, PyTree[Array]]:
        """Name the attributes to pass as arguments: as constants they are copied many times."""
        return {}

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._digest == other._digest


class WithArguments:
    """A structure whose `device_arrays` are the arguments that they were passed as."""

    def __init__(self, structure: Structure, arrays: dict[str, PyTree[Array]]) -> None:
        vars(self).update(arrays, structure=structure)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["structure"], name)


def as_indices(name: str, value: ArrayLike) -> Int[np.ndarray, "..."]:
    """Convert to 32-bit integers on the host."""
    if is_traced(value):
        raise ValueError(
            f"{name} is traced, but a model's structure is planned on the host. Close over it as "
            "a NumPy array, or build the model outside the transformed function and pass it in."
        )
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} is ragged. Give all its rows the same length.") from None
    if array.dtype == np.int32:
        return array
    if array.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            indices = array.astype(np.int32)
        if np.array_equal(indices, array):
            return indices
    raise ValueError(f"{name} must hold whole numbers below 2³¹. Number the variables from 0.")


def check_scopes(
    name: Callable[[int], str], scopes: Int[np.ndarray, "count arity"], size: int
) -> None:
    """Raise unless each row names distinct variables, all below `size`."""
    outside = ((scopes < 0) | (scopes >= size)).any(axis=1)
    if outside.any():
        row = int(outside.argmax())
        raise ValueError(
            f"{name(row)} is {scopes[row].tolist()}, which is out of range for {size} variables. "
            f"Number them from 0 to {size - 1}."
        )
    repeated = (np.diff(np.sort(scopes, axis=1), axis=1) == 0).any(axis=1)
    if repeated.any():
        row = int(repeated.argmax())
        raise ValueError(
            f"{name(row)} is {scopes[row].tolist()}, a loop that names one variable twice. "
            "Name it once; a spin times itself is a constant, which `offset` can hold."
        )


def number_subsets(groups: Sequence[np.ndarray], size: int) -> tuple[np.ndarray, int]:
    """Number each subset of each row, alike wherever it occurs; and count the numbers.

    The order is by group, then by bit mask over the sorted row, then by row. Subsets of under two
    variables get 0. Any other is a smaller one joined by its largest variable.
    """
    parents, variables, levels, start = [], [], [], 0
    for sets in groups:
        masks = np.arange(2 ** sets.shape[1])
        top = np.log2(np.maximum(masks, 1)).astype(int)
        places = start + np.arange(len(sets))
        parents.append((places + len(sets) * (masks % 2**top)[:, None]).ravel())
        variables.append(np.sort(sets, axis=1).T[top].ravel())
        levels.append(np.repeat(np.bitwise_count(masks), len(sets)))
        start += len(sets) * len(masks)
    parent, variable, level = map(np.concatenate, (parents, variables, levels))
    numbers, count = np.zeros(len(level), np.int64), 1
    for members in range(1, level.max(initial=0) + 1):
        here = level == members
        keys = numbers[parent[here]] * size + variable[here]
        unique, inverse = np.unique(keys, return_inverse=True)
        numbers[here], count = count + inverse, count + len(unique)
    return np.where(level < 2, 0, numbers).astype(np.int32), count


def extended(values: np.ndarray, last: float) -> np.ndarray:
    """Add one entry to the last axis, for the index -1 or the one past the end to stand for."""
    return np.concatenate([values, np.full((*values.shape[:-1], 1), last, values.dtype)], axis=-1)


def ragged(lengths: Int[np.ndarray, " runs"]) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths, end to end: the run of each item, and its place in it."""
    run = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return run, np.arange(len(run), dtype=np.int32) - (np.cumsum(lengths) - lengths)[run]


def _frozen(array: np.ndarray) -> np.ndarray:
    copy = array.copy()
    copy.flags.writeable = False
    return copy
