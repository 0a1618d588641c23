"""Sequence alignments: FASTA, A2M, A3M, Stockholm, Clustal and plain rows, gzipped or not."""

import re
import string
from collections import Counter, defaultdict
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mfjax.io.files import naming, read_whole
from mfjax.io.kinds import ALIGNMENT, require_kind

ALPHABETS = {"protein": "-ACDEFGHIKLMNPQRSTVWY", "rna": "-ACGU"}
GAP = 0
NUCLEIC_SHARE = 0.9  # of the letters, from which an alignment is taken for RNA
REFERENCE = "#RF"  # the name under which Stockholm's line of match columns is read
ANNOTATIONS = ("ss_pred", "ss_conf", "ss_dssp", "sa_dssp", "aa_pred")  # records that HH-suite adds
CLUSTAL = re.compile(
    r"^ *(CLUSTAL\b|\w+ .*multiple sequence alignment).*(?=\s+\S+[ \t]+\S)", re.I | re.M
)

_WITHOUT_INSERTIONS = str.maketrans("", "", string.ascii_lowercase + ".")

Records = tuple[list[str], list[str]]  # names and sequences


class Alignment(NamedTuple):
    """The match columns of a family of sequences. The first is the query.

    Attributes:
        states: Each letter's place in `alphabet`, (rows, L).
        alphabet: The gap, then the 20 amino acids or the 4 bases.
        names: Those of the sequences.
        residues: The query's own number at each column, or 0 where it has a gap, (L,).
        unknown: How many letters were not in the alphabet, and stand as gaps.

    Examples:
        >>> import mfjax as mf
        >>> alignment = mf.load_alignment("examples/family.fasta")
        >>> alignment.alphabet, alignment.query_residues[:3]
        ('-ACGU', ['C1', 'C2', 'A3'])
    """

    states: Int[np.ndarray, "rows columns"]
    alphabet: str
    names: tuple[str, ...]
    residues: Int[np.ndarray, " columns"]
    unknown: int

    @property
    def kind(self) -> str:
        return "RNA" if self.alphabet == ALPHABETS["rna"] else "protein"

    @property
    def query_residues(self) -> list[str]:
        """The query's letter and number at each column, like M1; or - where it has a gap."""
        pairs = zip(self.states[0].tolist(), self.residues.tolist())
        return [f"{self.alphabet[s] if s else 'X'}{n}" if n else "-" for s, n in pairs]

    def __repr__(self) -> str:
        rows, columns = self.states.shape
        return f"Alignment({self.kind}, {rows:,} × {columns:,}, {self.unknown:,} unknown letters)"


def load_alignment(path: str | PathLike, alphabet: str | None = None) -> Alignment:
    """Read a multiple sequence alignment, without its insertions.

    Args:
        path: FASTA, A2M, A3M, Stockholm, Clustal or bare rows, gzipped or not.
        alphabet: "protein" or "rna". By default it is recognised.

    Returns:
        An `Alignment`.

    Examples:
        >>> import mfjax as mf
        >>> mf.load_alignment("examples/family.fasta")
        Alignment(RNA, 300 × 24, 0 unknown letters)
    """
    if alphabet is not None and alphabet.lower() not in ALPHABETS:
        raise ValueError(f"There is no alphabet {alphabet!r}. Use 'protein' or 'rna'.")
    path = Path(path)
    with naming(path):
        require_kind(path, ALIGNMENT)
        require_kind(path, ALIGNMENT, text := read_whole(path))
        names, sequences = _records(text)
        says_insertions = bool({".a2m", ".a3m"} & {suffix.lower() for suffix in path.suffixes})
        letters, kept = _match_columns(names, sequences, says_insertions)

    counts = np.bincount(letters[:: max(1, len(letters) // 1000)].ravel(), minlength=128)
    nucleic, total = (counts[list(part)].sum() for part in (b"ACGUTN", range(65, 91)))
    kind = alphabet.lower() if alphabet else "rna" if nucleic > NUCLEIC_SHARE * total else "protein"
    codes = {letter: state for state, letter in enumerate(ALPHABETS[kind])}
    codes |= dict.fromkeys(".~_", GAP) | ({"T": codes["U"]} if kind == "rna" else {})
    states = np.array([codes.get(chr(code), -1) for code in range(128)], np.int8)[letters]
    residues = _residue_numbers(names[0], sequences[0])[kept]
    unknown = int(np.count_nonzero(states < 0))
    return Alignment(states.clip(GAP), ALPHABETS[kind], tuple(names), residues, unknown)


def _records(text: str) -> Records:
    if header := re.search(r"^ *# *STOCKHOLM.*", text[:10_000], re.IGNORECASE | re.MULTILINE):
        return _stockholm(text[header.end() :])
    if ">" not in text and (header := CLUSTAL.search(text[:10_000])):
        return _clustal(text[header.end() :])
    records = _fasta(text) if ">" in text else _plain_rows(text)
    records = [record for record in records if not record[0].startswith(ANNOTATIONS)]
    if not records:
        raise ValueError("it is empty, with no sequences. Give FASTA, A2M, A3M, Stockholm or rows.")
    names = [(title.split() or [""])[0] for title, _ in records]
    if len(names) > 1 and re.search(r"(^|_)consensus$", names[0], re.IGNORECASE):
        del names[0], records[0]  # HH-suite puts it above the query
    return names, [sequence.removesuffix("*") for _, sequence in records]


def _fasta(text: str) -> list[tuple[str, str]]:
    _, *parts = re.split(r"\n[ \t]*>(.*)", re.sub(r"\n[ \t]*[#;].*", "", "\n" + text))
    return [(title, "".join(lines.split())) for title, lines in zip(parts[::2], parts[1::2])]


def _plain_rows(text: str) -> list[tuple[str, str]]:
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    rows = [(number, row) for number, row in lines if row and row[0] != "#"]
    wrong = [number for number, row in rows if not re.fullmatch(r"[A-Za-z.~*?-]+", row)]
    if len(rows) > 1 and wrong == [rows[0][0]]:
        del rows[0], wrong[0]  # a title
    if wrong:
        raise ValueError(
            f"line {wrong[0]} is not just a sequence, and the file is not FASTA, Stockholm "
            "or Clustal. Convert it to one of those, or give one bare sequence on each line."
        )
    return [(f"line_{number}", row) for number, row in rows]


def _clustal(body: str) -> Records:
    """Without its marks of conservation and its counts of residues, this is Stockholm."""
    body = re.sub(r"^[ \t*:.]*$|[ \t]\d+[ \t]*$", "", body, flags=re.MULTILINE)
    return _stockholm(body + "\n//")


def _stockholm(body: str) -> Records:
    """Return the records as A2M: the columns that the RF line leaves out become lower case."""
    body, closing, rest = ("\n" + re.sub(r"\n[ \t]+", "\n", body)).partition("\n//")
    if not closing:
        raise ValueError("it has no closing //, so it may be cut off. Check it against its source.")
    if re.search(r"^(?!#).*\S", rest, re.MULTILINE):
        raise ValueError("it holds more than one alignment. Keep one in each file.")
    blocks: defaultdict[str, list[str]] = defaultdict(list)
    # Other annotations are not needed, and are often slightly out of form.
    for line in re.sub(r"\n#=GC[ \t]+RF(?=[ \t])", "\n" + REFERENCE, body, flags=re.I).split("\n"):
        if (words := line.split()) and (words[0] == REFERENCE or line[0] != "#"):
            if len(words) != 2:
                raise ValueError(f"the line {line[:60]!r} is not a name and a sequence. Mend it.")
            blocks[words[0]].append(words[1])
    rows = {name: "".join(parts).replace(".", "-") for name, parts in blocks.items()}
    if not rows.keys() - {REFERENCE}:
        raise ValueError("it is empty, with no sequences. Check it against its source.")
    _require_one_length(list(rows), list(rows.values()))
    reference, letters = rows.pop(REFERENCE, None), _as_bytes(list(rows.values()))
    lower, upper = ((letters >= ord(a)) & (letters <= ord(z)) for a, z in ("az", "AZ"))
    inserted = lower.any(axis=0) & ~upper.any(axis=0) & upper.any()
    if reference:
        inserted = np.array([mark in "-~_" for mark in reference])
    capitals = np.where(lower, letters - 32, letters)
    marked = np.where(inserted, np.where(lower | upper, capitals + 32, ord(".")), capitals)
    return list(rows), [row.tobytes().decode() for row in marked]


def _match_columns(
    names: list[str], sequences: list[str], says_insertions: bool
) -> tuple[Int[np.ndarray, "rows columns"], np.ndarray]:
    """Return capital letters, and which of the query's are kept.

    Lower case marks insertions only beside upper case, and only if the rest then lines up.
    """
    text = "".join(sequences)
    if text != text.upper() and text != text.lower():
        matches = [sequence.translate(_WITHOUT_INSERTIONS) for sequence in sequences]
        aligned = len(set(map(len, sequences))) == 1
        if says_insertions or not aligned or len(set(map(len, matches))) == 1:
            _require_one_length(names, matches)
            kept = [bool(letter.translate(_WITHOUT_INSERTIONS)) for letter in sequences[0]]
            return _as_bytes(matches), np.array(kept)
    _require_one_length(names, sequences)
    letters = _as_bytes(sequences)
    letters = np.where((letters >= ord("a")) & (letters <= ord("z")), letters - 32, letters)
    used = (letters != ord(".")).any(axis=0)
    return letters[:, used], used


def _require_one_length(names: list[str], sequences: list[str]) -> None:
    usual = Counter(map(len, sequences)).most_common(1)[0][0]
    for number, (name, sequence) in enumerate(zip(names, sequences), 1):
        if len(sequence) != usual:
            raise ValueError(
                f"record {number} ({name[:60]!r}) has {len(sequence)} columns, but the others have "
                f"{usual}. Align them to one length, or remove that record if it is cut off."
            )
    if not usual:
        raise ValueError("its sequences are empty. Put each below its name.")


def _as_bytes(sequences: list[str]) -> Int[np.ndarray, "rows columns"]:
    text = "".join(sequences).encode("ascii", "replace")
    return np.frombuffer(text, np.uint8).reshape(len(sequences), -1)


def _residue_numbers(name: str, query: str) -> Int[np.ndarray, " letters"]:
    """Count the query's letters, inserted ones too, from the start of a name like RASH/5-165."""
    span = re.search(r"/(\d{1,15})-(\d{1,15})$", name)
    first, last = map(int, span.groups()) if span else (1, 1)
    is_letter = np.array([letter.isalpha() for letter in query])
    return is_letter * (first + (-1 if last < first else 1) * (np.cumsum(is_letter) - 1))
