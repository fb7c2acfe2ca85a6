"""Single cells, as AnnData and 10x Genomics lay them out in a group of arrays.

Each layout becomes a labelled matrix: the genes name its columns, and `obs` lies beside its rows.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dpca.errors import InputError, listed
from dpca.linalg import Array
from dpca.settings import ReadSettings
from dpca.sources.arrays.coordinates import as_text
from dpca.sources.arrays.joining import Joined, Part
from dpca.sources.arrays.masks import OF_FEATURES
from dpca.sources.arrays.memory import InMemory, in_memory
from dpca.sources.arrays.source import ArraySource, array_source
from dpca.sources.arrays.sparse.compressed import PARTS, Compressed
from dpca.sources.arrays.stored import Labels, Stored
from dpca.sources.features import Expected
from dpca.sources.names import find_names

Arrays = Mapping[str, Stored]
Groups = Mapping[str, Mapping[str, Any]]
"""The attributes of each group, by its path."""

_MAJOR = {"csr_matrix": 0, "csc_matrix": 1}
_MATRICES = ("X", "raw/X", "layers/", "obsm/")


def as_cells(arrays: Arrays, groups: Groups, variable: str | None, label: str) -> Arrays | None:
    """None if it is in neither layout."""
    if {"obs", "var"} <= groups.keys() and "_index" in groups["obs"]:
        return _anndata(arrays, groups, variable, label)
    if genomes := [
        g for g in groups if {f"{g}/barcodes", f"{g}/indptr", f"{g}/shape"} <= arrays.keys()
    ]:
        return _tenx(arrays, genomes, variable, label)
    if any(name.endswith("X/indptr") for name in arrays) and variable is None:
        raise InputError(f"{label} is AnnData from before 0.7, or incomplete. Write it again.")
    return None


def _chosen(matrices: Sequence[str], variable: str | None, label: str) -> str:
    if variable is None and "X" not in matrices:
        advice = (
            f"Choose with `variable`: {listed(matrices)}"
            if matrices
            else "Give a file that holds counts"
        )
        raise InputError(f"{label} is AnnData without X. {advice}.")
    short = {"raw": "raw/X"} | {name.removeprefix("layers/"): name for name in matrices}
    wanted = variable if variable in matrices else short.get(variable or "X", variable or "X")
    return find_names([wanted or "X"], matrices, "`variable`", label)[0]


def _within(arrays: Arrays, group: str) -> dict[str, Stored]:
    return {p.removeprefix(f"{group}/"): a for p, a in arrays.items() if p.startswith(f"{group}/")}


def _anndata(arrays: Arrays, groups: Groups, variable: str | None, label: str) -> Arrays:
    sparse = [path for path, group in groups.items() if group.get("encoding-type") in _MAJOR]
    dense = [path for path, array in arrays.items() if len(array.shape) == 2]
    name = _chosen([p for p in sorted(dense + sparse) if p.startswith(_MATRICES)], variable, label)
    matrix = arrays.get(name)
    if matrix is None:
        shape, major = groups[name].get("shape", ()), _MAJOR[groups[name]["encoding-type"]]
        matrix = Compressed(f"{name} of {label}", list(shape), major, _within(arrays, name))

    def frame(path: str) -> tuple[Stored | None, dict[str, Stored]]:
        about, found = groups.get(path, {}), _within(arrays, path)
        names = [about.get("_index", "_index"), *np.ravel(about.get("column-order", ())).tolist()]
        index, *columns = (_column(found, name) for name in as_text(np.array(names, object)))
        return index, {
            n: c for n, c in zip(as_text(np.array(names[1:], object)), columns, strict=True) if c
        }

    genes = (
        (None, {}) if name.startswith("obsm/") else frame("raw/var" if name == "raw/X" else "var")
    )
    return _labelled(matrix, *frame("obs"), *genes)


def _column(frame: Arrays, name: str) -> Stored | None:
    if categories := frame.get(f"{name}/categories") or frame.get(f"__categories/{name}"):
        codes = frame.get(f"{name}/codes") or frame[name]
        return _Decoded(_levels, object, codes, whole=categories)
    if (values := frame.get(f"{name}/values")) and (mask := frame.get(f"{name}/mask")):
        if not mask.whole().any():
            return values
        return _Decoded(_gaps, float if values.dtype.kind in "biuf" else object, values, mask)
    return frame.get(name)


def _levels(codes: Array, categories: Array) -> Array:
    levels = np.array([*as_text(categories), None], object)
    return np.asarray(levels[np.where((codes >= 0) & (codes < len(categories)), codes, -1)])


def _gaps(values: Array, mask: Array) -> Array:
    return np.where(mask, np.nan, values.astype(float if values.dtype.kind in "biuf" else object))


class _Decoded(Stored):
    """A function of the same rows of some `columns`, and of all of one more."""

    def __init__(
        self,
        function: Callable[..., Array],
        dtype: type,
        *columns: Stored,
        whole: Stored | None = None,
    ) -> None:
        first, self._columns, self._whole, self._function = columns[0], columns, whole, function
        self.label, self.shape, self.chunks = first.label, first.shape, first.chunks
        self.dtype, self.location = np.dtype(dtype), first.location
        others = [*columns[1:], *filter(None, [whole])]
        self.identity = [first.identity, *([a.identity, a.stamps(0).tolist()] for a in others)]

    def rows_per_file(self, axis: int) -> int:
        return self._columns[0].rows_per_file(0)

    def stamps(self, axis: int) -> Array:
        return self._columns[0].stamps(0)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        reads = [column.slab(0, start, stop) for column in self._columns]
        return partial(
            _applied, self._function, reads + ([self._whole.whole] if self._whole else [])
        )


def _applied(function: Callable[..., Array], reads: Sequence[Callable[[], Array]]) -> Array:
    return function(*(read().copy() for read in reads))


def _texts(values: Array) -> Array:
    return np.array(as_text(values), object)


class _Columns(Joined):
    """Some of those of a matrix."""

    def __init__(self, matrix: Stored, columns: Array) -> None:
        super().__init__([Part(matrix, 0, order=columns)])
        self.label, self.location, self.identity = matrix.label, matrix.location, matrix.identity
        self.shape, self.chunks = (matrix.shape[0], len(columns)), matrix.chunks

    def stored(self, axis: int) -> int | None:
        return self.parts[0].array.stored(axis)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Any]:
        if axis:
            raise InputError(f"The rows of {self.label} are cells. Leave out `features_in_rows`.")
        return self.parts[0].slab(start, stop)


def _tenx(arrays: Arrays, genomes: Sequence[str], variable: str | None, label: str) -> Arrays:
    """Genes x cells by column, which is cells x genes by row."""
    if variable is None and len(genomes) > 1:
        raise InputError(f"{label} has the genomes {listed(genomes)}. Choose one with `variable`.")
    parts = _within(arrays, find_names([variable or genomes[0]], genomes, "`variable`", label)[0])
    matrix: Stored = Compressed(label, parts["shape"].whole()[::-1].tolist(), 0, parts)
    genes = parts.get("features/name") or parts.get("gene_names")
    if genes and (kinds := parts.get("features/feature_type")):
        wanted = np.flatnonzero(_texts(kinds.whole()) == "Gene Expression")
        if 0 < len(wanted) < matrix.shape[1]:  # antibodies and guides are counted on other scales
            matrix, genes = _Columns(matrix, wanted), InMemory(genes.whole()[wanted], genes.label)
    return _labelled(matrix, _Decoded(_texts, object, parts["barcodes"]), {}, genes, {})


def _labelled(
    matrix: Stored, cells: Stored | None, obs: Arrays, genes: Stored | None, var: Arrays
) -> dict[str, Stored]:
    def along(array: Stored, *dims: str) -> Stored:
        (named := copy.copy(array)).dims = dims
        return named

    obs = {f"obs_{name}" if name in ("", "obs", "var") else name: c for name, c in obs.items()}
    found = {name: along(c, "obs") for name, c in {"obs": cells, **obs}.items() if c}
    found |= {OF_FEATURES + name: along(column, "var") for name, column in var.items()}
    if genes is not None:
        if genes.shape != matrix.shape[1:]:
            raise InputError(
                f"{matrix.label} has other columns than {genes.label}. Write it again."
            )
        unique = made_unique(names := as_text(genes.whole()))
        found["var"] = Labels(unique, by_position=unique != names)
    return {name.replace("/", "_"): c for name, c in found.items()} | {
        "": along(matrix, "obs", "var")
    }


def made_unique(names: Sequence[str]) -> list[str]:
    """As AnnData does it: a second TP53 is TP53-1."""
    taken, repeats, found = set(names), Counter[str](), []
    for name in names:
        unique = name
        while name in repeats and unique in taken:
            unique = f"{name}-{repeats[name]}"
            repeats[name] += 1
        repeats.setdefault(name, 1)
        taken.add(unique)
        found.append(unique)
    return found


def open_object(data: Any, settings: ReadSettings, expected: Expected | None) -> ArraySource:
    """An AnnData, in memory or backed."""
    holders = {"layers": data.layers, "obsm": data.obsm}
    matrices = {
        f"{kind}/{key}": (held, key) for kind, held in holders.items() for key in held if key
    }
    names = ["X"] * (data.X is not None) + ["raw/X"] * (data.raw is not None) + list(matrices)
    name = _chosen(names, settings.variable, "the AnnData")
    owner, label = data.raw if name == "raw/X" else data, f"{name} of the AnnData"
    values = matrices[name][0][matrices[name][1]] if name in matrices else owner.X
    matrix: Stored
    if hasattr(values, "to_memory"):
        parts = {part: InMemory(values.group[part], label) for part in PARTS}
        matrix = Compressed(label, values.shape, int(values.format == "csc"), parts)
    else:
        matrix = in_memory(values, label)

    def frame(table: Any, kind: str) -> tuple[Stored, Arrays]:
        columns = {str(key): InMemory(_plain(table[key]), f"{kind}[{key!r}]") for key in table}
        return InMemory(table.index.to_numpy(object), f"{kind}_names"), columns

    genes = (None, {}) if name.startswith("obsm/") else frame(owner.var, "var")
    arrays = _labelled(matrix, *frame(data.obs, "obs"), *genes)
    return array_source(arrays.pop(""), settings, expected, arrays)


def _plain(column: Any) -> Array:
    """As it would be read from a file."""
    if column.dtype.kind in "biuf" and not column.hasnans:
        return np.asarray(column.to_numpy())
    is_number = column.dtype.kind in "biuf"
    values = column if is_number else column.astype(object)
    return np.asarray(values.to_numpy(float if is_number else object, na_value=np.nan))
