"""Bayesian networks in the interchange format, BIF, as bnlearn, pgmpy and JavaBayes write it."""

import graphlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Float

from mfjax.errors import TooLargeError
from mfjax.io.files import read_whole
from mfjax.io.potentials import MAX_AXES, MAX_ENTRIES, as_factor_graph, as_logs, factors_of, grouped
from mfjax.models.base import Model
from mfjax.models.factor_graph import FactorGraph

ROUNDING = 0.02  # by which probabilities may miss a sum of 1

# What is never syntax: quoted names, comments and properties.
_ASIDE = re.compile(
    r'"([^"\n]*)"|//.*|/\*(?s:.*?)(?:\*/|\Z)|(?<=[{;\n])[ \t]*property\s(?:"[^"\n]*"|[^;\n])*+;?',
    re.IGNORECASE,
)
_HEADER = re.compile(
    r"(?:^|\s)(?:variable\s++([^\n]+)|probability\s*+\(([^()]*+)\))\Z", re.IGNORECASE
)
_TYPE = re.compile(r"type\s++discrete\s*+\[\s*+(\d{1,9})\s*+\]\s*+\{([^{}]*+)\}", re.IGNORECASE)
_ROW = re.compile(r"(?:\(([^()]*+)\)|(table|default))(.*)", re.IGNORECASE | re.DOTALL)

States = dict[str, dict[str, int]]  # of each variable, with their numbers


class _Text:
    """A file without its comments, in which a number stands for each quoted name."""

    def __init__(self, text: str) -> None:
        self.quoted: list[str] = []
        self.text = _ASIDE.sub(self._set_aside, text)

    def blocks(self) -> Iterator[tuple[str | None, str | None, str]]:
        """Yield a variable's name or a table's variables, and the body. Skip other blocks."""
        depth = start = end = 0
        for brace in re.finditer(r"[{}]", self.text):
            start = start if depth else brace.start()
            depth += 1 if brace[0] == "{" else -1
            if depth < 0:
                raise ValueError("it has a } that closes nothing. Check the braces.")
            if not depth:
                if header := _HEADER.search(self.text[end:start].rstrip()[-10_000:]):
                    yield header[1], header[2], self.text[start + 1 : brace.start()]
                end = brace.end()
        if depth:
            raise ValueError("it ends inside a block. It is cut off, or lacks a }: check it.")

    def names(self, text: str, count: int | None = None) -> list[str]:
        """Split at commas, which lets a name hold spaces, or else at white space."""
        words = [word.strip() for word in re.split(r"[,|]", text) if word.strip()]
        if len(words) != count:
            words = [part for word in words for part in word.split()]
        return [re.sub(r"\0(\d+)\0", lambda mark: self.quoted[int(mark[1])], w) for w in words]

    def _set_aside(self, match: re.Match) -> str:
        if match[1] is None:
            return " "
        self.quoted.append(match[1])
        return f"\0{len(self.quoted) - 1}\0"


def read(path: Path) -> FactorGraph:
    text = _Text(read_whole(path))
    blocks = list(text.blocks())
    states = _variables(text, [(name, body) for name, _, body in blocks if name])
    families: dict[str, list[str]] = {}
    tables, room = {}, MAX_ENTRIES
    for header, body in ((header, body) for _, header, body in blocks if header is not None):
        child, *parents = _family(text, header, states)
        if child in families:
            raise ValueError(f"{child!r} has two probability blocks. Remove one.")
        room -= math.prod(len(states[name]) for name in (child, *parents))
        if room < 0 or len(parents) >= MAX_AXES:
            raise TooLargeError(
                f"its tables pass {MAX_ENTRIES:,} entries or {MAX_AXES} variables at {child!r}, "
                "which are the limits. Give it fewer parents."
            )
        families[child], tables[child] = parents, _table(text, body, child, parents, states)
    if missing := [name for name in states if name not in families]:
        raise ValueError(
            f"{missing[0]!r} has no probability block. Add one, or fetch the whole file."
        )
    _require_no_cycle(families)
    counts, number = list(map(len, states.values())), {name: i for i, name in enumerate(states)}
    scopes = [[number[name] for name in (*families[child], child)] for child in states]
    entries = np.concatenate([tables[child].ravel() for child in states])
    model = as_factor_graph(counts, as_logs(grouped(counts, scopes, entries)))
    return model.labelled(states, states.values())


def write(model: Model, file: IO[bytes]) -> None:
    counts, factors = factors_of(model)
    children = sorted(scope[-1] for scope, _ in factors if scope)
    is_network = len(factors) == len(counts) and children == list(range(len(counts)))
    if not is_network or not all(np.allclose(table.sum(axis=-1), 1) for _, table in factors):
        raise ValueError(
            "a .bif holds a Bayesian network: for each variable one factor, with it last, that "
            "sums to 1 over it. Save this model as .npz, which also keeps names."
        )
    _require_no_cycle({scope[-1]: scope[:-1] for scope, _ in factors})
    names = _spelled(model.names or [f"x{i}" for i in range(len(counts))])
    labels = list(map(_spelled, model.labels or [list(map(str, range(k))) for k in counts]))
    lines = ["network unknown {", "}"]
    for name, row in zip(names, labels):
        lines += [
            f"variable {name} {{",
            f"  type discrete [ {len(row)} ] {{ {', '.join(row)} }};",
            "}",
        ]
    for (*parents, child), table in factors:
        given = f" | {', '.join(names[parent] for parent in parents)}" * bool(parents)
        lines.append(f"probability ( {names[child]}{given} ) {{")
        for index in np.ndindex(table.shape[:-1]):
            start = (
                f"({', '.join(labels[p][s] for p, s in zip(parents, index))})"
                if parents
                else "table"
            )
            lines.append(f"  {start} {', '.join(map(str, table[index].astype(model.dtype)))};")
        lines.append("}")
    file.write("\n".join([*lines, ""]).encode())


def _variables(text: _Text, blocks: list[tuple[str, str]]) -> States:
    states: States = {}
    for header, body in blocks:
        name = " ".join(text.names(header, 1))
        if not (found := _TYPE.search(body)):
            raise ValueError(
                f"{name!r} has no states. Write them as `type discrete [2] {{a, b}};`."
            )
        labels = text.names(found[2], count := int(found[1]))
        if not 0 < count == len(labels) == len(set(labels) - {""}):
            raise ValueError(
                f"{name!r} should have {count} different states, but lists {labels[:20]}. Mend one."
            )
        if name in states:
            raise ValueError(f"the variable {name!r} is declared twice. Rename or remove one.")
        states[name] = {label: number for number, label in enumerate(labels)}
    if not states:
        raise ValueError(
            "it has no block `variable NAME { ... }`. If it is XMLBIF, save it as plain BIF."
        )
    return states


def _family(text: _Text, header: str, states: States) -> list[str]:
    names = text.names(header, 1 + header.count(",") + header.count("|"))
    names = names if set(names) <= states.keys() else text.names(header)
    if unknown := [name for name in names or [""] if name not in states]:
        raise ValueError(
            f"a probability block names {unknown[0]!r}, which is not declared. Check its spelling."
        )
    if len(set(names)) < len(names):
        raise ValueError(
            f"the probability block of {names[0]!r} names a variable twice. Remove one."
        )
    return names


def _table(
    text: _Text, body: str, child: str, parents: list[str], states: States
) -> Float[np.ndarray, "..."]:
    """The child's axis is the last."""
    what, count = f"the table of {child!r}", len(states[child])
    table, default = np.full([*(len(states[name]) for name in parents), count], np.nan), np.nan
    for statement in filter(None, map(str.strip, body.split(";"))):
        if not (row := _ROW.match(statement)):
            raise ValueError(
                f"{what} holds {statement[:40]!r}. Start each row with (states), table or default."
            )
        kind = (row[2] or "").lower()
        values = _numbers(row[3], table.size if kind == "table" else count, what)
        if kind == "default":
            default = values  # type: ignore[assignment]
            continue
        index: tuple = ()
        if kind == "table":
            # The child varies slowest. Some programs have it fastest, which the sums give away.
            first = np.moveaxis(values.reshape(count, *table.shape[:-1]), 0, -1)
            values = first if _sums_to_one(first).all() else values.reshape(table.shape)
        else:
            labels = text.names(row[1], len(parents))
            index = tuple(states[name].get(label) for name, label in zip(parents, labels))
            if len(labels) != len(parents) or None in index:
                raise ValueError(
                    f"{what} has a row for {labels[:20]}, which are not states of {parents}. "
                    "Check them."
                )
        if not np.isnan(table[index]).all():
            raise ValueError(f"{what} gives a row twice, at {statement[:40]!r}. Remove one.")
        table[index] = values
    table = np.where(np.isnan(table), default, table)
    if not (fits := _sums_to_one(table)).all():
        place = np.unravel_index(fits.argmin(), fits.shape)
        given = ", ".join(f"{name} = {list(states[name])[s]}" for name, s in zip(parents, place))
        fault = (
            "no probabilities" if np.isnan(total := table[place].sum()) else f"a sum of {total:g}"
        )
        raise ValueError(
            f"{what} has {fault}{f' for {given}' * bool(given)}. Give each row a sum of 1."
        )
    return table / table.sum(axis=-1, keepdims=True)


def _numbers(text: str, count: int, what: str) -> Float[np.ndarray, " count"]:
    try:
        numbers = np.array(list(map(float, text.replace(",", " ").split())))
    except ValueError:
        numbers = np.zeros(0)
    if len(numbers) != count:
        raise ValueError(
            f"{what} holds {text.strip()[:40]!r} where {count:,} numbers belong. "
            "Write decimals with a point, and end each row with a semicolon."
        )
    if not (numbers >= 0).all():
        raise ValueError(f"{what} holds {numbers.min():g}, which is no probability. Correct it.")
    return numbers


def _sums_to_one(table: np.ndarray) -> np.ndarray:
    return abs(table.sum(axis=-1) - 1) <= ROUNDING


def _require_no_cycle(parents: dict) -> None:
    try:
        graphlib.TopologicalSorter(parents).prepare()
    except graphlib.CycleError as error:
        cycle = " → ".join(map(str, error.args[1][:20]))
        raise ValueError(f"its parents form a cycle, {cycle}. Remove one of these links.") from None


def _spelled(names: tuple[str, ...] | list[str]) -> list[str]:
    if len(set(names)) < len(names) or not all(
        re.fullmatch(r'[^"\n\r\0]+', name) for name in names
    ):
        raise ValueError(
            "names in a .bif must differ, and hold no quotation mark or line break. "
            "Rename them, or save as .npz."
        )
    is_bare = re.compile(r"(?!property)(/?[\w.<>=+-])+", re.IGNORECASE).fullmatch
    return [name if is_bare(name) else f'"{name}"' for name in names]
