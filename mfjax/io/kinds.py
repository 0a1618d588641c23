"""Tell a model, a table and an alignment apart, to say what to call on a file of the wrong kind."""

import re
from pathlib import Path
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    suffixes: str
    content: str  # a pattern that only this kind's first lines have
    calls: str


MODEL = Kind(
    "a model",
    ".npz .uai .lg .fg .bif",
    r"^(SPARSE)?(MARKOV|BAYES)\s+\d",
    "`mfjax infer`, or mf.load",
)
TABLE = Kind("a table", ".csv .tsv .npy", r"(?!)", "`mfjax fit`, or mf.load_table")
ALIGNMENT = Kind(
    "an alignment",
    ".fasta .fa .fas .faa .afa .a2m .a3m .sto .stk .aln",
    r"^# *STOCKHOLM|^CLUSTAL.*alignment|^>.*\s+^[A-Za-z.-]{2,}\*?\s*$",
    "`mfjax contacts`, or mf.contacts",
)


def require_kind(path: Path, wanted: Kind, text: str = "") -> None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    for kind in MODEL, TABLE, ALIGNMENT:
        # One column of sequences is both a table and an alignment.
        named = suffix in kind.suffixes.split() and (kind, wanted) != (TABLE, ALIGNMENT)
        if kind != wanted and (named or re.search(kind.content, text[:10_000], re.MULTILINE)):
            raise ValueError(f"it is {kind.name}, not {wanted.name}. Use {kind.calls} in Python.")
