"""Turning the stored bytes of one chunk into an array."""

from __future__ import annotations

import json
import math
import struct
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np

from dpca.fs import Bytes, crc32c
from dpca.linalg import Array

_COMPRESSORS = ("zstd", "blosc", "lz4", "gzip", "zlib")
_UNWRITTEN = np.frombuffer(bytes.fromhex("9d3ce1f7a55b08c46e92d07f31ba4ce8"), np.uint8)


def zarr_array(metadata: Mapping[str, Any], chunks: Mapping[str, Bytes] | None = None) -> Any:
    """Give Zarr's own view of `metadata`, over a store in memory that holds `chunks`."""
    import zarr
    from zarr.buffer.cpu import Buffer

    name = "zarr.json" if metadata["zarr_format"] == 3 else ".zarray"
    files = {name: json.dumps(metadata).encode(), **(chunks or {})}
    store = {key: Buffer.from_bytes(bytes(data)) for key, data in files.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the writer's choice of codecs and types
        return zarr.open_array(store, mode="r", zarr_format=metadata["zarr_format"])


def without_checksum(data: Bytes) -> Bytes:
    body = memoryview(data)[:-4]
    if crc32c(body).to_bytes(4, "little") != bytes(data[-4:]):
        raise ValueError("its checksum does not match")
    return body


@dataclass(frozen=True)
class DirectDecoder:
    """This decodes the usual codecs straight into the caller's buffer. Plain bytes stay put."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Sequence[int]
    """These are the axes as they are stored, slowest first."""
    compressor: str | None
    checksummed: bool

    def decode(self, data: Bytes, buffer: Array) -> Array:
        if self.checksummed:
            data = without_checksum(data)
        if self.compressor is None:
            buffer = np.frombuffer(data, np.uint8).reshape(buffer.shape)
        else:
            self._decompress(data, buffer)
        stored = buffer.view(self.dtype).reshape([self.shape[axis] for axis in self.order])
        return stored.transpose(np.argsort(self.order))

    def _decompress(self, data: Bytes, buffer: Array) -> None:
        # Blosc trusts the length in its header, and would read past the end of a short file.
        if self.compressor == "blosc" and struct.unpack_from("<I", data, 12)[0] > len(data):
            raise ValueError("it is cut short")
        # No codec objects to a buffer that is too long, whose tail would hold the last chunk.
        tail = buffer[-len(_UNWRITTEN) :]
        tail[:] = _UNWRITTEN[-len(tail) :]
        numcodecs.get_codec({"id": self.compressor}).decode(data, buffer)
        if np.array_equal(tail[-8:], _UNWRITTEN[-8:]):
            raise ValueError("it holds too few values")


@dataclass(frozen=True)
class LibraryDecoder:
    """This decodes any other codecs: Zarr reads the chunk as an array of its own."""

    metadata: Mapping[str, Any]
    key: str

    def decode(self, data: Bytes, buffer: Array) -> Array:
        values: Array = zarr_array(self.metadata, {self.key: data})[...]
        return values


def decoder(
    metadata: Mapping[str, Any], codecs: Sequence[Any], shape: tuple[int, ...], parsed: Any
) -> DirectDecoder | LibraryDecoder:
    """Make the decoder of a chunk of `shape`.

    In v3, `codecs` are those inside the shard, if any.
    """
    dtype = parsed.dtype
    order = list(range(len(shape)))
    alone = {**metadata, "shape": shape}
    if metadata["zarr_format"] == 2:
        stages = [*(metadata.get("filters") or []), metadata.get("compressor")]
        names = [stage["id"] for stage in stages if stage]
        order = order[::-1] if metadata.get("order") == "F" else order
    else:
        grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
        alone |= {"codecs": codecs, "chunk_grid": grid}
        names = []
        for codec in codecs:
            if codec["name"] == "transpose":
                order = [order[axis] for axis in codec["configuration"]["order"]]
            elif codec["name"] == "bytes":
                big = codec.get("configuration", {}).get("endian") == "big"
                dtype = dtype.newbyteorder(">" if big else "<")
            else:
                names.append(codec["name"])
    if any("pickle" in name for name in names):
        raise ValueError("it is pickled, and unpickling can run code")

    checksummed = metadata["zarr_format"] == 3 and names[-1:] == ["crc32c"]
    names = names[:-1] if checksummed else names
    is_usual = len(names) <= 1 and set(names) <= set(_COMPRESSORS)
    if is_usual and dtype.kind in "biuf" and math.prod(shape) * dtype.itemsize >= 8:
        return DirectDecoder(shape, dtype, order, names[0] if names else None, checksummed)
    return LibraryDecoder(alone, parsed.metadata.encode_chunk_key((0,) * len(shape)))
