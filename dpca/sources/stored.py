"""An array of any shape as a format stores it, and the conventions by which it is packed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.linalg import Array
from dpca.sources.base import Block, wide_float
from dpca.storage import Location

if TYPE_CHECKING:
    pass

_PACKING_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class Stored(ABC):
    """An array of any shape, read in slabs along one axis."""

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    """The smallest piece that can be decoded."""
    dims: tuple[str, ...] | None = None
    attributes: Mapping[str, Any] = {}
    location: Location | None = None
    witness: Location | None = None
    identity: object = None
    restageable = False
    may_gain_nan = False
    """Whether a slab can hold NaN where `dtype` cannot."""

    @abstractmethod
    def slab(self, axis: int, start: int, stop: int) -> Callable[[], Array]:
        """A picklable function that reads start:stop of `axis`, with that axis first."""

    def graph(
        self, axis: int, blocks: Sequence[Block], batch_rows: int
    ) -> tuple[dict[Any, Any], list[Any]] | None:
        """For an array that is itself a Dask graph: that graph, and the key of each block."""
        return None

    def decode_bytes(self, axis: int) -> int:
        return 0

    def rows_per_file(self, axis: int) -> int:
        return 1

    def stamps(self, axis: int) -> Array:
        """For each row of files along `axis`, a number that changes when it is written."""
        return np.zeros(0, np.uint64)

    def reopened(self) -> Stored:
        return self

    def restaged(self, axis: int, batch_rows: int, folder: Location) -> Any:
        """If it is `restageable`: a copy in `folder`, to be filled as its rows are needed."""
        return None

    def whole(self) -> Array:
        return self.slab(0, 0, self.shape[0])().copy()


@dataclass(frozen=True)
class Packing:
    """The CF conventions by which xarray packs and masks a variable."""

    scale: float | None
    offset: float | None
    missing: tuple[Any, ...]
    unsigned: bool

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Packing | None:
        scale, offset, fill, missing, unsigned = map(attributes.get, _PACKING_KEYS)
        marks = [mark for given in (fill, missing) if given is not None for mark in np.ravel(given)]
        packing = cls(scale, offset, tuple(m for m in marks if m == m), unsigned in ("true", True))
        return None if packing == cls(None, None, (), False) else packing

    def dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        return stored if self.scale is None and self.offset is None else np.dtype(np.float64)

    def decode(self, values: Array, stored: np.dtype[Any]) -> Array:
        absent = np.isin(values, np.array(self.missing).astype(stored))
        dtype = self.dtype(values.dtype)
        decoded = values.astype(dtype if dtype.kind == "f" else wide_float(values))
        if self.unsigned and stored.kind == "i":
            decoded[decoded < 0] += 2.0 ** (8 * stored.itemsize)
        if self.scale is not None:
            decoded *= self.scale
        if self.offset is not None:
            decoded += self.offset
        decoded[absent] = np.nan
        return decoded
