"""A plain Zarr v3 group with checksummed chunks, which xarray opens."""

from __future__ import annotations

import base64
import json
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numcodecs
import numpy as np

from dpca.dest.formats.base import OutputFormat, Piece, Writer, refuse_clash
from dpca.dest.manifest import Files, put_each
from dpca.errors import InputError
from dpca.fs import Entry, crc32c
from dpca.linalg import Array
from dpca.sources import Features, Source

if TYPE_CHECKING:
    from dpca.dest.version import Version

_BLOSC = {"cname": "lz4", "clevel": 5, "blocksize": 0}
_TAKEN = ("scores", "reconstructed", "component", "zarr.json", "", ".", "..")


@dataclass(frozen=True)
class ZarrWriter(Writer):
    """This writes each output and each carried column as an array, and each piece as a chunk."""

    def __post_init__(self) -> None:
        for name, *_ in self.outputs[1:]:
            if name in _TAKEN or not _is_file_name(name):
                raise InputError(f"Zarr cannot name an array {name!r}. Use `format='parquet'`.")

    @property
    def chunk_rows(self) -> int:
        return self.piece_rows

    @property
    def own_names(self) -> list[str]:
        return [dim for output in self.outputs for dim in _dims(output.features)]

    def write(self, piece: Piece) -> Files:
        index = piece.start // self.piece_rows
        files: dict[str, bytes] = {}
        for output in self.outputs:
            values = piece.values[output.name].reshape(-1, *output.features.shape)
            if output.labels is not None:
                values = output.labels.titles(values, "")
            files |= self._chunk(output.name, index, values, self.piece_rows)
        for column in self.carried or ():
            cells, _ = _to_zarr(column, piece.carried)
            files |= self._chunk(column.name, index, cells, self.piece_rows)
        return put_each(self.folder, files)

    def _chunk(self, array: str, index: int, values: Array, rows: int) -> dict[str, bytes]:
        """Encode `values` as the chunk of that `index`, padded to so many `rows`."""
        if len(values) < rows:
            shape = (rows - len(values), *values.shape[1:])
            values = np.concatenate([values, np.full(shape, _fill(values.dtype), values.dtype)])
        if values.dtype.kind == "O":
            raw = numcodecs.VLenUTF8().encode(values)
        else:
            raw = np.ascontiguousarray(values)
        data = numcodecs.Blosc(**_BLOSC, shuffle=numcodecs.Blosc.SHUFFLE).encode(raw)
        key = "/".join(["c", str(index), *["0"] * (values.ndim - 1)])
        return {f"{self.name}/{array}/{key}": data + struct.pack("<I", crc32c(data))}

    def finish(self, rows: int) -> Files:
        arrays = self._arrays_of_rows(rows)
        files: dict[str, bytes] = {}
        for output in self.outputs:
            for dim, labels in output.features.labels().items():
                files |= self._chunk(dim, 0, labels, len(labels))
                attributes = output.features.attributes_of(dim)
                arrays[dim] = _metadata(labels.shape, len(labels), labels.dtype, [dim], attributes)

        documents = {f"{self.name}/{name}/zarr.json": array for name, array in arrays.items()}
        # The consolidated copy switches every array to its new length at once, so it comes last.
        documents[f"{self.name}/zarr.json"] = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": {},
            "consolidated_metadata": {
                "kind": "inline",
                "must_understand": False,
                "metadata": arrays,
            },
        }
        files |= {name: json.dumps(each, indent=2).encode() for name, each in documents.items()}
        return put_each(self.folder, files)

    def _arrays_of_rows(self, rows: int) -> dict[str, dict[str, Any]]:
        """Give the metadata of the outputs and the carried columns, by name."""
        names = [] if self.carried is None else self.carried.names
        # The attribute is split on spaces, so a name that has one stays a data variable.
        coordinates = [name for name in names if name != self.sample_dim and len(name.split()) == 1]
        arrays = {}
        for output in self.outputs:
            arrays[output.name] = _metadata(
                shape=(rows, *output.features.shape),
                rows=self.piece_rows,
                dtype=output.dtype if output.labels is None else np.dtype(object),
                dims=[self.sample_dim, *_dims(output.features)],
                attributes={"coordinates": " ".join(coordinates)} if coordinates else {},
            )
        for column in self.carried or ():
            no_cells, attributes = _to_zarr(column, None)
            arrays[column.name] = _metadata(
                (rows,), self.piece_rows, no_cells.dtype, [self.sample_dim], attributes
            )
        return arrays


class ZarrFormat(OutputFormat):
    name = "zarr"
    title = "a Zarr group"
    open_hint = "xarray.open_zarr"
    writer = ZarrWriter

    def check(self, source: Source, vector_column: str | None) -> None:
        if vector_column is not None:
            raise InputError(
                "`vector_column` is for Parquet. Add `format='parquet'`, or leave it out."
            )
        refuse_clash(source, None)
        for column in source.carried or ():
            if column.name in _TAKEN or not _is_file_name(column.name):
                raise InputError(
                    f"Column {column.name!r} of {source.label} cannot have that name in a Zarr "
                    "group of scores. Rename it, choose others with `keep`, or use "
                    "`format='parquet'`."
                )
            _to_zarr(column, None)

    def open(self, version: Version, files: Mapping[str, Entry]) -> Source:
        from dpca.sources.arrays.zarr import open_published

        array = open_published(version.values_location, version.stem, version.rows)
        if version.stem == "scores":
            return array
        return replace(array, features=version.model.schema.inputs)


def _to_zarr(column: Any, table: Any) -> tuple[Array, dict[str, Any]]:
    from dpca.dest.formats.columns import to_zarr  # it loads Arrow, which only columns need

    return to_zarr(column, table)


def _dims(features: Features) -> list[str]:
    return list(features.dims or (f"dim_{axis + 1}" for axis in range(len(features.shape))))


def _is_file_name(name: str) -> bool:
    return not re.search(r"[/\\\x00-\x1f]", name) and len(name.encode(errors="replace")) <= 200


def _fill(dtype: np.dtype[Any]) -> Any:
    return {"f": np.nan, "O": "", "b": False}.get(dtype.kind, 0)


def _metadata(
    shape: tuple[int, ...],
    rows: int,
    dtype: np.dtype[Any],
    dims: list[str],
    attributes: dict[str, Any],
) -> dict[str, Any]:
    """Describe an array as Zarr would. Loading Zarr for this would slow a small run by a tenth."""
    is_text = dtype.kind == "O"
    if dtype.kind == "f" and "_FillValue" in attributes:  # as xarray spells it in Zarr v3
        mark = base64.b64encode(struct.pack("<d", attributes["_FillValue"])).decode()
        attributes = {**attributes, "_FillValue": mark}
    blosc = {**_BLOSC, "shuffle": "shuffle", "typesize": 1 if is_text else dtype.itemsize}
    encoding = {"name": "bytes", "configuration": {"endian": "little"}}
    if is_text:
        encoding = {"name": "vlen-utf8", "configuration": {}}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "string" if is_text else dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": (rows, *shape[1:])}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": "NaN" if dtype.kind == "f" else _fill(dtype),
        "codecs": [encoding, {"name": "blosc", "configuration": blosc}, {"name": "crc32c"}],
        "attributes": attributes,
        "dimension_names": dims,
    }
