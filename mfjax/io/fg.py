"""libDAI's factor graph files. Tables list their nonzero entries, first variable fastest."""

import math
import re
from pathlib import Path
from typing import IO

import numpy as np

from mfjax.errors import TooLargeError
from mfjax.io.files import read_text
from mfjax.io.potentials import (
    MAX_AXES,
    MAX_ENTRIES,
    Factor,
    as_factor_graph,
    as_logs,
    factors_of,
    grouped,
    line,
    without_repeats,
)
from mfjax.io.words import Words, check_potentials
from mfjax.models.base import Model


def read(path: Path) -> Model:
    """Variables are numbered in the order of their labels."""
    words = Words(re.sub(r"\A\s*(?:[^\W\d].*\s*)*", "", read_text(path)))  # past any title
    count = words.integer("the number of factors")
    states: dict[int, int] = {}
    factors, room = [], MAX_ENTRIES
    for factor in range(count):
        factors.append(_read_factor(words, f"factor {factor}", states, room))
        room -= factors[-1][1].size
    words.finish(f"factor {count - 1}")
    number = {label: place for place, label in enumerate(sorted(states))}
    scopes = [[number[label] for label in labels] for labels, _ in factors]
    entries = np.concatenate([[], *(table.ravel() for _, table in factors)])
    counts = [states[label] for label in number]
    return as_factor_graph(counts, as_logs([*without_repeats(grouped(counts, scopes, entries))]))


def write(model: Model, file: IO[bytes]) -> None:
    _, factors = factors_of(model)
    lines = [line(len(factors))]
    for scope, table in factors:
        entries = [line(*entry) for entry in enumerate(table.ravel("F").tolist()) if entry[1]]
        lines += ["\n", line(len(scope)), line(*scope), line(*table.shape), line(len(entries))]
        lines += entries
    file.write("".join(lines).encode())


def _read_factor(words: Words, what: str, states: dict[int, int], room: int) -> Factor:
    arity = words.integer(what)
    labels, shape = words.integers(arity, what), words.integers(arity, what)
    if arity > MAX_AXES or math.prod(max(count, 1) for count in shape) > room:
        raise TooLargeError(
            f"{what} takes the tables past the limit of {MAX_ENTRIES:,} entries, or has over "
            f"{MAX_AXES} variables. Check its numbers of states, or split it."
        )
    for label, count in zip(labels, shape):
        if states.setdefault(label, count) != count:
            raise ValueError(
                f"{what} gives variable {label} {count} states, but an earlier one gave it "
                f"{states[label]}. Make them agree."
            )
    numbers = words.numbers(2 * words.integer(what), what)
    table = np.zeros(math.prod(shape))
    for index in (indices := numbers[::2].tolist()):
        if not (index.is_integer() and 0 <= index < table.size):
            raise ValueError(
                f"{what} lists the index {index:g}, which is out of range for its {table.size} "
                "entries. Number them from 0, and check the count of entries."
            )
    if len(set(indices)) < len(indices):
        raise ValueError(f"{what} lists an index twice. Give each entry once.")
    table[np.array(indices, int)] = check_potentials(numbers[1::2], what)
    return labels, table.reshape(shape, order="F")
