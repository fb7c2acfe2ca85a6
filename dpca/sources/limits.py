"""The largest sources that are opened. Beyond these, the bookkeeping alone would fill memory."""

import math
from collections.abc import Sequence

from dpca.errors import InputError

MOST = {
    "dimensions": 32,
    "rows": 10**12,
    "features": 10**7,
    "features in its columns": 10**6,
    "values": 10**13,
    "chunks": 2 * 10**7,
    "columns": 10**5,
}


def check_limit(label: str, count: int, what: str, remedy: str) -> None:
    if count > MOST[what]:
        raise InputError(
            f"{label} has {count:,} {what}, and dpca reads at most {MOST[what]:,}. {remedy}."
        )


def check_matrix(label: str, rows: int, features: int, stored: int | None = None) -> None:
    for what, count in (
        ("rows", rows),
        ("features", features),
        ("values", rows * (stored or features)),
    ):
        check_limit(label, count, what, "Check the job that writes it, or give a part of it")


def check_chunks(label: str, shape: Sequence[int], chunks: Sequence[int]) -> None:
    count = math.prod(-(-n // max(size, 1)) for n, size in zip(shape, chunks, strict=True))
    check_limit(label, count, "chunks", "Give it larger chunks")
