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
from dpca.sources.arrays.stored import Stored


def identifies_samples(dim: str, coordinate: Stored) -> bool:
    """Tell whether it holds times or names. Plain numbers often count from 0 in every file."""
    is_text = coordinate.dtype.kind in "SUTO"
    return is_text or is_time(coordinate.attributes) or names.is_time(dim)


def first_occurrences(coordinates: Sequence[Stored]) -> list[Array | None]:
    """Give, for each file, the rows whose sample is in no earlier file. None stands for all."""
    import pyarrow as pa

    values = [coordinate.whole() for coordinate in in_one_coding(coordinates)]
    common = np.result_type(*values)
    kind = np.dtype(object) if common.kind in "SUT" else common
    every = pa.concat_arrays([to_arrow(each.astype(kind)) for each in values])
    codes = every.dictionary_encode(null_encoding="encode").indices.to_numpy()
    is_seen = np.zeros(len(codes), bool)
    kept = []
    for own in np.split(codes, np.cumsum([len(each) for each in values[:-1]])):
        kept.append(np.flatnonzero(~is_seen[own]) if is_seen[own].any() else None)
        is_seen[own] = True
    return kept


def refuse_duplicates(coordinates: Sequence[Stored]) -> None:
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
