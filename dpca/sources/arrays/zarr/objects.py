"""An array in a store that has no path, such as one in memory. Zarr itself reads its chunks."""

from __future__ import annotations

from typing import Any, Self

import dask.array as da

from dpca.errors import InputError
from dpca.sources.arrays.cf import Packing, fill_is_missing
from dpca.sources.arrays.memory import DaskArray
from dpca.sources.arrays.zarr.array import cf_attributes, dimensions
from dpca.sources.limits import check_chunks


class ZarrObject(DaskArray):
    def __init__(self, node: Any, label: str) -> None:
        check_chunks(label, node.shape, node.chunks)
        super().__init__(da.from_array(node, node.chunks, name=False), label)
        metadata = node.metadata.to_dict()
        self._node = node
        self.dims = dimensions(metadata)
        self.attributes = cf_attributes(metadata, node)

    def complete(self, absent_chunks: str) -> Self:
        """Return this array, but refuse it if Zarr would read chunks that it lacks as values."""
        node = self._node
        if absent_chunks == "fill" or node.size == 1 or node.nchunks_initialized >= node.nchunks:
            return self
        if not fill_is_missing(node.fill_value or 0, Packing.of(self.attributes, self.dtype)):
            raise InputError(
                f"Only {node.nchunks_initialized:,} of the {node.nchunks:,} chunks of {self.label} "
                'are stored. If the others hold only the fill value, pass absent_chunks="fill".'
            )
        return self
