"""The UAI competition's model files. In a table, the last variable varies fastest.

An .LG file holds the natural logarithms of the entries. A table may write a run as (value:count),
and under SPARSEMARKOV or SPARSEBAYES it is a default value, a count, and that many exceptions.
"""

import itertools
import math
import re
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float

from mfjax.errors import TooLargeError
from mfjax.io.files import read_text
from mfjax.io.potentials import (
    MAX_AXES,
    MAX_ENTRIES,
    Group,
    as_factor_graph,
    as_logs,
    factors_of,
    grouped,
    line,
    without_repeats,
)
from mfjax.io.words import Words, are_potentials
from mfjax.models.base import Model
from mfjax.models.sparse_ising import SparseIsing

HEADER = re.compile(r"^[ \t]*(SPARSE)?(MARKOV|BAYES)(?=\s+\d|\s*\Z)", re.IGNORECASE | re.MULTILINE)
RUN = re.compile(r"\( *([^\s():]{1,40}) *: *(\d{1,18}) *\)")
NORMALISED = 0.02  # how far from 1 the sum of some rounded probabilities may be


def read(path: Path, logs: bool = False) -> Model:
    text = read_text(path)
    if (header := HEADER.search(text)) is None:
        raise ValueError(
            "no line starts with MARKOV or BAYES and goes on to the number of variables, "
            "as a UAI model does. Check that this is the model, and not its evidence or answers."
        )
    runs = [int(count) for _, count in RUN.findall(text, header.end())]
    _require_room(sum(runs))
    words = Words(RUN.sub(lambda run: f" {run[1]}" * int(run[2]) + " ", text[header.end() :]))
    cardinalities = words.integers(words.integer("the number of variables"), "the cardinalities")
    count = words.integer("the number of factors")
    if 3 * count > words.left:
        raise ValueError(
            f"the header declares {count:,} factors, but only {words.left:,} numbers follow. "
            "The file is cut off, or that count is wrong: check it against its source."
        )
    scopes = _read_scopes(words, count, len(cardinalities))
    sparse = header[1] and not runs
    entries = (_read_exceptions if sparse else _read_tables)(words, cardinalities, scopes, logs)
    words.skip_appendix()
    words.finish(f"the table of factor {count - 1}")
    groups = grouped(cardinalities, scopes, entries)
    if header[2].upper() == "BAYES" and not sparse:
        groups = _with_child_fastest(groups, logs)
    groups = [*without_repeats(groups if logs else as_logs(groups))]
    if set(cardinalities) == {2} and all(t.ndim <= 3 and t.min() > -np.inf for *_, t in groups):
        return _as_ising(len(cardinalities), groups)
    return as_factor_graph(cardinalities, groups)


def write(model: Model, file: IO[bytes], logs: bool = False) -> None:
    cardinalities, factors = factors_of(model, logs)
    lines = ["MARKOV\n", line(len(cardinalities)), line(*cardinalities), line(len(factors))]
    lines += [line(len(scope), *scope) for scope, _ in factors]
    lines += ["\n" + line(table.size) + line(*table.ravel().tolist()) for _, table in factors]
    file.write("".join(lines).encode())


def _read_scopes(words: Words, count: int, size: int) -> list[list[int]]:
    """Check them all at once. Only if something is wrong does each say what."""
    numbers = words.ahead[: count * (1 + MAX_AXES)]
    whole = np.clip(np.nan_to_num(numbers), -1, 2**31).astype(int)
    integers, end = whole.tolist(), 0
    scopes: list[list[int]] = []
    while len(scopes) < count and end < len(integers) and 0 <= integers[end] <= MAX_AXES:
        start, end = end + 1, end + 1 + integers[end]
        scopes.append(integers[start:end])
    variables = np.fromiter(itertools.chain.from_iterable(scopes), int)
    are_known = np.all((variables >= 0) & (variables < size))
    if len(scopes) < count or end > len(whole) or not are_known or (whole != numbers)[:end].any():
        return [_read_scope(words, factor, size) for factor in range(count)]
    words.numbers(end, "the scopes")
    return scopes


def _read_scope(words: Words, factor: int, size: int) -> list[int]:
    what = f"the scope of factor {factor}"
    scope = words.integers(words.integer(what), what)
    if max(scope, default=-1) >= size:
        raise ValueError(
            f"{what} names variable {max(scope)}, which is out of range. "
            f"Number the {size} variables from 0 to {size - 1}."
        )
    if len(scope) > MAX_AXES:
        raise ValueError(f"{what} has {len(scope)} variables. Split it into at most {MAX_AXES}.")
    return scope


def _read_tables(
    words: Words, cardinalities: list[int], scopes: list[list[int]], logs: bool
) -> Float[np.ndarray, " entries"]:
    """Like the scopes, they are checked all at once."""
    sizes = _sizes(cardinalities, scopes)
    numbers = words.ahead[: (total := sum(sizes) + len(sizes))]
    if len(numbers) == total and are_potentials(numbers, logs).all():
        starts = np.cumsum([0, *sizes])[:-1] + np.arange(len(sizes))
        if np.array_equal(numbers[starts], sizes):
            return np.delete(words.numbers(total, "the tables"), starts)
    return np.concatenate(
        [_read_table(words, cardinalities, *factor, logs) for factor in enumerate(scopes)]
    )


def _read_table(
    words: Words, cardinalities: list[int], factor: int, scope: list[int], logs: bool
) -> np.ndarray:
    what, shape = f"the table of factor {factor}", [cardinalities[v] for v in scope]
    declared = words.numbers(1, what).item()
    if declared != math.prod(shape):
        raise ValueError(
            f"{what} declares {declared:g} entries, but its variables {scope} have {shape} states, "
            f"which makes {math.prod(shape):,}. Correct that count"
            + (f", or the length of the table of factor {factor - 1}." if factor else ".")
        )
    return words.potentials(math.prod(shape), what, logs)


def _read_exceptions(
    words: Words, cardinalities: list[int], scopes: list[list[int]], logs: bool
) -> Float[np.ndarray, " entries"]:
    _require_room(sum(_sizes([max(count, 1) for count in cardinalities], scopes)))
    tables = [np.zeros(0)]
    for factor, scope in enumerate(scopes):
        what, shape = f"the table of factor {factor}", [cardinalities[v] for v in scope]
        table = np.full(shape, words.potentials(1, what, logs)[0])
        for _ in range(words.integer(what)):
            states = words.integers(len(scope), what)
            if any(state >= count for state, count in zip(states, shape)):
                raise ValueError(
                    f"{what} lists the states {states}, but its variables {scope} have {shape}. "
                    "Number them from 0, and check the count of exceptions."
                )
            table[*states] = words.potentials(1, what, logs)[0]
        tables.append(table.ravel())
    return np.concatenate(tables)


def _sizes(cardinalities: list[int], scopes: list[list[int]]) -> list[int]:
    return [math.prod(map(cardinalities.__getitem__, scope)) for scope in scopes]


def _require_room(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise TooLargeError(
            f"its tables have {entries:,} entries, and the limit is {MAX_ENTRIES:,}. "
            "Check the numbers of states, or split the widest factors."
        )


def _with_child_fastest(groups: list[Group], logs: bool) -> list[Group]:
    """pgmpy writes the first variable fastest, which shows if only then the tables sum to 1."""

    def are_conditional(groups: list[Group]) -> bool:
        with np.errstate(over="ignore"):
            sums = ((np.exp(tables) if logs else tables).sum(axis=-1) for *_, tables in groups)
            return all((abs(total - 1) < NORMALISED).all() for total in sums)

    def turned(tables: np.ndarray) -> np.ndarray:
        return np.moveaxis(tables.reshape(len(tables), *tables.shape[:0:-1]).T, -1, 0)

    if not all(group.scopes.size for group in groups) or are_conditional(groups):
        return groups
    others = [group._replace(tables=turned(group.tables)) for group in groups]
    return others if are_conditional(others) else groups


def _as_ising(size: int, groups: list[Group]) -> SparseIsing:
    """Expand each log-table in products of spins. Pairs keep the order of their first factors."""
    h, offset, edges, w = np.zeros(size), 0.0, np.zeros((0, 2), int), np.zeros(0)
    for _, scopes, tables in groups:
        logs = tables.reshape(len(tables), -1).T
        offset += logs.mean(axis=0).sum()
        if scopes.shape[1] == 1:
            np.add.at(h, scopes[:, 0], (logs[1] - logs[0]) / 2)
        elif scopes.shape[1] == 2:
            a, b, c, d = logs
            np.add.at(h, scopes.T, [((d - a) + (c - b)) / 4, ((d - a) - (c - b)) / 4])
            edges, w = np.vstack([edges, np.sort(scopes)]), np.append(w, (a - b - c + d) / 4)
    _, first, pair = np.unique(edges @ [size, 1], return_index=True, return_inverse=True)
    order = np.argsort(first)
    return SparseIsing(h, edges[first[order]], np.bincount(pair, w)[order], float(offset))
