"""Single cells as a labelled matrix: the genes name its columns, and `obs` lies beside its rows.

AnnData is read in `anndata.py`. The layout of 10x Genomics has no library, and is read here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dpca.errors import InputError, listed
from dpca.linalg import Array
from dpca.sources.arrays.coordinates import as_text
from dpca.sources.arrays.joining import Joined, JoinedPart
from dpca.sources.arrays.masks import OF_FEATURES
from dpca.sources.arrays.memory import InMemory
from dpca.sources.arrays.sparse.compressed import Compressed
from dpca.sources.arrays.stored import Labels, StoredArray
from dpca.sources.labels import made_unique
from dpca.sources.names import find_names

Arrays = Mapping[str, StoredArray]


def is_anndata(attributes: Mapping[str, Any], arrays: Arrays) -> bool:
    """Tell by the mark on its root or, in a file from before there was one, by its elements."""
    roots = {path.partition("/")[0] for path in arrays}
    has_frames = {"obs", "var"} <= roots and not {"obs", "var"} & arrays.keys()
    is_oldest = "X/indptr" in arrays or all(
        name in arrays and arrays[name].dtype.kind == "V" for name in ("obs", "var")
    )
    return (
        attributes.get("encoding-type") == "anndata" or ("X" in roots and has_frames) or is_oldest
    )


def within(arrays: Arrays, group: str) -> dict[str, StoredArray]:
    """Give the arrays below `group`, by their paths within it."""
    prefix = f"{group}/"
    return {path.removeprefix(prefix): a for path, a in arrays.items() if path.startswith(prefix)}


class Derived(StoredArray):
    """This is a function of the same rows of some `columns`, and of all of one more."""

    def __init__(
        self,
        function: Callable[..., Array],
        dtype: np.dtype[Any],
        *columns: StoredArray,
        whole: StoredArray | None = None,
    ) -> None:
        first = columns[0]
        self._columns = columns
        self._whole = whole
        self._function = function
        self.label = first.label
        self.shape = first.shape
        self.chunks = first.chunks
        self.dtype = dtype
        self.location = first.location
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


class _SomeColumns(Joined):
    """These are some columns of a matrix."""

    def __init__(self, matrix: StoredArray, columns: Array) -> None:
        super().__init__([JoinedPart(matrix, 0, order=columns)])
        self.label = matrix.label
        self.location = matrix.location
        self.identity = matrix.identity
        self.shape = (matrix.shape[0], len(columns))
        self.chunks = matrix.chunks

    def stored(self, axis: int) -> int | None:
        return self.parts[0].array.stored(axis)

    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Any]:
        if axis:
            raise InputError(f"The rows of {self.label} are cells. Leave out `features_in_rows`.")
        return self.parts[0].slab(start, stop)


def tenx_genomes(arrays: Arrays) -> list[str]:
    """List the groups that hold a matrix as 10x Genomics lays it out."""
    groups = (path.removesuffix("/barcodes") for path in arrays if path.endswith("/barcodes"))
    return [group for group in groups if {f"{group}/indptr", f"{group}/shape"} <= arrays.keys()]


def tenx_matrix(
    arrays: Arrays, genomes: Sequence[str], variable: str | None, label: str
) -> dict[str, StoredArray]:
    """Read genes x cells by column, which is cells x genes by row."""
    if variable is None and len(genomes) > 1:
        raise InputError(f"{label} has the genomes {listed(genomes)}. Choose one with `variable`.")
    parts = within(arrays, find_names([variable or genomes[0]], genomes, "`variable`", label)[0])
    matrix: StoredArray = Compressed(label, parts["shape"].whole()[::-1].tolist(), 0, parts)
    genes = parts.get("features/name") or parts.get("gene_names")
    if genes and (kinds := parts.get("features/feature_type")):
        wanted = np.flatnonzero(_texts(kinds.whole()) == "Gene Expression")
        if 0 < len(wanted) < matrix.shape[1]:  # antibodies and guides are counted on other scales
            matrix = _SomeColumns(matrix, wanted)
            genes = InMemory(genes.whole()[wanted], genes.label)
    return labelled(matrix, Derived(_texts, np.dtype(object), parts["barcodes"]), {}, genes, {})


def labelled(
    matrix: StoredArray,
    cells: StoredArray | None,
    obs: Arrays,
    genes: StoredArray | None,
    var: Arrays,
) -> dict[str, StoredArray]:
    """Give the matrix, under no name, and all that labels its cells and its genes."""

    def along(array: StoredArray, *dims: str) -> StoredArray:
        named = copy.copy(array)
        named.dims = dims
        return named

    obs = {f"obs_{name}" if name in ("", "obs", "var") else name: c for name, c in obs.items()}
    found = {name: along(c, "obs") for name, c in {"obs": cells, **obs}.items() if c}
    found |= {OF_FEATURES + name: along(column, "var") for name, column in var.items()}
    if genes is not None:
        if genes.shape != matrix.shape[1:]:
            raise InputError(
                f"{matrix.label} has other columns than {genes.label}. Write it again."
            )
        names = as_text(genes.whole())
        unique = made_unique(names)
        found["var"] = Labels(unique, by_position=unique != names)
    return {name.replace("/", "_"): c for name, c in found.items()} | {
        "": along(matrix, "obs", "var")
    }
