"""Our own format: a NumPy archive of a model's arguments, with a version and no pickle."""

import os
import struct
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.npyio import NpzFile

from mfjax.interactions.dense_tables import as_matrix
from mfjax.io.files import array_errors
from mfjax.models.base import Model
from mfjax.models.checks import asymmetry
from mfjax.models.dbm import DBM
from mfjax.models.dense_crf import DenseCRF
from mfjax.models.factor_graph import FactorGraph
from mfjax.models.higher_order_ising import HigherOrderIsing
from mfjax.models.ising import Ising
from mfjax.models.low_rank_ising import LowRankIsing
from mfjax.models.matchings import Matchings
from mfjax.models.potts import Potts
from mfjax.models.rbm import RBM
from mfjax.models.sparse_ising import SparseIsing
from mfjax.models.sparse_potts import SparsePotts
from mfjax.naming import padded_labels
from mfjax.solve.memory import first_where, is_streamed, require_memory, stays_on_host
from mfjax.structure.listing import Listing

FORMAT_VERSION = 1

# The arguments that are stored as one array each.
PLAIN: dict[type[Model], tuple[str, ...]] = {
    Ising: ("h", "w", "offset"),
    SparseIsing: ("h", "edges", "w", "offset"),
    LowRankIsing: ("h", "patterns", "w", "offset"),
    HigherOrderIsing: ("h", "offset"),
    FactorGraph: ("cardinalities", "offset"),
    Potts: ("h", "w", "offset"),
    SparsePotts: ("h", "edges", "w", "compatibility", "offset"),
    DenseCRF: ("h", "w", "normalize", "offset"),
    RBM: ("visible_bias", "hidden_bias", "w", "offset"),
    DBM: ("offset",),
    Matchings: ("weights", "perfect", "offset"),
}


def write(model: Model, file: IO[bytes]) -> None:
    if (kind := next((kind for kind in PLAIN if isinstance(model, kind)), None)) is None:
        raise ValueError(
            f"An .npz holds mfjax's own kinds of model, not {type(model).__name__}. "
            "Save model.to_factor_graph(), or its arrays with np.savez."
        )
    arrays: dict[str, Any] = {name: getattr(model, name) for name in PLAIN[kind]}
    groups: Any = []
    arrays |= text_arrays(model)
    if isinstance(model, HigherOrderIsing):
        groups = model.terms
    elif isinstance(model, DenseCRF):
        arrays |= {f"features_{place}": array for place, array in enumerate(model.features)}
        arrays |= {} if model.compatibility is None else {"compatibility": model.compatibility}
    elif isinstance(model, DBM):
        arrays |= {f"{n}_{k}": x for n in ("biases", "w") for k, x in enumerate(vars(model)[n])}
    elif isinstance(model, FactorGraph):
        groups = zip(model.listing.stacks, model.stacked_tables)
        arrays["entries"] = model.listing.entries
    for place, (indices, values) in enumerate(groups):
        arrays |= {f"indices_{place}": indices, f"values_{place}": values}
    arrays |= {name: np.asarray(array) for name, array in arrays.items()}
    _check_finite(kind, arrays)
    arrays |= _as_meant(kind, arrays)
    _build(kind, arrays)  # what would be refused on loading is refused now
    np.savez(file, format_version=FORMAT_VERSION, kind=kind.__name__, **arrays)


def text_arrays(model: Model) -> dict[str, Any]:
    labels = {"labels": padded_labels(model.labels)} if model.labels else {}
    return labels | ({"names": model.names} if model.names else {})


def read(path: Path) -> Model:
    arrays = _read_arrays(path)
    if "format_version" not in arrays:
        raise ValueError(
            "it has no format_version, so mf.save did not write it. "
            "Read it with np.load, build the model from its arrays, and save that."
        )
    if arrays["format_version"].tolist() != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {arrays['format_version']}, and this mfjax reads version "
            f"{FORMAT_VERSION}. Upgrade mfjax."
        )
    try:
        kind = {kind.__name__: kind for kind in PLAIN}[str(arrays["kind"])]
        _check_finite(kind, arrays)
        with suppress(ValueError):  # the model tests its own symmetry, which is most of the work
            return _build(kind, arrays)
        return _build(kind, _as_meant(kind, arrays))
    except (LookupError, TypeError) as error:
        raise ValueError(
            f"it is incomplete or damaged, at {error}. Save the model again."
        ) from None


def _as_meant(kind: type[Model], arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """An optimizer can leave `w` asymmetric, and the model then counts its symmetric part."""
    if kind is DenseCRF and (table := arrays.get("compatibility", np.zeros(0))).ndim > 1:
        return arrays | {"compatibility": (table + table.mT) / 2}
    if kind not in (Ising, Potts) or (w := arrays["w"]).ndim < kind.RANKS["w"]:
        return arrays
    turned = w.mT if kind is Ising else w.swapaxes(-4, -3).mT
    if w.shape != turned.shape or stays_on_host(w):
        return arrays
    lopsided = asymmetry(w if kind is Ising else as_matrix(w))
    return arrays | {"w": (w + turned) / 2} if np.any(lopsided) else arrays


def _build(kind: type[Model], arrays: dict[str, np.ndarray]) -> Model:
    return kind(**{name: arrays[name] for name in PLAIN[kind]}, **_lists(kind, arrays))


def _lists(kind: type[Model], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    text: dict[str, Any] = {
        name: arrays[name].tolist() for name in ("names", "labels") if name in arrays
    }
    if kind in (Ising, Potts):
        return text
    if kind is DBM:
        depth = sum(name.startswith(("biases_", "w_")) for name in arrays) // 2
        biases = [arrays[f"biases_{k}"] for k in range(depth + 1)]
        return {"biases": biases, "w": [arrays[f"w_{k}"] for k in range(depth)]}
    if kind is DenseCRF:
        features = [arrays[f"features_{m}"] for m in range(arrays["w"].shape[-1])]
        return {"features": features, "compatibility": arrays.get("compatibility")}
    count = sum(name.startswith(("indices_", "values_")) for name in arrays)
    groups = [(arrays[f"indices_{k}"], arrays[f"values_{k}"]) for k in range((count + 1) // 2)]
    if kind is FactorGraph:
        listing = Listing.of(0, arrays["entries"], *(scopes for scopes, _ in groups))
        if "labels" in text:
            text["labels"] = [row[:k] for row, k in zip(text["labels"], arrays["cardinalities"])]
        return text | {"factors": listing.unstacked([tables for _, tables in groups])}
    return {"terms": groups} if kind is HigherOrderIsing else {}


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """An array too large to hold is left in the file, from which `infer` streams it."""
    with path.open("rb") as file:
        with array_errors():
            archive = NpzFile(file, allow_pickle=False)
            members = {
                member.filename.removesuffix(".npy"): member
                for member in zipfile.ZipFile(file).infolist()
            }
            mapped = {name: _mapped(path, member) for name, member in members.items()}
        size = sum(members[name].file_size for name in members if mapped[name] is None)
        require_memory(3 * size, "Reading it", "Save the batch in parts, or uncompressed.")
        with array_errors():
            return {
                name: np.asarray(archive[name] if mapped[name] is None else mapped[name])
                for name in members
            }


def _mapped(path: Path, member: zipfile.ZipInfo) -> np.ndarray | None:
    if member.compress_type != zipfile.ZIP_STORED or not is_streamed(member.file_size):
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset)
        file.seek(sum(struct.unpack("<26x2H", file.read(30))), os.SEEK_CUR)  # its name and extras
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
        order: Any = "F" if by_column else "C"
        return np.memmap(path, dtype, "r", file.tell(), shape, order) if dtype.kind == "f" else None


def _check_finite(kind: type[Model], arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            may_forbid = kind is FactorGraph or name in kind.MAY_FORBID
            place = first_where(partial(_is_wrong, may_forbid), array, 0)
            if place is not None:
                raise ValueError(
                    f"{name}{list(place)} is {array[place]}, but parameters must be finite. "
                    "Replace it; to fix a variable's state, use evidence."
                )


def _is_wrong(may_forbid: bool, values: np.ndarray) -> np.ndarray:
    return ~(values < np.inf) if may_forbid else ~np.isfinite(values)
