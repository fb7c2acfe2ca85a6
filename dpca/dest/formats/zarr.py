"""A plain Zarr v3 group with checksummed chunks, which xarray opens."""

from __future__ import annotations

import base64
import json
import re
import struct
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np

from dpca.dest.formats.base import Piece, Writer, refuse_clash
from dpca.dest.manifest import Files, put_each
from dpca.errors import InputError
from dpca.fs import crc32c
from dpca.linalg import Array
from dpca.sources import Features, Source

_BLOSC = {"cname": "lz4", "clevel": 5, "blocksize": 0}
_TAKEN = ("scores", "reconstructed", "component", "zarr.json", "", ".", "..")


@dataclass(frozen=True)
class ZarrWriter(Writer):
    FORMAT = "zarr"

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

    @classmethod
    def check(cls, source: Source, vector_column: str | None) -> None:
        if vector_column is not None:
            raise InputError(
                "`vector_column` is for Parquet. Add `format='parquet'`, or leave it out."
            )
        refuse_clash(source, None)
        for column in source.carried or ():
            from dpca.dest.formats.columns import to_zarr

            if column.name in _TAKEN or not _is_file_name(column.name):
                raise InputError(
                    f"Column {column.name!r} of {source.label} cannot have that name in a Zarr "
                    "group of scores. Rename it, choose others with `keep`, or use "
                    "`format='parquet'`."
                )
            to_zarr(column, None)

    def write(self, piece: Piece) -> Files:
        index = piece.start // self.piece_rows
        files: dict[str, bytes] = {}
        for name, features, _, labels in self.outputs:
            values = piece.values[name].reshape(-1, *features.shape)
            values = values if labels is None else labels.titles(values, "")
            files |= self._chunk(name, index, values, self.piece_rows)
        for column in self.carried or ():
            from dpca.dest.formats.columns import to_zarr

            files |= self._chunk(
                column.name, index, to_zarr(column, piece.carried)[0], self.piece_rows
            )
        return put_each(self.folder, files)

    def _chunk(self, array: str, index: int, values: Array, rows: int) -> dict[str, bytes]:
        if len(values) < rows:
            padding = np.full(
                (rows - len(values), *values.shape[1:]), _fill(values.dtype), values.dtype
            )
            values = np.concatenate([values, padding])
        raw = (
            numcodecs.VLenUTF8().encode(values)
            if values.dtype.kind == "O"
            else np.ascontiguousarray(values)
        )
        data = numcodecs.Blosc(**_BLOSC, shuffle=numcodecs.Blosc.SHUFFLE).encode(raw)
        key = "/".join(["c", str(index), *["0"] * (values.ndim - 1)])
        return {f"{self.name}/{array}/{key}": data + struct.pack("<I", crc32c(data))}

    def finish(self, rows: int) -> Files:
        files: dict[str, bytes] = {}
        dims = [self.sample_dim]
        names = [] if self.carried is None else self.carried.names
        # The attribute is split on spaces, so a name that has one stays a data variable.
        coordinates = " ".join(n for n in names if n != self.sample_dim and len(n.split()) == 1)
        attributes = {"coordinates": coordinates} if coordinates else {}
        arrays = {
            name: _metadata(
                (rows, *of.shape),
                self.piece_rows,
                dtype if labels is None else np.dtype(object),
                dims + _dims(of),
                attributes,
            )
            for name, of, dtype, labels in self.outputs
        }
        for column in self.carried or ():
            from dpca.dest.formats.columns import to_zarr

            sample, attributes = to_zarr(column, None)
            arrays[column.name] = _metadata(
                (rows,), self.piece_rows, sample.dtype, dims, attributes
            )
        for _, features, *_ in self.outputs:
            for dim, labels in features.labels().items():
                files |= self._chunk(dim, 0, labels, len(labels))
                attributes = features.attributes_of(dim)
                arrays[dim] = _metadata(labels.shape, len(labels), labels.dtype, [dim], attributes)

        # The consolidated copy switches every array to its new length at once, so it comes last.
        consolidated = {"kind": "inline", "must_understand": False, "metadata": arrays}
        group = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": {},
            "consolidated_metadata": consolidated,
        }
        for path, document in [
            *((f"{n}/", metadata) for n, metadata in arrays.items()),
            ("", group),
        ]:
            files[f"{self.name}/{path}zarr.json"] = json.dumps(document, indent=2).encode()
        return put_each(self.folder, files)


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
    """As Zarr would write it. Loading Zarr for this would slow a small run by a tenth."""
    is_text = dtype.kind == "O"
    if dtype.kind == "f" and "_FillValue" in attributes:  # as xarray spells it in Zarr v3
        mark = base64.b64encode(struct.pack("<d", attributes["_FillValue"])).decode()
        attributes = {**attributes, "_FillValue": mark}
    blosc = {**_BLOSC, "shuffle": "shuffle", "typesize": 1 if is_text else dtype.itemsize}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "string" if is_text else dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": (rows, *shape[1:])}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": "NaN" if dtype.kind == "f" else _fill(dtype),
        "codecs": [
            {"name": "vlen-utf8", "configuration": {}}
            if is_text
            else {"name": "bytes", "configuration": {"endian": "little"}},
            {"name": "blosc", "configuration": blosc},
            {"name": "crc32c"},
        ],
        "attributes": attributes,
        "dimension_names": dims,
    }
