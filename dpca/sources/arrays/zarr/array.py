"""One Zarr array: its metadata, and slabs of it assembled from chunks."""

from __future__ import annotations

import base64
import copy
import json
import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.fs import Bytes, Location
from dpca.linalg import Array
from dpca.sources.arrays.cf import Packing, fill_is_missing
from dpca.sources.arrays.chunked import ChunkedArray, Index
from dpca.sources.arrays.stored import Absence, StoredArray
from dpca.sources.arrays.zarr.chunks import ChunkFiles, ShardFiles
from dpca.sources.arrays.zarr.codecs import DirectDecoder, decoder, zarr_array
from dpca.sources.arrays.zarr.restaging import Restaged, staged_metadata
from dpca.sources.layout import Reading
from dpca.sources.limits import check_chunks
from dpca.sources.source import digest

_SHARDING = "sharding_indexed"


def read_metadata(location: Location) -> dict[str, Any] | None:
    """Read the metadata of an array or a group of either version, with its attributes."""
    if (metadata := (location / "zarr.json").read_json()) is not None:
        return {"attributes": {}, **metadata}
    for name in (".zarray", ".zgroup"):
        if (metadata := (location / name).read_json()) is not None:
            return {**metadata, "attributes": (location / ".zattrs").read_json() or {}}
    return None


class ZarrArray(ChunkedArray):
    location: Location
    _files: ChunkFiles

    def __init__(self, location: Location, metadata: Mapping[str, Any], absent: str) -> None:
        self.location = location
        self.label = str(location)
        self._absent = absent
        try:
            self._parse(metadata)
        except Exception as error:  # Zarr has no one class for metadata that it rejects
            raise InputError(
                f"Cannot read the Zarr array {location}: {str(error).rstrip('.')}. "
                "Write it again with a regular chunk grid and standard codecs."
            ) from None

    def _parse(self, metadata: Mapping[str, Any]) -> None:
        parsed = zarr_array(metadata)
        self.probe_file = self.location / (
            "zarr.json" if metadata["zarr_format"] == 3 else ".zarray"
        )
        self.shape = parsed.shape
        self.dtype = parsed.dtype
        self.chunks = parsed.chunks
        self._stored_chunks = parsed.shards or parsed.chunks
        if all(self.shape) and not all((*self.chunks, *self._stored_chunks)):
            raise ValueError("a chunk size is 0")
        self._fill = np.zeros((), self.dtype) if parsed.fill_value is None else parsed.fill_value
        self.dims = dimensions(metadata)
        self.attributes = cf_attributes(metadata, parsed)
        packing = Packing.of(self.attributes, self.dtype)
        self._fill_is_missing = fill_is_missing(self._fill, packing)

        two_axes = parsed.metadata.encode_chunk_key((0, 0))
        naming = (self.location, ("c",) if two_axes[0] == "c" else (), two_axes[-2])
        codecs = metadata.get("codecs", [])
        self._files = ChunkFiles(*naming)
        if [codec["name"] for codec in codecs] == [_SHARDING]:
            shard = codecs[0]["configuration"]
            table = {
                codec["name"]: codec.get("configuration", {}) for codec in shard["index_codecs"]
            }
            self._files = ShardFiles(
                *naming,
                per_shard=tuple(np.floor_divide(parsed.shards, self.chunks).tolist()),
                table_first=shard.get("index_location") == "start",
                table_checksummed="crc32c" in table,
                table_dtype=">u8" if table["bytes"].get("endian") == "big" else "<u8",
            )
            codecs = shard["codecs"]
        else:
            self.chunks = self._stored_chunks
        self._hides_chunks = any(codec["name"] == _SHARDING for codec in codecs)
        self._decoder = decoder(metadata, codecs, self.chunks, parsed)
        is_plain = isinstance(self._decoder, DirectDecoder) and self._decoder.compressor is None
        self.reading = Reading.PLAIN if is_plain else Reading.DECODED
        fixed = {k: v for k, v in metadata.items() if k not in ("shape", "attributes")}
        meaning = {key: self.attributes.get(key) for key in ("units", "calendar")}
        self.identity = digest(fixed, packing.identity if packing else "None", meaning).hex()

    def reopened(self) -> StoredArray:
        if (metadata := read_metadata(self.location)) is None:
            raise InputError(f"{self.location} has gone. Restore it.")
        return ZarrArray(self.location, metadata, self._absent)

    def copy_in(self, folder: Location, axis: int, batch_rows: int) -> Restaged:
        return restaged(self, folder, axis, batch_rows)

    def published(self, rows: int | None) -> ZarrArray:
        """Open dpca's own scores, where no chunk may be absent and an append may be adding to
        `rows`.
        """
        array = copy.copy(self)
        array.shape = (rows or self.shape[0], *self.shape[1:])
        array._absent = "lost"
        array._fill_is_missing = False
        return array

    def as_coordinate(self, *, is_filled: bool = False) -> ZarrArray:
        """Give this array as labels, which keep their type and have no rows to drop."""
        labels = copy.copy(self)
        # A lone level of 0 is an everyday case of a chunk that Zarr leaves out.
        is_strict = self._absent == "error" and math.prod(self.shape) > 1 and not is_filled
        labels._absent = "carried" if is_strict else "fill"
        return labels

    def decode_bytes(self, axis: int) -> int:
        """Count the stored bytes, and the decoded ones unless they land in the slab itself."""
        copies = 1 if self._decodes_in_place(axis) else 2
        if not isinstance(self._decoder, DirectDecoder):
            copies = 5
        if self.location.is_remote:
            copies += 2
        return copies * self._chunk_bytes

    def _decodes_in_place(self, axis: int) -> bool:
        return (
            axis == 0
            and self.chunks[1:] == self.shape[1:]
            and isinstance(self._decoder, DirectDecoder)
            and self._decoder.dtype == self.dtype
            and list(self._decoder.order) == sorted(self._decoder.order)
        )

    def rows_per_file(self, axis: int) -> int:
        return int(self._stored_chunks[axis])

    def stamps(self, axis: int) -> Array:
        check_chunks(self.label, self.shape, self._stored_chunks)
        stamps = np.zeros(math.ceil(self.shape[axis] / self.rows_per_file(axis)), np.uint64)
        is_listed = False
        for file in self.location.files():
            is_listed |= file.name in ("zarr.json", ".zarray")
            index = self._files.index_of(file.name)
            if index and len(index) == len(self.shape) and index[axis] < len(stamps):
                stamps[index[axis]] ^= int.from_bytes(digest(file.name, file.stamp)[:8])
        if not is_listed:
            raise InputError(
                f"The files of {self.label} cannot be listed, so changes to it would go unseen. "
                "Allow listing, or copy it to a disk or an object store."
            )
        return stamps

    def read(self, axis: int, bounds: list[tuple[int, int]]) -> tuple[Array, Absence]:
        if self._hides_chunks and self._absent != "fill":
            raise InputError(
                f"{self.label} has shards inside other codecs, where a lost chunk cannot be seen. "
                "If it is complete, pass `absent_chunks='fill'`."
            )
        return super().read(axis, bounds)

    def _decoded(self, index: Index, data: Bytes, buffer: Array) -> Array:
        return self._decoder.decode(data, buffer)

    def _refuse_absence(self, index: Index) -> None:
        if self._absent == "lost":
            raise InputError(
                f"{self._files.describe(index)} is absent or empty. If its version was deleted, "
                "open the DEST again; else restore it, or run the job again."
            )
        advice = (
            f"`fill_absent={self.location.name!r}`. If it was lost, restore it"
            if self._absent == "carried"
            else "`absent_chunks='fill'`. If it was lost, restore it, or leave its rows out with "
            "`absent_chunks='drop'`"
        )
        raise InputError(
            f"{self._files.describe(index)} is absent or empty. Zarr leaves out a chunk that "
            f"holds only the fill value ({self._fill}): if that is the case here, pass "
            f"{advice}."
        )


def restaged(array: ChunkedArray, folder: Location, axis: int, batch_rows: int) -> Restaged:
    metadata = staged_metadata(array, axis, batch_rows)
    (folder / ".zarray").write(json.dumps(metadata).encode())
    plain = ZarrArray(folder, {**metadata, "attributes": {}}, "error")
    return Restaged(array.read, min(array.chunks[axis], array.shape[axis]), plain, folder, axis)


def dimensions(metadata: Mapping[str, Any]) -> tuple[str, ...] | None:
    dims = metadata.get("dimension_names") or metadata["attributes"].get("_ARRAY_DIMENSIONS")
    return tuple(dims) if dims and all(dims) and len(dims) == len(metadata["shape"]) else None


def cf_attributes(metadata: Mapping[str, Any], parsed: Any) -> dict[str, Any]:
    """Give the attributes, with `_FillValue` where and as the CF conventions have it."""
    attributes = dict(metadata["attributes"])
    by_xarray = attributes.pop("_ARRAY_DIMENSIONS", None) is not None
    if parsed.dtype.kind not in "iuf":
        attributes.pop("_FillValue", None)
    elif isinstance(attributes.get("_FillValue"), str):
        mark = attributes["_FillValue"]
        is_base64 = len(mark) == 12 and mark.endswith("=")
        attributes["_FillValue"] = (
            struct.unpack("<d", base64.b64decode(mark))[0] if is_base64 else float(mark)
        )
    elif by_xarray and metadata["zarr_format"] == 2 and parsed.fill_value is not None:
        # Zero is also Zarr's default, so it marks missing values only in packed data.
        means_missing = parsed.fill_value != 0 or "scale_factor" in attributes
        attributes |= {"_FillValue": parsed.fill_value.item()} if means_missing else {}
    return attributes
