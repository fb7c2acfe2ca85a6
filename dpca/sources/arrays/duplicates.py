"""Samples that are in several of the joined files, such as the months where two runs overlap."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array
from dpca.sources import names
from dpca.sources.arrays.alike import in_one_coding
from dpca.sources.arrays.cf import is_time
from dpca.sources.arrays.coordinates import label_texts, to_arrow
from dpca.sources.arrays.stored import StoredArray

_JUDGED_NAMES = 16
_SHARE_OF_STEP = 0.05
"""Times that were stored as float32 are the same if they differ by less of a step than this."""


def identifies_samples(dim: str, coordinate: StoredArray) -> bool:
    """Tell whether it holds times or names. Plain numbers often count from 0 in every file."""
    if coordinate.dtype.kind in "SUTO":  # AnnData names its cells 0, 1, 2 if nobody else has
        first = label_texts(coordinate.whole()[:_JUDGED_NAMES], {})
        return first != list(map(str, range(len(first))))
    is_named_as_time = names.is_time(dim) or dim.lower() in ("year", "years")
    return is_named_as_time or is_time(coordinate.attributes)


def first_occurrences(coordinates: Sequence[StoredArray]) -> list[Array | None]:
    """Give, for each file, the rows whose sample is in no earlier file. None stands for all."""
    import pyarrow as pa

    values = [coordinate.whole() for coordinate in in_one_coding(coordinates)]
    common = np.result_type(*values)
    kind = np.dtype(object) if common.kind in "SUT" else common
    every = pa.concat_arrays([to_arrow(each.astype(kind)) for each in values])
    codes = every.dictionary_encode(null_encoding="encode").indices.to_numpy()
    if common.kind in "iuf" and any(each.dtype == np.float32 for each in coordinates):
        codes = _codes_despite_rounding(values)
    is_seen = np.zeros(len(codes), bool)
    kept = []
    for own in np.split(codes, np.cumsum([len(each) for each in values[:-1]])):
        kept.append(np.flatnonzero(~is_seen[own]) if is_seen[own].any() else None)
        is_seen[own] = True
    return kept


def _codes_despite_rounding(times: Sequence[Array]) -> Array:
    """Number the times of all files, with one number for those that nearly coincide."""
    step = min(np.diff(np.unique(own).astype(float)).min(initial=np.inf) for own in times)
    distinct, positions = np.unique(np.concatenate(times), return_inverse=True)
    is_apart = np.diff(distinct) > (_SHARE_OF_STEP * step if np.isfinite(step) else 0)
    return np.asarray(np.append(0, np.cumsum(is_apart))[positions])


def refuse_duplicates(coordinates: Sequence[StoredArray]) -> None:
    for coordinate, kept in zip(coordinates, first_occurrences(coordinates), strict=True):
        if kept is not None:
            repeated = np.delete(coordinate.whole(), kept)
            (example,) = label_texts(repeated[:1], coordinate.attributes)
            raise InputError(
                f"{coordinate.label} has {counted(len(repeated), 'sample')} that an earlier file "
                f"has too, such as {example!r}. Count each once with `duplicate_samples='first'`. "
                "If they are other samples under the same names, keep all, beside the name of "
                "their file, with `duplicate_samples='keep'`."
            )
