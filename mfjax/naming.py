"""Variables and states by name: evidence going in, and answers coming out."""

import difflib
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mfjax.arrays import is_traced
from mfjax.cells import OTHER, WORDS, mapped, meaning, number_in
from mfjax.errors import optional

Labels = tuple[tuple[str, ...], ...]  # empty for a state that cannot occur
SHOWN = 12  # names in a message


@dataclass(frozen=True, repr=False)
class Naming:
    """Without `names` the variables go by their numbers, and without `labels` states by codes."""

    size: int
    coding: tuple[int, int] = (0, 1)
    names: tuple[str, ...] | None = None
    labels: Labels | None = None

    def knows(self, name: object) -> bool:
        return _folded(name) in self._places[1]

    def place(self, name: object) -> int:
        if self.names is None:
            if str(name).strip().isdecimal() and int(str(name)) < self.size:
                return int(str(name))
            raise ValueError(
                f"There is no variable {name!r}: this model's have no names. Use numbers from 0 "
                f"to {self.size - 1}, or build it with `names=`."
            )
        exact, folded = self._places
        found = exact.get(str(name)) or folded.get(_folded(name), [])
        if len(found) > 1:
            raise ValueError(f"{len(found)} variables are called {name!r}. Give each its own name.")
        if not found:
            raise ValueError(f"There is no variable {name!r}. {_hint(name, self.names)}")
        return found[0]

    def evidence(self, given: Any, counts: np.ndarray) -> Float[np.ndarray, "*batch n"]:
        """Convert what `is_by_name`."""
        if isinstance(given, Sequence):
            return np.stack([self.evidence(row, counts) for row in given])
        columns: dict[int, Any] = {}
        for name, cells in given.items():
            if (place := self.place(name)) in columns:
                raise ValueError(f"The variable {name!r} is given twice. Leave one out.")
            columns[place] = self._column(place, int(counts[place]), cells)
        shapes = set(map(np.shape, columns.values())) or {getattr(given, "shape", ())[:-1]}
        try:
            values = np.full((*np.broadcast_shapes(*shapes), self.size), np.nan)
        except ValueError:
            raise ValueError(
                f"The observations have the shapes {sorted(shapes)}. Give each variable one "
                "state, or a list as long as the others."
            ) from None
        for place, column in columns.items():
            values[..., place] = column
        return values

    def states(self, place: int, count: int) -> dict[int, str | int]:
        """Map the number of each state of a variable to what users call it."""
        if self.labels is None:
            low, high = self.coding
            return {state: low + (high - low) * state for state in range(count)}
        return {state: label for state, label in enumerate(self.labels[place]) if label}

    def marginal(self, marginals: Float[Array, "*batch n k"], name: object) -> dict[Any, Any]:
        place = self.place(name)
        own = (marginals if is_traced(marginals) else np.asarray(marginals))[..., place, :]
        is_number = isinstance(own, np.ndarray) and own.ndim == 1
        states = self.states(place, own.shape[-1]).items()
        return {label: own[s].item() if is_number else own[..., s] for s, label in states}

    def marginal_frame(self, marginals: Float[Array, "*batch n k"]) -> Any:
        pandas, values = _pandas(), np.asarray(marginals)
        places, states, labels = zip(
            *(
                (place, *state)
                for place in range(self.size)
                for state in self.states(place, values.shape[-1]).items()
            )
        )
        names = np.array(self.names or range(self.size), object)[list(places)]
        cells = pandas.MultiIndex.from_arrays([names, labels], names=["variable", "state"])
        values = values[..., places, states]
        if values.ndim == 1:
            return pandas.DataFrame({"probability": values}, cells)
        return pandas.DataFrame(values.reshape(-1, len(cells)), _members(values), cells)

    def state(self, states: Float[ArrayLike, "*batch n"], place: int) -> Any:
        """Return labels, and None for a state that is NaN."""
        codes = np.asarray(states)[..., place]
        if self.labels is None:
            return codes[()]
        labels = np.array([*self.labels[place], None], object)
        return labels[np.nan_to_num(codes, nan=-1).astype(int)]

    def state_frame(self, states: Float[Array, "*batch n"]) -> Any:
        values = np.atleast_2d(states)
        rows = values.reshape(-1, self.size)
        columns = {place: self.state(rows, place) for place in range(self.size)}
        frame = _pandas().DataFrame(columns, _members(values))
        return frame.set_axis(list(self.names or columns), axis=1)

    @cached_property
    def _places(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        exact: dict[str, list[int]] = {}
        folded: dict[str, list[int]] = {}
        for place, name in enumerate(self.names or ()):
            exact.setdefault(name, []).append(place)
            folded.setdefault(_folded(name), []).append(place)
        return exact, folded

    def _column(self, place: int, count: int, cells: Any) -> Any:
        if is_traced(cells):
            raise ValueError("Evidence by name cannot be traced. Pass an array (..., N) instead.")
        if isinstance(cells, str | numbers.Real | None):
            return self._code(place, count, cells)
        cells = np.asarray(cells, None if hasattr(cells, "dtype") else object)
        if cells.dtype == object:
            return mapped(lambda cell: self._code(place, count, cell), cells)
        values, which = np.unique(cells, return_inverse=True)
        return np.array([self._code(place, count, value) for value in values.tolist()])[which]

    def _code(self, place: int, count: int, cell: Any) -> float:
        labels = self.labels[place] if self.labels else ()
        if isinstance(cell, str) and cell and cell in labels:
            return labels.index(cell)
        states, number = self.states(place, count), number_in(cell)
        alike = [s for s, label in enumerate(labels) if label and meaning(label) == meaning(cell)]
        if len(alike) == 1 and cell is not None:
            return alike[0]
        if math.isnan(number):
            return number
        code = _numbered(labels, number, cell) if labels else number
        if code in (states if labels else states.values()):
            return code
        name, shown = self.names[place] if self.names else place, list(map(str, states.values()))
        raise ValueError(f"{name!r} has no state {cell!r}. {_hint(cell, shown)}")


def _numbered(labels: tuple[str, ...], number: float, cell: object) -> float:
    """Find the state that a number or a truth value can only mean; else NaN."""
    is_truth, truths = _folded(cell) in WORDS, [WORDS.get(_folded(label)) for label in labels]
    if set(truths[:2]) == {0, 1} and not any(labels[2:]) and number in truths:
        # Where "yes" comes first, a 1 could mean either state.
        return truths.index(number) if is_truth or truths[0] == 0 else math.nan
    has_numbers = any(meaning(label)[0] != OTHER for label in labels)
    return math.nan if is_truth or has_numbers else number


def is_by_name(values: object, naming: Naming, size: int) -> bool:
    """A frame or a series goes by position if it has every variable, and not their names."""
    if isinstance(values, list | tuple):
        return bool(values) and all(isinstance(row, Mapping) for row in values)
    if isinstance(values, Mapping) or not hasattr(values, "keys") or not naming.names:
        return isinstance(values, Mapping)
    keys = list(values.keys())
    most = all if keys == list(range(size)) else any
    return len(keys) != size or most(map(naming.knows, keys))


def padded_labels(labels: Labels) -> np.ndarray:
    most = max(map(len, labels))
    return np.array([row + ("",) * (most - len(row)) for row in labels])


def _folded(name: object) -> str:
    return str(name).strip().casefold()


def _hint(word: object, known: Sequence[str]) -> str:
    spellings = {_folded(name): name for name in known}
    close = difflib.get_close_matches(_folded(word)[:200], spellings, 1)
    more = " and so on" * (len(known) > SHOWN)
    every = f"Use one of {', '.join(map(repr, known[:SHOWN]))}{more}."
    return f"Did you mean {spellings[close[0]]!r}? {every}" if close else every


def _members(values: np.ndarray) -> Any:
    batch = values.shape[:-1]
    return _pandas().MultiIndex.from_product(map(range, batch)) if len(batch) > 1 else None


def _pandas() -> Any:
    return optional("pandas", "A data frame")
