"""Which array of a group holds the features."""

from collections.abc import Iterable, Mapping

from dpca.errors import InputError, listed
from dpca.sources.names import find_names
from dpca.sources.stored import Stored


def choose_variable(
    arrays: Mapping[str, Stored], coordinates: Iterable[str], asked: str | None, label: str
) -> str:
    if asked is not None:
        candidates = find_names([asked], list(arrays), "--variable", label)
    else:
        helpers = set(coordinates)
        for array in arrays.values():
            for key in ("coordinates", "bounds"):
                helpers.update(str(array.attributes.get(key, "")).split())
        numeric = [n for n, a in arrays.items() if n not in helpers and a.dtype.kind in "biuf"]
        candidates = [name for name in numeric if len(arrays[name].shape) > 1]
    if len(candidates) == 1:
        return candidates[0]
    shapes = listed([f"{name} {arrays[name].shape}" for name in candidates or arrays], 20)
    if candidates:
        raise InputError(f"{label} has several arrays: {shapes}. Choose one with --variable.")
    raise InputError(
        f"{label} has no numeric array of two or more dimensions. It has: {shapes or 'no arrays'}. "
        "Name the array with --variable."
    )
