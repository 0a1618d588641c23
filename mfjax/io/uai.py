"""The UAI competition's model files. In a table, the last variable varies fastest."""

import math
import re
from pathlib import Path
from typing import IO

import numpy as np

from mfjax.io.files import Words, read_text
from mfjax.io.potentials import MOST_AXES, Factor, line, potentials_of, with_logs, without_repeats
from mfjax.models.base import Model
from mfjax.models.sparse_ising import SparseIsing


def read(path: Path) -> Model:
    text = read_text(path)
    header = re.search(r"^[ \t]*(MARKOV|BAYES)(?=\s+\d|\s*\Z)", text, re.IGNORECASE | re.MULTILINE)
    if header is None:
        raise ValueError(
            "no line starts with MARKOV or BAYES and goes on to the number of variables, "
            "as a UAI model does. Check that this is the model, and not its evidence or answers."
        )
    words = Words(text[header.end() :])
    cardinalities = words.integers(words.integer("the number of variables"), "the cardinalities")
    count = words.integer("the number of factors")
    if 3 * count > words.left:
        raise ValueError(
            f"the header declares {count:,} factors, but only {words.left:,} numbers follow. "
            "The file is cut off, or that count is wrong: check it against its source."
        )
    scopes = [_read_scope(words, factor, len(cardinalities)) for factor in range(count)]
    factors = [
        _read_table(words, factor, scope, [cardinalities[variable] for variable in scope])
        for factor, scope in enumerate(scopes)
    ]
    words.finish(f"the table of factor {count - 1}")
    if set(cardinalities) == {2} and all(len(s) <= 2 and table.all() for s, table in factors):
        return _as_ising(len(cardinalities), factors)
    return with_logs(cardinalities, factors)


def write(model: Model, file: IO[bytes]) -> None:
    cardinalities, factors = potentials_of(model)
    lines = ["MARKOV\n", line(len(cardinalities)), line(*cardinalities), line(len(factors))]
    lines += [line(len(scope), *scope) for scope, _ in factors]
    lines += ["\n" + line(table.size) + line(*table.ravel().tolist()) for _, table in factors]
    file.write("".join(lines).encode())


def _read_scope(words: Words, factor: int, size: int) -> list[int]:
    what = f"the scope of factor {factor}"
    scope = words.integers(words.integer(what), what)
    if max(scope, default=-1) >= size:
        raise ValueError(
            f"{what} names variable {max(scope)}, which is out of range. "
            f"Number the {size} variables from 0 to {size - 1}."
        )
    if len(scope) > MOST_AXES:
        raise ValueError(f"{what} has {len(scope)} variables. Split it into at most {MOST_AXES}.")
    return scope


def _read_table(words: Words, factor: int, scope: list[int], shape: list[int]) -> Factor:
    what = f"the table of factor {factor}"
    declared = words.numbers(1, what)[0]
    if declared != math.prod(shape):
        raise ValueError(
            f"{what} declares {declared:g} entries, but its variables {scope} have {shape} states, "
            f"which makes {math.prod(shape):,}. Correct that count"
            + (f", or the length of the table of factor {factor - 1}." if factor else ".")
        )
    return without_repeats(scope, words.potentials(math.prod(shape), what).reshape(shape))


def _as_ising(size: int, factors: list[Factor]) -> SparseIsing:
    """Expand each log-table in products of spins."""
    h, couplings, offset = np.zeros(size), {}, 0.0  # type: ignore[var-annotated]
    for scope, table in factors:
        logs = np.log(table).ravel().tolist()
        offset += sum(logs) / len(logs)
        if len(scope) == 1:
            h[scope[0]] += (logs[1] - logs[0]) / 2
        elif scope:
            (i, j), (a, b, c, d) = scope, logs
            h[i] += ((d - a) + (c - b)) / 4
            h[j] += ((d - a) - (c - b)) / 4
            pair = min(i, j), max(i, j)
            couplings[pair] = couplings.get(pair, 0) + (a - b - c + d) / 4
    return SparseIsing(h, list(couplings), list(couplings.values()), offset)
